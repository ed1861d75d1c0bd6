"""What every model's loop needs: noise, the running sum, and the distances between states.

Their Triton kernels are in `triton_utils`, which is imported only where Triton is used. A variant
of DISTANCES has a `build(tiles)` that returns a `Measure`, which core/loop.py describes.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from imr_fast.core.loop import Measure
from imr_fast.core.noise import plain_normal
from imr_fast.core.tensors import accumulate_dtype
from imr_fast.kernels import native
from imr_fast.kernels.check import Scratch, Trial
from imr_fast.kernels.registry import Case, Choice, Operation, Tiles, Variant


def normal(seeds: Tensor, stream: int, rows: int, width: int, backend: str) -> Tensor:
    """Draw core/noise.py's (examples, rows, width) standard normal values, in float32."""
    if torch.compiler.is_compiling():  # only then, since an operator's first call takes seconds
        return _normal_operator(seeds, stream, rows, width, backend)
    return _normal(seeds, stream, rows, width, backend)


def _normal(seeds: Tensor, stream: int, rows: int, width: int, backend: str) -> Tensor:
    if backend == "triton":
        from imr_fast.kernels.eqr import damping

        return damping.normal(seeds, stream, rows, width)
    if backend == "native" and seeds.device.type == "cpu":
        out = torch.empty(len(seeds), rows, width, dtype=torch.float32, device="cpu")
        native.cpu_build()[1].fill_normal(out, seeds, out.shape, stream, torch.get_num_threads())
        return out
    return plain_normal(seeds, stream, rows, width)


_normal_operator = torch.library.custom_op("imr_fast::normal", _normal, mutates_args=())


@_normal_operator.register_fake
def _(seeds: Tensor, stream: int, rows: int, width: int, backend: str) -> Tensor:
    return seeds.new_empty(len(seeds), rows, width, dtype=torch.float32)


def truncate(draws: Tensor, wanted: float = 1) -> Tensor:
    """Map standard normal draws to a normal that is cut at ±2, and has the `wanted` deviation."""
    mass = math.erf(math.sqrt(2))
    deviation = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(math.tau) / mass)
    factor = wanted * math.sqrt(2) / deviation
    return torch.erfinv(torch.erf(draws / math.sqrt(2)) * mass) * factor


def adder(backend: str) -> Callable[[Tensor, Tensor], object]:
    """Return a backend's function that adds a term to a running sum, in place."""
    if backend != "triton":
        return Tensor.add_
    from imr_fast.kernels import triton_utils

    return triton_utils.add_into


# How far a state has moved, in the L∞ norm of eq. 23. Each variant builds a core.loop.Measure.


class DistanceSizes(NamedTuple):
    """The size of the check's state. No kernel is compiled for it, so one stands for all."""

    positions: int = 83
    width: int = 100


def largest(rows: Tensor) -> Tensor:
    """Return the L∞ norm of each row."""
    return torch.maximum(rows.amax(1), -rows.amin(1))


def _plain(now: Tensor, before: Tensor, anchor: Tensor, norms: Tensor, row: Tensor) -> None:
    found = torch.stack([largest(now), largest(now - before), largest(now - anchor)], 1)
    norms.index_copy_(0, row, found[None].to(norms.dtype))
    before.copy_(now)


def _on_cpu(now: Tensor, before: Tensor, anchor: Tensor, norms: Tensor, row: Tensor) -> None:
    threads = torch.get_num_threads()
    build = native.cpu_build()[1]
    build.measure_distances(now.contiguous(), before, anchor, norms, row, *now.shape, threads)


def _reference(_: Tiles) -> Measure:
    return _plain


def _native(_: Tiles) -> Measure:
    return _on_cpu


def _one_pass(_: Tiles) -> Measure:
    from imr_fast.kernels import triton_utils

    return triton_utils.measure


def _is_narrow_float(case: Case) -> bool:
    return case.dtype.is_floating_point and case.dtype != torch.float64


def _has_no_gpu(case: Case) -> bool:
    return case.gpu is None


def _trial(choice: Choice, scratch: Scratch) -> Trial:
    now, before, anchor = (scratch.states().flatten(1) for _ in range(3))
    now = torch.cat([anchor[:, :7], now], 1)[:, 7:]  # as EqR's grid lies behind its prefix
    norms = now.new_zeros(3, len(now), 3, dtype=accumulate_dtype(now.dtype))
    measure = choice.build()
    row = now.new_ones(1, dtype=torch.int64)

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
        Variant("native", "native", _native, _has_no_gpu),
        Variant("reference", "reference", _reference),
    ),
    _trial,
)


def distance_operations(sizes: DistanceSizes, *, gradient: bool) -> list[Operation]:
    return [] if gradient else [DISTANCES]
