"""x = norm(x + swiglu(x)) in place: across the positions in a mixer, and along the channels.

A variant builds a SubLayer from (workspace, gate_up, down, across).
"""

from functools import partial

from torch import Tensor

from imr_fast.kernels.check.scratch import Scratch, Trial
from imr_fast.kernels.swiglu import reference, tiles
from imr_fast.kernels.variants import Case, Choice, Lazy, Operation, Variant
from imr_fast.kernels.workspace import NARROW, WIDEST_ROW, Workspace


def has_tensor_cores(case: Case) -> bool:
    """For both 16-bit types; older cards also lack the approximate tanh."""
    return case.half and (case.card is None or case.card.capability >= 80)


def few_positions(case: Case) -> bool:
    return has_tensor_cores(case) and case.sizes.positions <= NARROW


def narrow(case: Case) -> bool:
    return has_tensor_cores(case) and case.sizes.width <= NARROW


def wide(case: Case) -> bool:
    return has_tensor_cores(case) and NARROW < case.sizes.width <= WIDEST_ROW


def _fits_a_row(case: Case) -> bool:
    return case.sizes.width <= WIDEST_ROW


def trial_weights(scratch: Scratch, across: bool) -> list[Tensor]:
    sizes = scratch.sizes
    size, inner = (sizes.positions, sizes.mixing_inner) if across else (sizes.width, sizes.inner)
    return [scratch.weight(2 * inner, size), scratch.weight(size, inner)]


def _trial(choice: Choice, scratch: Scratch, across: bool) -> Trial:
    work = Workspace(scratch.states(), 1e-5)
    weights = [weight.detach().to(scratch.dtype) for weight in trial_weights(scratch, across)]
    sublayer = choice.build(work, *weights, across)
    ending = None if across else scratch.ending()

    def results() -> list[Tensor]:
        if ending is not None and scratch.sizes.layers > 1:
            sublayer(None)
        sublayer(ending)
        return [work.x] if ending is None else [work.x, ending.h, ending.total]

    return Trial(lambda: sublayer(ending), results)


_INTERLEAVED = Lazy("swiglu.interleaved:build")
_FALLBACKS = (
    Variant("split", "triton", Lazy("swiglu.split:build"), ran_on=(90,)),
    Variant("reference", "reference", reference.build),
)
MIXING = Operation(
    "mixing",
    (Variant("interleaved", "triton", _INTERLEAVED, few_positions), *_FALLBACKS),
    partial(_trial, across=True),
    tiles.MIXING,
)
SWIGLU = Operation(
    "swiglu",
    (
        Variant("interleaved", "triton", _INTERLEAVED, narrow),
        Variant("cublas_down", "triton", Lazy("swiglu.cublas:build_down"), wide),
        Variant("cublas", "triton", Lazy("swiglu.cublas:build"), _fits_a_row),
        *_FALLBACKS,
    ),
    partial(_trial, across=False),
    tiles.SWIGLU,
)
