"""Reading checkpoints of the Deep Thinking code, which saves {"net", "epoch", "optimizer"}."""

import dataclasses
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from imr_fast.checkpoints.weights import ForeignCheckpoint, Tensors, assemble, shape_of
from imr_fast.errors import InputError, check_known, naming
from imr_fast.files import mentions, read_yaml
from imr_fast.models.deep_thinking import DeepThinking, DeepThinkingConfig

PROJECTION = "projection.0.weight"
HYDRA = ".hydra/config.yaml"

_FIELDS = [field.name for field in dataclasses.fields(DeepThinkingConfig)]
_NETWORK = re.compile(r"dt_net(_recall)?(_gn)?(_recall)?_([12])d")


def import_dt(file: ForeignCheckpoint) -> DeepThinking | None:
    """Return the file's model, or None if it holds none of Deep Thinking."""
    tensors = file.weights([PROJECTION])
    if tensors is None:
        return None
    stated = translate(file.overrides)
    if "group_norm" not in stated:
        stated = _stated_beside(file) | stated
    dimensions = 1 if tensors[PROJECTION].dim() == 3 else 2
    width = shape_of(tensors, PROJECTION, 2 + dimensions)[0]
    recall = "recur_block.0.0.conv1.weight" not in tensors
    sizes: dict[str, Any] = {"width": width, "recall": recall, "dimensions": dimensions, **stated}
    model = assemble(lambda: DeepThinking(**sizes), tensors, partial(upstream_name, sizes))
    if "group_norm" not in stated:
        file.assume(
            "assuming that this Deep Thinking model has no GroupNorm: that has no weights, and no "
            f"{HYDRA} lies beside the checkpoint. State it with --config group_norm=true or "
            "=false, or config={'group_norm': ...}"
        )
    file.note(readout="last", dtype="float32")
    return model


def translate(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the constructor's keywords for a user's overrides, or for a whole Hydra config."""
    if "problem" in overrides:
        return _sizes_in_hydra(overrides)
    check_known(overrides, [*_FIELDS, "model"], "config: this model has no setting")
    return _sizes_in_hydra(overrides) | {k: v for k, v in overrides.items() if k in _FIELDS}


def upstream_name(sizes: Mapping[str, Any], name: str) -> str:
    """Return upstream's name for one of our weights. It numbers its ReLUs as layers too."""
    part, _, number = name.removesuffix(".weight").partition(".")
    if part == "projection":
        return PROJECTION
    if part == "recall":
        return "recur_block.0.weight"
    if part == "head":
        return f"head.{2 * int(number)}.weight"
    place = 0
    if sizes["recall"]:  # which a ReLU follows in one dimension
        place = 2 if sizes["dimensions"] == 1 else 1
    block, convolution = divmod(int(number), 2)
    return f"recur_block.{place}.{block}.conv{convolution + 1}.weight"


def _stated_beside(file: ForeignCheckpoint) -> dict[str, Any]:
    path = file.beside(HYDRA) or file.beside("config.yaml")
    if path is None or not mentions(path, b"(dt|ff)_net_"):  # it may be some other program's
        return {}
    config = read_yaml(path)
    with naming(path):
        return _sizes_in_hydra(config)


def _sizes_in_hydra(config: Mapping[str, Any]) -> dict[str, Any]:
    """Read the network's name, which is under problem.model.model or under model.model."""
    name: Any = config
    if isinstance(config.get("problem"), dict) and "model" in config["problem"]:
        name = config["problem"]
    while isinstance(name, Mapping) and "model" in name:
        name = name["model"]
    if isinstance(name, Mapping):
        return {}
    parts = _NETWORK.fullmatch(str(name))
    if parts is None:
        raise InputError(
            f"the model {name!r} is not supported, only dt_net[_recall][_gn]_1d or _2d"
        )
    return {
        "recall": bool(parts[1] or parts[3]),
        "group_norm": bool(parts[2]),
        "dimensions": int(parts[4]),
    }


def head_moments(file: ForeignCheckpoint) -> Tensors:
    """Return the head's Adam state, under keys such as "head.0.weight/exp_avg"; or nothing."""
    content = file.content if isinstance(file.content, dict) else {}
    optimizer: Any = content.get("optimizer")
    has_state = "net" in content and isinstance(optimizer, dict) and optimizer.get("state")
    tensors = file.weights([PROJECTION]) if has_state else None
    if tensors is None:
        return {}
    moments = {}
    try:
        # With a group of its own for the recurrent block, the head follows the projection.
        first = 1 if len(optimizer["param_groups"]) == 2 else len(tensors) - 3
        for index in range(3):
            name = f"head.{index}.weight"
            state = optimizer["state"][first + index]
            moments[f"{name}/step"] = torch.tensor(float(state["step"]))
            for key in ("exp_avg", "exp_avg_sq"):
                if state[key].shape != tensors[f"head.{2 * index}.weight"].shape:
                    raise ValueError(f"{key} of {name} has shape {tuple(state[key].shape)}")
                moments[f"{name}/{key}"] = state[key].clone()
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"its optimizer state is not Adam's for this head ({error})") from error
    return moments
