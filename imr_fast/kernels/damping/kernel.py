"""The damped update on its own, and the noise on its own."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from imr_fast.kernels.triton import launch
from imr_fast.kernels.triton.draws import normal_tile
from imr_fast.kernels.triton.lines import counted, lines_of, locate, numbered
from imr_fast.kernels.workspace import cover

ROWS = tl.constexpr(16)


@triton.jit(do_not_specialize=["stream", "examples"])
def _damp(
    new: tl.tensor,
    h: tl.tensor,
    out: tl.tensor,
    seeds: tl.tensor,
    stream: tl.tensor,
    damping: tl.tensor,
    noise: tl.tensor,
    examples: tl.tensor,
    S: tl.constexpr,
) -> None:
    rows, count = numbered(tl.program_id(0), ROWS), counted(examples, S)
    share = tl.cast(damping, tl.float32)
    for first in range(0, S.size, S.padded):
        at, mask = locate(rows, count, first + tl.arange(0, S.padded), S)
        value = tl.zeros((ROWS, S.padded), tl.float32)
        if h is not None:
            value = (1.0 - share) * tl.load(h + at, mask).to(tl.float32)
            value += share * tl.load(out + at, mask).to(tl.float32)
        if seeds is not None:
            number = tl.cast(stream, tl.int64)
            draws = normal_tile(seeds, number, rows, rows < count, first, S.padded, S)
            value += tl.cast(noise, tl.float32) * draws
        tl.store(new + at, value.to(new.dtype.element_ty), mask)


def _fill(new: Tensor, *arguments: object, approximate: bool) -> Tensor:
    sizes = lines_of(new, False, min(128, cover(new.shape[2])), 0, approximate)
    programs = triton.cdiv(len(new) * sizes.each, ROWS.value)
    launch.launch(_damp, programs, new, *arguments, len(new), S=sizes)
    return new


def damp(
    h: Tensor,
    out: Tensor,
    seeds: Tensor | None,
    stream: int,
    damping: float,
    noise: float,
    approximate: bool,
) -> Tensor:
    new = torch.empty_like(h)
    return _fill(new, h, out, seeds, stream, damping, noise, approximate=approximate)


def normal(seeds: Tensor, stream: int, rows: int, width: int) -> Tensor:
    draws = seeds.new_empty(len(seeds), rows, width, dtype=torch.float32)
    return _fill(draws, None, None, seeds, stream, 0.0, 1.0, approximate=False)
