"""A sub-layer's norm, and the end of an internal update (see workspace.Ending)."""

import triton
import triton.language as tl
from torch import Tensor

from imr_fast.kernels.triton import launch
from imr_fast.kernels.triton.draws import normal_tile
from imr_fast.kernels.triton.lines import counted, kernel, lines_of, locate, norm_scale, numbered
from imr_fast.kernels.workspace import Ending, cover


@triton.jit
def finish_update(
    out: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    first_column: tl.tensor,
    ending: tl.tuple,
    S: tl.constexpr,
) -> None:
    """From a tile of B's output: the new h in place, its sum, and the next update's input in x."""
    at, mask = locate(rows, count, first_column + tl.arange(0, out.shape[1]), S)
    share = tl.cast(ending.damping, tl.float32)
    new = (1.0 - share) * tl.load(ending.h + at, mask, 0.0).to(tl.float32) + share * out
    rest = tl.load(ending.other + at, mask, 0.0).to(tl.float32)
    # A mask and not a branch, so that this load is under way beside the others.
    injects = rows < count * tl.cast(ending.injects, tl.int64)
    rest += tl.load(ending.injected + at, mask & injects[:, None], 0.0).to(tl.float32)
    if ending.noise != 0.0:
        stream = tl.load(ending.stream)
        draws = normal_tile(ending.seeds, stream, rows, rows < count, first_column, out.shape[1], S)
        new += tl.cast(ending.noise, tl.float32) * draws
        if tl.program_id(0) == 0:
            tl.store(ending.next_stream, stream + 1)
    rounded = new.to(x.dtype.element_ty)
    tl.store(ending.h + at, rounded, mask)
    tl.store(x + at, (rounded.to(tl.float32) + rest).to(x.dtype.element_ty), mask)
    if ending.sums != 0.0:
        total = tl.load(ending.total + at, mask, 0.0)
        tl.store(ending.total + at, total + rounded.to(tl.float32), mask)


@triton.jit
def finish_strips(
    x: tl.tensor, count: tl.tensor, ending: tl.tuple, S: tl.constexpr, T: tl.constexpr
) -> None:
    """End the update for the lines that this program has just stored in x.

    They come back from the cache in strips: the noise would not fit beside a whole tile.
    """
    STRIP: tl.constexpr = min(T.lines, 512 * T.warps // S.padded)
    tl.debug_barrier()
    for first in range(0, T.lines, STRIP):
        rows = tl.program_id(0).to(tl.int64) * T.lines + first + tl.arange(0, STRIP)
        at, mask = locate(rows, count, tl.arange(0, S.padded), S)
        finish_update(tl.load(x + at, mask, 0.0).to(tl.float32), x, rows, count, 0, ending, S)


@kernel
def _finish_rows(
    x: tl.tensor,
    scales: tl.tensor,
    examples: tl.tensor,
    eps: tl.tensor,
    ending: tl.tuple,
    S: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, count = numbered(tl.program_id(0), ROWS), counted(examples, S)
    at, mask = locate(rows, count, tl.arange(0, S.padded), S)
    out = tl.load(x + at, mask, 0.0).to(tl.float32)
    scale = norm_scale(tl.sum(out * out, 1), eps, S)
    if scales is not None:
        tl.store(scales + rows, scale, rows < count)
    if ending is None:
        tl.store(x + at, (out * scale[:, None]).to(x.dtype.element_ty), mask)
    else:
        finish_update(out * scale[:, None], x, rows, count, 0, ending, S)


def over_rows(kernel: object, x: Tensor, *arguments: object) -> None:
    """Launch a kernel whose programs hold whole rows of x, with eight values for each thread."""
    sizes = lines_of(x, False, cover(x.shape[2]), 0, approximate=x.dtype.itemsize == 2)
    rows, warps = max(1, launch.VALUES // sizes.padded), min(16, max(4, sizes.padded // 256))
    programs = triton.cdiv(len(x) * sizes.each, rows)
    launch.launch(kernel, programs, x, *arguments, S=sizes, ROWS=rows, num_warps=warps)


def finish_rows(x: Tensor, eps: float, ending: Ending | None, scales: Tensor | None = None) -> None:
    """x = norm(x) in one pass, after a library's product. `scales` gets each row's factor."""
    over_rows(_finish_rows, x, scales, len(x), eps, ending)
