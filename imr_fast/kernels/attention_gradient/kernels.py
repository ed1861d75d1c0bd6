"""Attention's gradients, and RoPE on its own. qkv is (batch, positions, 3 * heads * size)."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from imr_fast.kernels.attention import online
from imr_fast.kernels.attention.online import load_rows, place, store_rows
from imr_fast.kernels.triton import launch
from imr_fast.kernels.triton.rope import Qkv, rotated
from imr_fast.kernels.variants import Tiles

LN_2 = tl.constexpr(math.log(2))


@triton.jit
def _query_gradients(
    qkv: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    grad: tl.tensor,
    overlaps: tl.tensor,
    grad_qkv: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Also leaves each query's <out, grad> in `overlaps`, for the keys' gradients."""
    example, index, queries = place(S, T)
    base = example * S.example + index * S.head
    narrow = example * (S.positions * S.out) + index * S.size
    line = (example * S.heads + index) * S.positions + queries
    q = load_rows(qkv + base, queries, S.row, S)
    g = load_rows(grad + narrow, queries, S.out, S)
    mixed = load_rows(out + narrow, queries, S.out, S)
    overlap = tl.sum(mixed.to(tl.float32) * g.to(tl.float32), 1)
    tl.store(overlaps + line, overlap, queries < S.positions)
    log_sum = tl.load(log_sums + line, queries < S.positions, 0.0)
    grad_q = tl.zeros((T.lines, S.size), tl.float32)
    for first in range(0, S.positions, T.step):
        keys = first + tl.arange(0, T.step)
        k = load_rows(qkv + base + S.part, keys, S.row, S)
        v = load_rows(qkv + base + 2 * S.part, keys, S.row, S)
        scores = tl.dot(q, tl.trans(k), input_precision=S.precision) * S.scale
        weights = tl.exp2(
            tl.where((keys < S.positions)[None, :], scores - log_sum[:, None], float("-inf"))
        )
        slopes = weights * (tl.dot(g, tl.trans(v), input_precision=S.precision) - overlap[:, None])
        grad_q = tl.dot(slopes.to(k.dtype), k, grad_q, input_precision=S.precision)
    store_rows(grad_qkv + base, queries, grad_q * (S.scale * LN_2), S.row, S)


@triton.jit
def _key_gradients(
    qkv: tl.tensor,
    log_sums: tl.tensor,
    grad: tl.tensor,
    overlaps: tl.tensor,
    grad_qkv: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    example, index, keys = place(S, T)
    base = example * S.example + index * S.head
    narrow = example * (S.positions * S.out) + index * S.size
    line = (example * S.heads + index) * S.positions
    k = load_rows(qkv + base + S.part, keys, S.row, S)
    v = load_rows(qkv + base + 2 * S.part, keys, S.row, S)
    grad_k = tl.zeros((T.lines, S.size), tl.float32)
    grad_v = tl.zeros((T.lines, S.size), tl.float32)
    for first in range(0, S.positions, T.step):
        queries = first + tl.arange(0, T.step)
        q = load_rows(qkv + base, queries, S.row, S)
        g = load_rows(grad + narrow, queries, S.out, S)
        log_sum = tl.load(log_sums + line + queries, queries < S.positions, 0.0)
        overlap = tl.load(overlaps + line + queries, queries < S.positions, 0.0)
        scores = tl.dot(k, tl.trans(q), input_precision=S.precision) * S.scale
        weights = tl.exp2(scores - log_sum[None, :])
        grad_v = tl.dot(weights.to(g.dtype), g, grad_v, input_precision=S.precision)
        slopes = weights * (tl.dot(v, tl.trans(g), input_precision=S.precision) - overlap[None, :])
        grad_k = tl.dot(slopes.to(q.dtype), q, grad_k, input_precision=S.precision)
    store_rows(grad_qkv + base + S.part, keys, grad_k * (S.scale * LN_2), S.row, S)
    store_rows(grad_qkv + base + 2 * S.part, keys, grad_v, S.row, S)


def _by_head(qkv: Tensor, heads: int) -> Tensor:
    return qkv.unflatten(2, (3, heads, -1)).permute(0, 2, 3, 1, 4)


def forward(tiles: Tiles, qkv: Tensor, out: Tensor, log_sums: Tensor, scale: float) -> None:
    online.attend(tiles, _by_head(qkv, log_sums.shape[1]), out, log_sums, scale / math.log(2))


def backward(
    tiles: Tiles, qkv: Tensor, out: Tensor, log_sums: Tensor, grad: Tensor, scale: float
) -> Tensor:
    """Two kernels and no atomics, so the result is the same on every run."""
    view = _by_head(qkv, log_sums.shape[1])
    tiles = online.fitted(tiles, view)
    constants = {"S": online.layout_of(view, out.shape[-1], scale / math.log(2)), "T": tiles}
    programs = online.programs_for(view, tiles)
    overlaps, grad_qkv = torch.empty_like(log_sums), torch.empty_like(qkv)
    rest = log_sums, grad, overlaps, grad_qkv
    launch.launch(_query_gradients, programs, qkv, out, *rest, **constants)
    launch.launch(_key_gradients, programs, qkv, *rest, **constants)
    return grad_qkv


@triton.jit(do_not_specialize=["count"])
def _rope(
    out: tl.tensor,
    qkv: tl.tensor,
    rotation: tl.tensor,
    count: tl.tensor,
    SIGN: tl.constexpr,
    Q: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = 3 * Q.heads * Q.size
    rows = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)
    for first in range(0, OUTPUTS, 128):
        columns = first + tl.arange(0, 128)
        at = rows[:, None] * OUTPUTS + columns[None, :]
        mask = (rows < count)[:, None] & (columns < OUTPUTS)[None, :]
        tile = tl.load(qkv + at, mask, 0.0).to(tl.float32)
        tl.store(
            out + at, rotated(tile, rotation, rows, first, SIGN, Q).to(out.dtype.element_ty), mask
        )


def rope(qkv: Tensor, rotation: Tensor, backward: bool) -> Tensor:
    batch, positions, outputs = qkv.shape
    out, count, size = torch.empty_like(qkv), batch * positions, 2 * rotation.shape[-1]
    layout, sign = Qkv(positions, outputs // (3 * size), size, 1.0), -1.0 if backward else 1.0
    constants = {"SIGN": sign, "Q": layout, "num_warps": 8}
    launch.launch(_rope, triton.cdiv(count, 16), out, qkv, rotation, count, **constants)
    return out
