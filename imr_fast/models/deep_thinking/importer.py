"""Checkpoints of the Deep Thinking code: {"net", "epoch", "optimizer"}."""

from typing import Any

from torch import Tensor, tensor

from imr_fast.errors import InputError
from imr_fast.models.deep_thinking.model import DeepThinking
from imr_fast.models.family import Beside
from imr_fast.models.weights import assemble, shape_of, tensors_in

_NAMES = {
    "projection": "projection.0",
    "recall": "recur_block.0",
    **{f"residual.{i}": f"recur_block.1.{i // 2}.conv{i % 2 + 1}" for i in range(4)},
    **{f"head.{i}": f"head.{2 * i}" for i in range(3)},
}


def _import(content: dict[str, Any]) -> DeepThinking:
    tensors = tensors_in(content["net"], "'net'", ("module.", "_orig_mod."))
    width = shape_of(tensors, "projection.0.weight", 4)[0]
    return assemble(
        lambda: DeepThinking(width),
        tensors,
        lambda name: f"{_NAMES[name.removesuffix('.weight')]}.weight",
    )


def read(content: dict[str, Any], ema: bool, beside: Beside) -> DeepThinking | None:
    return _import(content) if "net" in content else None


def head_moments(content: dict[str, Any]) -> dict[str, Tensor]:
    """The head's Adam state, under keys such as "head.0.weight/exp_avg". Empty if there is none."""
    optimizer = content.get("optimizer")
    if "net" not in content or not isinstance(optimizer, dict) or not optimizer.get("state"):
        return {}
    moments = {}
    try:
        # With a group of its own for the recurrent block, the head follows the projection.
        first = 1 if len(optimizer["param_groups"]) == 2 else 6
        for index, weight in enumerate(_import(content).head.parameters()):
            state, name = optimizer["state"][first + index], f"head.{index}.weight"
            moments[f"{name}/step"] = tensor(float(state["step"]))
            for key in ("exp_avg", "exp_avg_sq"):
                if state[key].shape != weight.shape:
                    raise ValueError(f"{key} of {name} has shape {tuple(state[key].shape)}")
                moments[f"{name}/{key}"] = state[key]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"its optimizer state is not Adam's for this head ({error})") from error
    return moments
