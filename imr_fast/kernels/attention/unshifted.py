"""Attention for small heads, where the exponentials take longer than the products.

There is no running maximum. bfloat16 has float32's range, and float16 is shifted once, by the
largest of the first keys' scores. Queries whose sums leave the safe range are done again with one.
Columns of ones beside v give the sums, and some exponentials run on the ordinary arithmetic units.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from imr_fast.kernels.attention.buffers import Heads
from imr_fast.kernels.attention.online import (
    layout_of,
    load_rows,
    place,
    programs_for,
    store_rows,
    take_keys,
)
from imr_fast.kernels.triton import approximate, launch
from imr_fast.kernels.triton.lines import kernel
from imr_fast.kernels.variants import Tiles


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
    """k and v point to the columns of their first rows."""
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
        return tl.dot(approximate.exp2_in_bfloat16(scores), values, mixed)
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


def build(tiles: Tiles, heads: Heads) -> Callable[[], None]:
    qkv, layout = heads.qkv, layout_of(heads.qkv, heads.mixed.shape[1], 1.0)
    if qkv.dtype != torch.bfloat16:  # the soft exponential has only bfloat16's accuracy
        tiles = tiles._replace(soft=0)
    programs = programs_for(qkv, tiles)
    return lambda: launch.launch(
        _unshifted, programs, qkv, heads.mixed, len(qkv), S=layout, T=tiles
    )
