"""norm(h + swiglu(h)) with gradient: across the positions in a mixer, and along the channels.

A variant builds a function of h from (gate_up, down, across, eps, dtype).
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from imr_fast.kernels import swiglu
from imr_fast.kernels.check.scratch import Scratch, Trial
from imr_fast.kernels.swiglu.reference import sublayer
from imr_fast.kernels.swiglu_gradient import pointwise, recomputed, tiles
from imr_fast.kernels.variants import Case, Choice, Operation, Tiles, Variant


def _reference(
    _: Tiles, gate_up: Tensor, down: Tensor, across: bool, eps: float, dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    return lambda h: sublayer(h, gate_up, down, across, eps)


def _trial(choice: Choice, scratch: Scratch, across: bool) -> Trial:
    h, weights = scratch.states().requires_grad_(), swiglu.trial_weights(scratch, across)
    with torch.enable_grad():
        function = choice.build(*weights, across, 1e-5, scratch.dtype)
    return scratch.with_gradient(lambda: function(h), [h], weights)


def _variants(**takes: Callable[[Case], bool]) -> tuple[Variant, ...]:
    return (
        *(Variant(name, "triton", recomputed.build, test) for name, test in takes.items()),
        Variant("pointwise", "triton", pointwise.build, ran_on=(90,)),
        Variant("reference", "reference", _reference),
    )


MIXING_GRADIENT = Operation(
    "mixing_gradient",
    _variants(recomputed=swiglu.few_positions),
    partial(_trial, across=True),
    tiles.MIXING_GRADIENT,
)
SWIGLU_GRADIENT = Operation(
    "swiglu_gradient",
    _variants(recomputed=swiglu.narrow, recomputed_wide=swiglu.wide),
    partial(_trial, across=False),
    tiles.SWIGLU_GRADIENT,
)
