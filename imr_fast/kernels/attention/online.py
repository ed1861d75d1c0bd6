"""Attention with an online softmax in base 2. A program takes some queries of one head."""

from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from imr_fast.kernels.attention.buffers import Heads
from imr_fast.kernels.triton import launch
from imr_fast.kernels.variants import Tiles


class Layout(NamedTuple):
    positions: int
    heads: int
    size: int  # of a head
    example: int  # this and the next three are the strides of qkv
    part: int
    head: int
    row: int
    out: int  # the stride of the output's rows
    scale: float  # from a score to an exponent of 2
    precision: str


def layout_of(qkv: Tensor, out: int, scale: float) -> Layout:
    """qkv is a (batch, 3, heads, positions, size) view."""
    _, _, heads, positions, size = qkv.shape
    _, part, head, row, _ = qkv.stride()
    strides = 3 * heads * positions * size, part, head, row
    return Layout(positions, heads, size, *strides, out, scale, launch.precision(qkv.dtype))


def fitted(tiles: Tiles, qkv: Tensor) -> Tiles:
    """The tables' tiles would not fit the registers at a very large head size."""
    large = qkv.shape[-1] * qkv.dtype.itemsize > 128
    return Tiles(lines=32, step=16, warps=8, stages=1) if large else tiles


def programs_for(qkv: Tensor, tiles: Tiles) -> int:
    batch, _, heads, positions, _ = qkv.shape
    return batch * heads * triton.cdiv(positions, tiles.lines)


@triton.jit
def place(S: tl.constexpr, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's example, head and positions."""
    program, blocks = tl.program_id(0), (S.positions + T.lines - 1) // T.lines
    positions = program % blocks * T.lines + tl.arange(0, T.lines)
    return (program // (blocks * S.heads)).to(tl.int64), program // blocks % S.heads, positions


@triton.jit
def load_rows(
    head: tl.tensor, positions: tl.tensor, STRIDE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    at = positions[:, None] * STRIDE + tl.arange(0, S.size)[None, :]
    return tl.load(head + at, (positions < S.positions)[:, None], 0.0)


@triton.jit
def store_rows(
    head: tl.tensor, positions: tl.tensor, rows: tl.tensor, STRIDE: tl.constexpr, S: tl.constexpr
) -> None:
    at = positions[:, None] * STRIDE + tl.arange(0, S.size)[None, :]
    tl.store(head + at, rows.to(head.dtype.element_ty), (positions < S.positions)[:, None])


@triton.jit
def take_keys(
    q: tl.tensor,
    head: tl.tensor,
    keys: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    RAGGED: tl.constexpr,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    k = load_rows(head + S.part, keys, S.row, S)
    v = load_rows(head + 2 * S.part, keys, S.row, S)
    scores = tl.dot(q, tl.trans(k), input_precision=S.precision)
    if RAGGED:
        scores = tl.where((keys < S.positions)[None, :], scores, float("-inf"))
    peak = tl.maximum(top, tl.max(scores, 1) * S.scale)
    weights = tl.exp2(scores * S.scale - peak[:, None])
    fade = tl.exp2(top - peak)
    mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision=S.precision)
    return peak, total * fade + tl.sum(weights, 1), mixed


@triton.jit
def _attend(
    qkv: tl.tensor, out: tl.tensor, log_sums: tl.tensor, S: tl.constexpr, T: tl.constexpr
) -> None:
    WHOLE: tl.constexpr = S.positions // T.step * T.step
    example, index, queries = place(S, T)
    head = qkv + example * S.example + index * S.head
    q = load_rows(head, queries, S.row, S)
    top = tl.full((T.lines,), float("-inf"), tl.float32)
    total = tl.zeros((T.lines,), tl.float32)
    mixed = tl.zeros((T.lines, S.size), tl.float32)
    for first in range(0, WHOLE, T.step):
        keys = first + tl.arange(0, T.step)
        top, total, mixed = take_keys(q, head, keys, top, total, mixed, False, S)
    if S.positions > WHOLE:
        rest = WHOLE + tl.arange(0, T.step)
        top, total, mixed = take_keys(q, head, rest, top, total, mixed, True, S)
    to = out + example * (S.positions * S.out) + index * S.size
    store_rows(to, queries, mixed / total[:, None], S.out, S)
    if log_sums is not None:
        line = (example * S.heads + index) * S.positions
        tl.store(log_sums + line + queries, top + tl.log2(total), queries < S.positions)


def attend(tiles: Tiles, qkv: Tensor, out: Tensor, log_sums: Tensor | None, scale: float) -> None:
    """Fills the first heads * size columns of `out`."""
    tiles, layout = fitted(tiles, qkv), layout_of(qkv, out.shape[-1], scale)
    launch.launch(_attend, programs_for(qkv, tiles), qkv, out, log_sums, S=layout, T=tiles)


def build(tiles: Tiles, heads: Heads) -> Callable[[], None]:
    return lambda: attend(tiles, heads.qkv, heads.mixed, None, 1.0)
