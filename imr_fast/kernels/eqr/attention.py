"""softmax(q k) v for all heads, without gradient.

A variant builds a function of no arguments from AttentionBuffers. The weights' padded layout and
RoPE, which the operations around attention share, are here too.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from imr_fast.kernels.check import Scratch, Trial
from imr_fast.kernels.eqr.ops import AttentionBuffers, cover, has_tensor_cores
from imr_fast.kernels.registry import Case, Choice, Operation, Tiles, Variant
from imr_fast.kernels.triton_utils import exp2_in_bfloat16, kernel, launch, precision


def _reference(_: Tiles, buffers: AttentionBuffers) -> Callable[[], object]:
    q, k, v = buffers.qkv.unbind(1)
    out = buffers.outputs.transpose(1, 2)
    return lambda: out.copy_(F.scaled_dot_product_attention(q, k, v, scale=math.log(2)))


# The kernels' layout of the weights. Padding is differentiable.


def padded_qkv(qkv: Tensor, heads: int, *, rope: bool) -> Tensor:
    """Pad each head with zeros. In q and k, the two halves of a RoPE pair become neighbours."""
    width = qkv.shape[1]
    size = width // heads
    rows = qkv.view(3, heads, size, width)
    if rope:
        paired = rows[:2].unflatten(2, (2, size // 2)).transpose(2, 3).flatten(2, 3)
        rows = rows.slice_scatter(paired, end=2)
    return F.pad(rows, (0, 0, 0, cover(size) - size)).flatten(0, 2)


def padded_output(out: Tensor, heads: int) -> Tensor:
    size = len(out) // heads
    return F.pad(out.view(len(out), heads, size), (0, cover(size) - size)).flatten(1)


def padded_rotation(rotation: Tensor | None) -> Tensor | None:
    if rotation is None:
        return None
    half = rotation.shape[-1]
    return F.pad(rotation, (0, cover(2 * half) // 2 - half)).contiguous()


class Qkv(NamedTuple):
    positions: int
    heads: int
    size: int  # of a head
    scale: float  # for q


@triton.jit
def rotated(
    tile: tl.tensor,
    rotation: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    SIGN: tl.constexpr,
    Q: tl.constexpr,
) -> tl.tensor:
    """Apply RoPE to a tile of qkv. Its rows hold padded heads, whose pairs are neighbours."""
    pairs = first_column // 2 + tl.arange(0, tile.shape[1] // 2)
    positions = (rows % Q.positions).to(tl.int32)
    at = positions[:, None] * (Q.size // 2) + (pairs % (Q.size // 2))[None, :]
    turned = (pairs < Q.heads * Q.size)[None, :]  # q and k, but not v
    cos = tl.load(rotation + at, turned, 1.0)
    sin = tl.load(rotation + Q.positions * (Q.size // 2) + at, turned, 0.0) * SIGN
    a, b = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
    return tl.interleave(a * cos - b * sin, b * cos + a * sin)


# "online": an online softmax in base 2. A program takes some queries of one head.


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
    """Describe a (batch, 3, heads, positions, size) view of qkv."""
    _, _, heads, positions, size = qkv.shape
    _, part, head, row, _ = qkv.stride()
    strides = 3 * heads * positions * size, part, head, row
    return Layout(positions, heads, size, *strides, out, scale, precision(qkv.dtype))


def fitted(tiles: Tiles, qkv: Tensor) -> Tiles:
    """Shrink the tiles for a very large head, where the tables' would not fit the registers."""
    large = qkv.shape[-1] * qkv.dtype.itemsize > 128
    return Tiles(lines=32, step=16, warps=8, stages=1) if large else tiles


def programs_for(qkv: Tensor, tiles: Tiles) -> int:
    batch, _, heads, positions, _ = qkv.shape
    return batch * heads * triton.cdiv(positions, tiles.lines)


@triton.jit
def place(S: tl.constexpr, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's example, head and positions."""
    program = tl.program_id(0)
    blocks = (S.positions + T.lines - 1) // T.lines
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
    """Fold some keys into the running maximum `top`, the sum `total` and the output `mixed`."""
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


def attend_online(
    tiles: Tiles, qkv: Tensor, out: Tensor, log_sums: Tensor | None, scale: float
) -> None:
    """Fill the first heads * size columns of `out`."""
    tiles = fitted(tiles, qkv)
    layout = layout_of(qkv, out.shape[-1], scale)
    launch(_attend, programs_for(qkv, tiles), qkv, out, log_sums, S=layout, T=tiles)


def build_online(tiles: Tiles, buffers: AttentionBuffers) -> Callable[[], None]:
    return lambda: attend_online(tiles, buffers.qkv, buffers.mixed, None, 1.0)


# "unshifted": for small heads, where the exponentials take longer than the products.
#
# There is no running maximum. bfloat16 has float32's range, and float16 is shifted once, by the
# largest of the first keys' scores. Queries whose sums leave the safe range are done again with a
# running maximum. Columns of ones beside v give the sums, and some exponentials run on the ordinary
# arithmetic units.


@triton.jit
def _take(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    shift: tl.tensor,
    mixed: tl.tensor,
    KIND: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Add some keys' weighted values to `mixed`. k and v point to their first rows' columns."""
    at = keys[:, None] * S.row
    if KIND == "ragged":
        real = (keys < S.positions)[:, None]
        scores = tl.dot(q, tl.load(k + at, real, 0.0).T)
        scores = tl.where((keys < S.positions)[None, :], scores, float("-inf"))
        values = tl.load(v + at, real, 0.0)
    else:
        scores = tl.dot(q, tl.load(k + at).T)
        values = tl.load(v + at)
    if q.dtype == tl.float16:
        scores -= shift
    if KIND == "soft":
        return tl.dot(exp2_in_bfloat16(scores), values, mixed)
    else:
        return tl.dot(tl.exp2(scores).to(q.dtype), values, mixed)


@triton.jit
def _with_maximum(q: tl.tensor, head: tl.tensor, S: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    top = tl.full((T.lines,), float("-inf"), tl.float32)
    total = tl.zeros((T.lines,), tl.float32)
    mixed = tl.zeros((T.lines, S.size), tl.float32)
    for first in tl.range(0, S.positions, 16, num_stages=1):
        top, total, mixed = take_keys(q, head, first + tl.arange(0, 16), top, total, mixed, True, S)
    return mixed / total[:, None]


@kernel
def _unshifted(
    qkv: tl.tensor, out: tl.tensor, examples: tl.tensor, S: tl.constexpr, T: tl.constexpr
) -> None:
    WHOLE: tl.constexpr = S.positions // (T.step + T.soft) * (T.step + T.soft)
    example, index, queries = place(S, T)
    start = example * S.example + index * S.head
    q = load_rows(qkv + start, queries, S.row, S)
    k = qkv + start + S.part + tl.arange(0, S.size)[None, :]
    columns = tl.arange(0, 2 * S.size)
    ones = examples.to(tl.int64) * S.example
    v = qkv + (start + 2 * S.part) + columns % S.size
    v = (v + columns // S.size * (ones - start - 2 * S.part))[None, :]

    shift = tl.zeros((T.lines, 1), tl.float32)
    if q.dtype == tl.float16:
        leading = tl.arange(0, T.step)
        scores = tl.dot(q, load_rows(qkv + start + S.part, leading, S.row, S).T)
        shift = tl.max(tl.where((leading < S.positions)[None, :], scores, -1e30), 1)[:, None]
    mixed = tl.zeros((T.lines, 2 * S.size), tl.float32)
    for first in range(0, WHOLE, T.step + T.soft):
        mixed = _take(q, k, v, first + tl.arange(0, T.step), shift, mixed, "whole", S)
        if T.soft > 0:
            mixed = _take(q, k, v, first + T.step + tl.arange(0, T.soft), shift, mixed, "soft", S)
    for rest in tl.static_range(WHOLE, S.positions, 32):
        mixed = _take(q, k, v, rest + tl.arange(0, 32), shift, mixed, "ragged", S)

    sums, totals = tl.split(tl.permute(tl.reshape(mixed, (T.lines, 2, S.size)), (0, 2, 1)))
    to = out + example * (S.positions * S.out) + index * S.size
    if tl.min(((totals > 1e-27) & (totals < 1e27)).to(tl.int32)) == 1:  # a NaN fails this too
        store_rows(to, queries, sums / totals, S.out, S)
    else:
        store_rows(to, queries, _with_maximum(q, qkv + start, S, T), S.out, S)


def build_unshifted(tiles: Tiles, buffers: AttentionBuffers) -> Callable[[], None]:
    qkv = buffers.qkv
    layout = layout_of(buffers.qkv, buffers.mixed.shape[1], 1.0)
    if qkv.dtype != torch.bfloat16:  # the soft exponential has only bfloat16's accuracy
        tiles = tiles._replace(soft=0)
    programs = programs_for(qkv, tiles)
    return lambda: launch(_unshifted, programs, qkv, buffers.mixed, len(qkv), S=layout, T=tiles)


# The operation


def _has_small_heads(case: Case) -> bool:
    return has_tensor_cores(case) and case.sizes.width // case.sizes.heads <= 32


def _trial(choice: Choice, scratch: Scratch) -> Trial:
    sizes = scratch.sizes
    size = sizes.width // sizes.heads
    drawn = scratch.batch(3, sizes.heads, sizes.positions, size)
    like = drawn.new_empty(1).expand(len(drawn), sizes.positions, sizes.width)
    buffers = AttentionBuffers(like, sizes.heads)
    buffers.qkv.zero_()[..., :size] = drawn
    buffers.qkv[:, 0] /= 4
    attend = choice.build(buffers)

    def results() -> list[Tensor]:
        attend()
        usual = buffers.outputs.clone()
        buffers.qkv[:, 0] *= 128  # scores whose exponentials overflow float32
        attend()
        return [usual, buffers.outputs]

    return Trial(attend, results)


ATTENTION = Operation(
    "attention",
    (
        Variant("unshifted", "triton", build_unshifted, _has_small_heads),
        Variant("online", "triton", build_online),
        Variant("reference", "reference", _reference),
    ),
    _trial,
)
