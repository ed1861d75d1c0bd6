"""The end of an internal update: damping (eq. 16), noise, and the running sum of the high state."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from imr_fast.kernels.triton import launch


@triton.jit
def _uniform(word: tl.tensor) -> tl.tensor:
    return ((word >> 9).to(tl.float32) + 0.5) * 1.1920928955078125e-07


@triton.jit
def _box_muller(size: tl.tensor, turn: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Sine and cosine come from series: the library's keep a stack frame for huge angles."""
    radius = tl.sqrt(-2.0 * tl.log(_uniform(size)))
    half = (_uniform(turn) - 0.5) * 3.141592653589793
    t = half * half
    s = 1.0 - t * (1 / 156)
    c = 1.0 - t * (1 / 132)
    for n in tl.static_range(10, 0, -2):
        s = 1.0 - s * t * (1 / (n * (n + 1)))
        c = 1.0 - c * t * (1 / (n * (n - 1)))
    s *= half
    return radius * (c - s) * (c + s), radius * 2.0 * s * c


@triton.jit
def normal_tile(
    seeds: tl.tensor,
    stream: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    first_column: tl.tensor,
    POSITIONS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The draws that kernels/noise.py defines. `rows` count through all examples."""
    quads = first_column // 4 + tl.arange(0, COLUMNS // 4)[None, :]
    quads, positions = tl.broadcast(quads.to(tl.uint32), (rows % POSITIONS).to(tl.uint32)[:, None])
    zeros = tl.zeros_like(quads)
    keys = tl.load(seeds + rows // POSITIONS, valid, 0)[:, None]
    w0, w1, w2, w3 = tl.philox(keys, quads, positions, zeros + stream.to(tl.uint32), zeros, 7)
    z0, z1 = _box_muller(w0, w1)
    z2, z3 = _box_muller(w2, w3)
    return tl.interleave(tl.interleave(z0, z2), tl.interleave(z1, z3))


@triton.jit
def finish_update(
    out: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    first_column: tl.tensor,
    x: tl.tensor,
    h: tl.tensor,
    other: tl.tensor,
    injected: tl.tensor,
    total: tl.tensor,
    seeds: tl.tensor,
    streams: tl.tensor,
    next_stream: tl.tensor,
    damping: tl.tensor,
    noise: tl.tensor,
    WIDTH: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:
    """From a tile of B's output: the new h in place, its sum, and the next update's input in x.

    The noise's stream is read from the device, and its successor is left there for the next
    update. So a replayed CUDA graph draws fresh noise with no launch to advance a counter.
    """
    columns = first_column + tl.arange(0, out.shape[1])
    at = rows[:, None] * WIDTH + columns[None, :]
    mask = valid[:, None] & (columns < WIDTH)[None, :]
    share = tl.cast(damping, tl.float32)
    new = (1.0 - share) * tl.load(h + at, mask).to(tl.float32) + share * out
    if seeds is not None:
        stream = tl.load(streams)
        draws = normal_tile(seeds, stream, rows, valid, first_column, POSITIONS, out.shape[1])
        new += tl.cast(noise, tl.float32) * draws
        if tl.program_id(0) == 0:
            tl.store(next_stream, stream + 1)
    new = new.to(h.dtype.element_ty)
    tl.store(h + at, new, mask)
    following = new.to(tl.float32)
    if total is not None:
        tl.store(total + at, tl.load(total + at, mask) + following, mask)
    following += tl.load(other + at, mask).to(tl.float32)
    if injected is not None:
        following += tl.load(injected + at, mask).to(tl.float32)
    tl.store(x + at, following.to(x.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["stream"])
def _damp(
    new: tl.tensor,
    h: tl.tensor,
    out: tl.tensor,
    seeds: tl.tensor,
    stream: tl.tensor,
    count: tl.tensor,
    damping: tl.tensor,
    noise: tl.tensor,
    WIDTH: tl.constexpr,
    POSITIONS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    share = tl.cast(damping, tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        at = rows[:, None] * WIDTH + columns[None, :]
        mask = (rows < count)[:, None] & (columns < WIDTH)[None, :]
        value = tl.zeros((ROWS, COLUMNS), tl.float32)
        if h is not None:
            value = (1.0 - share) * tl.load(h + at, mask).to(tl.float32)
            value += share * tl.load(out + at, mask).to(tl.float32)
        if seeds is not None:
            number = tl.cast(stream, tl.int64)
            draws = normal_tile(seeds, number, rows, rows < count, first, POSITIONS, COLUMNS)
            value += tl.cast(noise, tl.float32) * draws
        tl.store(new + at, value.to(new.dtype.element_ty), mask)


def _fill(new: Tensor, *arguments: object, damping: float, noise: float) -> Tensor:
    batch, positions, width = new.shape
    count = batch * positions
    sizes = {"WIDTH": width, "POSITIONS": positions, "COLUMNS": launch.block_size(width, 128)}
    launch.launch(
        _damp, triton.cdiv(count, 16), new, *arguments, count, damping, noise, ROWS=16, **sizes
    )
    return new


def damp(
    h: Tensor, out: Tensor, seeds: Tensor | None, stream: int, damping: float, noise: float
) -> Tensor:
    """The damped update on its own, for the steps with gradient."""
    return _fill(torch.empty_like(h), h, out, seeds, stream, damping=damping, noise=noise)


def normal(seeds: Tensor, stream: int, rows: int, width: int) -> Tensor:
    draws = seeds.new_empty(len(seeds), rows, width, dtype=torch.float32)
    return _fill(draws, None, None, seeds, stream, damping=0.0, noise=1.0)
