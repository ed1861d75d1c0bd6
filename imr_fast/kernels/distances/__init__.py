"""How far a state has moved, in the L∞ norm of eq. 23. A variant builds core/watch.py's Measure."""

from typing import NamedTuple

import torch
from torch import Tensor

from imr_fast.core.state import wide
from imr_fast.core.watch import Measure
from imr_fast.kernels import native
from imr_fast.kernels.check.scratch import Scratch, Trial
from imr_fast.kernels.variants import Case, Choice, Lazy, Operation, Tiles, Variant


class Sizes(NamedTuple):
    """No kernel is compiled for a state's size, so one stands for all."""

    positions: int = 83
    width: int = 100


def largest(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(1), -rows.amin(1))


def _plain(now: Tensor, before: Tensor, anchor: Tensor, norms: Tensor, row: Tensor) -> None:
    found = torch.stack([largest(now), largest(now - before), largest(now - anchor)], 1)
    norms.index_copy_(0, row, found[None].to(norms.dtype))
    before.copy_(now)


def _on_cpu(now: Tensor, before: Tensor, anchor: Tensor, norms: Tensor, row: Tensor) -> None:
    threads, build = torch.get_num_threads(), native.cpu_build()[1]
    build.measure_distances(now.contiguous(), before, anchor, norms, row, *now.shape, threads)


def _reference(_: Tiles) -> Measure:
    return _plain


def _native(_: Tiles) -> Measure:
    return _on_cpu


def _one_pass(_: Tiles) -> Measure:
    return Lazy("distances.kernel:measure")


def _is_narrow_float(case: Case) -> bool:
    return case.dtype.is_floating_point and case.dtype != torch.float64


def _has_no_card(case: Case) -> bool:
    return case.card is None


def _trial(choice: Choice, scratch: Scratch) -> Trial:
    now, before, anchor = (scratch.states().flatten(1) for _ in range(3))
    now = torch.cat([anchor[:, :7], now], 1)[:, 7:]  # as EqR's grid lies behind its prefix
    norms = now.new_zeros(3, len(now), 3, dtype=wide(now.dtype))
    measure, row = choice.build(), now.new_ones(1, dtype=torch.int64)

    def run() -> None:
        measure(now, before, anchor, norms, row)

    def results() -> list[Tensor]:
        run()
        return [before, norms.movedim(1, 0).contiguous()]

    return Trial(run, results)


DISTANCES = Operation(
    "distances",
    (
        Variant("one_pass", "triton", _one_pass, _is_narrow_float),
        Variant("native", "native", _native, _has_no_card),
        Variant("reference", "reference", _reference),
    ),
    _trial,
)


def operations(sizes: Sizes, gradient: bool) -> list[Operation]:
    return [] if gradient else [DISTANCES]
