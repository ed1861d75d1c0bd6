"""Checkpoints of the Deep Thinking code: {"net", "epoch", "optimizer"}."""

from typing import Any

from imr_fast.checkpoints.weights import assemble, shape_of, tensors_in
from imr_fast.models.deep_thinking import DeepThinking

_NAMES = {
    "projection": "projection.0",
    "recall": "recur_block.0",
    **{f"residual.{i}": f"recur_block.1.{i // 2}.conv{i % 2 + 1}" for i in range(4)},
    **{f"head.{i}": f"head.{2 * i}" for i in range(3)},
}


def import_dt(content: dict[str, Any]) -> DeepThinking:
    tensors = tensors_in(content["net"], "'net'", ("module.", "_orig_mod."))
    width = shape_of(tensors, "projection.0.weight", 4)[0]
    return assemble(
        lambda: DeepThinking(width),
        tensors,
        lambda name: f"{_NAMES[name.removesuffix('.weight')]}.weight",
    )
