"""Checkpoints of the Deep Thinking code: {"net", "epoch", "optimizer"}."""

import dataclasses
import re
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor, tensor

from imr_fast.errors import InputError, naming
from imr_fast.models.deep_thinking.model import DeepThinking, DeepThinkingConfig
from imr_fast.models.family import Upstream
from imr_fast.models.overrides import check_names, read_yaml
from imr_fast.models.weights import assemble, shape_of, tensors_in

_FIRST = "projection.0.weight"
_HYDRA = ".hydra/config.yaml"
_FIELDS = [field.name for field in dataclasses.fields(DeepThinkingConfig)]
_NETWORK = re.compile(r"dt_net(_recall)?(_gn)?(_recall)?_([12])d")


def _upstream_name(sizes: Mapping[str, Any], name: str) -> str:
    # In one dimension a ReLU stands between the recall convolution and the blocks.
    blocks = 3 - sizes["dimensions"] if sizes["recall"] else 0
    names = {
        "projection": "projection.0",
        "recall": "recur_block.0",
        **{f"residual.{i}": f"recur_block.{blocks}.{i // 2}.conv{i % 2 + 1}" for i in range(4)},
        **{f"head.{i}": f"head.{2 * i}" for i in range(3)},
    }
    return f"{names[name.removesuffix('.weight')]}.weight"


def _of_network(name: Any) -> dict[str, Any]:
    if not (parts := _NETWORK.fullmatch(str(name))):
        raise InputError(
            f"the model {name!r} is not supported, only dt_net[_recall][_gn]_1d or _2d"
        )
    recall, group_norm = bool(parts[1] or parts[3]), bool(parts[2])
    return {"recall": recall, "group_norm": group_norm, "dimensions": int(parts[4])}


def _of_hydra(config: Mapping[str, Any]) -> dict[str, Any]:
    """The network is named under problem.model.model, or in older runs under model.model."""
    found: Any = config["problem"] if isinstance(config.get("problem"), dict) else config
    found = found if "model" in found else config
    while isinstance(found, Mapping) and "model" in found:
        found = found["model"]
    return {} if isinstance(found, Mapping) else _of_network(found)


def translate(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """They may be a run's whole Hydra config."""
    if "problem" in overrides:
        return _of_hydra(overrides)
    check_names(overrides, [*_FIELDS, "model"])
    return _of_hydra(overrides) | {k: v for k, v in overrides.items() if k in _FIELDS}


def _stated(file: Upstream) -> dict[str, Any]:
    path = file.beside(_HYDRA) or file.beside("config.yaml")
    # Many a folder has a config.yaml of some other program.
    if path is None or not re.search(rb"(dt|ff)_net_", path.read_bytes().replace(b"\0", b"")):
        return {}
    config = read_yaml(path)
    with naming(path):
        return _of_hydra(config)


def _import(weights: Any, stated: Mapping[str, Any]) -> DeepThinking:
    tensors = tensors_in(weights, "'net'", ("module.", "_orig_mod."))
    dimensions = 1 if _FIRST in tensors and tensors[_FIRST].dim() == 3 else 2
    sizes = {
        "width": shape_of(tensors, _FIRST, 2 + dimensions)[0],
        "recall": "recur_block.0.0.conv1.weight" not in tensors,
        "dimensions": dimensions,
        **stated,
    }
    return assemble(lambda: DeepThinking(**sizes), tensors, lambda n: _upstream_name(sizes, n))


def read(file: Upstream) -> DeepThinking | None:
    content = file.content
    if "net" not in content and not any(str(key).endswith(_FIRST) for key in content):
        return None
    stated = translate(file.overrides)
    stated = stated if "group_norm" in stated else _stated(file) | stated
    model = _import(content.get("net", content), stated)
    if "group_norm" not in stated:
        warnings.warn(
            "assuming that this Deep Thinking model has no GroupNorm: that has no weights, and no "
            f"{_HYDRA} lies beside the checkpoint. State it with --config group_norm=true or "
            "=false, or config={'group_norm': ...}",
            stacklevel=2,
        )
    return model


def head_moments(content: dict[str, Any]) -> dict[str, Tensor]:
    """The head's Adam state, under keys such as "head.0.weight/exp_avg". Empty if there is none."""
    optimizer = content.get("optimizer")
    if "net" not in content or not isinstance(optimizer, dict) or not optimizer.get("state"):
        return {}
    moments = {}
    try:
        # With a group of its own for the recurrent block, the head follows the projection.
        model = _import(content["net"], {})
        first = 1 if len(optimizer["param_groups"]) == 2 else 1 + len(model._block())
        for index, weight in enumerate(model.head.parameters()):
            state, name = optimizer["state"][first + index], f"head.{index}.weight"
            moments[f"{name}/step"] = tensor(float(state["step"]))
            for key in ("exp_avg", "exp_avg_sq"):
                if state[key].shape != weight.shape:
                    raise ValueError(f"{key} of {name} has shape {tuple(state[key].shape)}")
                moments[f"{name}/{key}"] = state[key]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"its optimizer state is not Adam's for this head ({error})") from error
    return moments
