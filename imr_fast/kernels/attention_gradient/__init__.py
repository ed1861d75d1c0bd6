"""norm(h + attention(h)) with gradient.

A variant builds a function of h from (qkv, output, heads, rotation, eps).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from imr_fast.kernels import between
from imr_fast.kernels.attention.reference import sublayer
from imr_fast.kernels.attention_gradient import fused, tiles
from imr_fast.kernels.check.scratch import Scratch, Trial
from imr_fast.kernels.variants import Choice, Operation, Tiles, Variant


def _reference(
    _: Tiles, qkv: Tensor, output: Tensor, heads: int, rotation: Tensor | None, eps: float
) -> Callable[[Tensor], Tensor]:
    return lambda h: sublayer(h, qkv, output, heads, rotation, eps)


def _trial(choice: Choice, scratch: Scratch) -> Trial:
    h = scratch.states().requires_grad_()
    qkv, output, rotation = between.trial_weights(scratch, h)
    with torch.enable_grad():
        function = choice.build(qkv, output, scratch.sizes.heads, rotation, 1e-5)
    return scratch.with_gradient(lambda: function(h), [h], [qkv, output])


ATTENTION_GRADIENT = Operation(
    "attention_gradient",
    (
        Variant("online", "triton", fused.build, ran_on=(90,)),
        Variant("sdpa", "triton", fused.build_with_sdpa),
        Variant("reference", "reference", _reference),
    ),
    _trial,
    tiles.ATTENTION_GRADIENT,
)
