"""Attention with an online softmax in base 2, forward and backward. Head size 16 is not padded.

qkv is (batch, positions, 3 * HEADS * HEAD). A program takes one block of one head of one example.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from imr_fast.kernels.triton import launch, tiles

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _place(
    POSITIONS: tl.constexpr, HEADS: tl.constexpr, LINES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's example, head and positions."""
    program, blocks = tl.program_id(0), (POSITIONS + LINES - 1) // LINES
    positions = program % blocks * LINES + tl.arange(0, LINES)
    return (program // (blocks * HEADS)).to(tl.int64), program // blocks % HEADS, positions


@triton.jit
def _rows(
    head: tl.tensor,
    positions: tl.tensor,
    POSITIONS: tl.constexpr,
    STRIDE: tl.constexpr,
    HEAD: tl.constexpr,
) -> tl.tensor:
    at = positions[:, None] * STRIDE + tl.arange(0, HEAD)[None, :]
    return tl.load(head + at, (positions < POSITIONS)[:, None], 0.0)


@triton.jit
def _store_rows(
    head: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    POSITIONS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    at = positions[:, None] * STRIDE + tl.arange(0, rows.shape[1])[None, :]
    tl.store(head + at, rows.to(head.dtype.element_ty), (positions < POSITIONS)[:, None])


@triton.jit
def _take_keys(
    q: tl.tensor,
    head: tl.tensor,
    keys: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    POSITIONS: tl.constexpr,
    WIDE: tl.constexpr,
    SCALE: tl.constexpr,
    RAGGED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    k = _rows(head + WIDE, keys, POSITIONS, 3 * WIDE, q.shape[1])
    v = _rows(head + 2 * WIDE, keys, POSITIONS, 3 * WIDE, q.shape[1])
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
    if RAGGED:
        scores = tl.where((keys < POSITIONS)[None, :], scores, float("-inf"))
    peak = tl.maximum(top, tl.max(scores, 1) * (SCALE * LOG2_E))
    weights = tl.exp2(scores * (SCALE * LOG2_E) - peak[:, None])
    fade = tl.exp2(top - peak)
    mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision=PRECISION)
    return peak, total * fade + tl.sum(weights, 1), mixed


@triton.jit
def _attend(
    qkv: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    POSITIONS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    SCALE: tl.constexpr,
    LINES: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    WIDE: tl.constexpr = HEADS * HEAD
    WHOLE: tl.constexpr = POSITIONS // STEP * STEP
    example, index, queries = _place(POSITIONS, HEADS, LINES)
    head = qkv + example * (POSITIONS * 3 * WIDE) + index * HEAD
    q = _rows(head, queries, POSITIONS, 3 * WIDE, HEAD)
    top = tl.full((LINES,), float("-inf"), tl.float32)
    total = tl.zeros((LINES,), tl.float32)
    mixed = tl.zeros((LINES, HEAD), tl.float32)
    for first in range(0, WHOLE, STEP):
        keys = first + tl.arange(0, STEP)
        top, total, mixed = _take_keys(
            q, head, keys, top, total, mixed, POSITIONS, WIDE, SCALE, False, PRECISION
        )
    if WHOLE < POSITIONS:
        rest = WHOLE + tl.arange(0, STEP)
        top, total, mixed = _take_keys(
            q, head, rest, top, total, mixed, POSITIONS, WIDE, SCALE, True, PRECISION
        )
    to = out + example * (POSITIONS * OUT_STRIDE) + index * HEAD
    _store_rows(to, queries, mixed / total[:, None], POSITIONS, OUT_STRIDE)
    if log_sums is not None:
        line = (example * HEADS + index) * POSITIONS
        tl.store(log_sums + line + queries, top + tl.log2(total), queries < POSITIONS)


@triton.jit
def _query_gradients(
    qkv: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    grad: tl.tensor,
    overlaps: tl.tensor,
    grad_qkv: tl.tensor,
    POSITIONS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    SCALE: tl.constexpr,
    LINES: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Also leaves each query's <out, grad> in `overlaps`, for the keys' gradients."""
    WIDE: tl.constexpr = HEADS * HEAD
    example, index, queries = _place(POSITIONS, HEADS, LINES)
    base = example * (POSITIONS * 3 * WIDE) + index * HEAD
    narrow = example * (POSITIONS * WIDE) + index * HEAD
    line = (example * HEADS + index) * POSITIONS + queries
    q = _rows(qkv + base, queries, POSITIONS, 3 * WIDE, HEAD)
    g = _rows(grad + narrow, queries, POSITIONS, WIDE, HEAD)
    mixed = _rows(out + narrow, queries, POSITIONS, WIDE, HEAD)
    overlap = tl.sum(mixed.to(tl.float32) * g.to(tl.float32), 1)
    tl.store(overlaps + line, overlap, queries < POSITIONS)
    log_sum = tl.load(log_sums + line, queries < POSITIONS, 0.0)
    grad_q = tl.zeros((LINES, HEAD), tl.float32)
    for first in range(0, POSITIONS, STEP):
        keys = first + tl.arange(0, STEP)
        k = _rows(qkv + base + WIDE, keys, POSITIONS, 3 * WIDE, HEAD)
        v = _rows(qkv + base + 2 * WIDE, keys, POSITIONS, 3 * WIDE, HEAD)
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * (SCALE * LOG2_E)
        weights = tl.exp2(
            tl.where((keys < POSITIONS)[None, :], scores - log_sum[:, None], float("-inf"))
        )
        slopes = weights * (tl.dot(g, tl.trans(v), input_precision=PRECISION) - overlap[:, None])
        grad_q = tl.dot(slopes.to(k.dtype), k, grad_q, input_precision=PRECISION)
    _store_rows(grad_qkv + base, queries, grad_q * SCALE, POSITIONS, 3 * WIDE)


@triton.jit
def _key_gradients(
    qkv: tl.tensor,
    log_sums: tl.tensor,
    grad: tl.tensor,
    overlaps: tl.tensor,
    grad_qkv: tl.tensor,
    POSITIONS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    SCALE: tl.constexpr,
    LINES: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    WIDE: tl.constexpr = HEADS * HEAD
    example, index, keys = _place(POSITIONS, HEADS, LINES)
    base = example * (POSITIONS * 3 * WIDE) + index * HEAD
    narrow = example * (POSITIONS * WIDE) + index * HEAD
    line = (example * HEADS + index) * POSITIONS
    k = _rows(qkv + base + WIDE, keys, POSITIONS, 3 * WIDE, HEAD)
    v = _rows(qkv + base + 2 * WIDE, keys, POSITIONS, 3 * WIDE, HEAD)
    grad_k = tl.zeros((LINES, HEAD), tl.float32)
    grad_v = tl.zeros((LINES, HEAD), tl.float32)
    for first in range(0, POSITIONS, STEP):
        queries = first + tl.arange(0, STEP)
        q = _rows(qkv + base, queries, POSITIONS, 3 * WIDE, HEAD)
        g = _rows(grad + narrow, queries, POSITIONS, WIDE, HEAD)
        log_sum = tl.load(log_sums + line + queries, queries < POSITIONS, 0.0)
        overlap = tl.load(overlaps + line + queries, queries < POSITIONS, 0.0)
        scores = tl.dot(k, tl.trans(q), input_precision=PRECISION) * (SCALE * LOG2_E)
        weights = tl.exp2(scores - log_sum[None, :])
        grad_v = tl.dot(weights.to(g.dtype), g, grad_v, input_precision=PRECISION)
        slopes = weights * (tl.dot(v, tl.trans(g), input_precision=PRECISION) - overlap[None, :])
        grad_k = tl.dot(slopes.to(q.dtype), q, grad_k, input_precision=PRECISION)
    _store_rows(grad_qkv + base + WIDE, keys, grad_k * SCALE, POSITIONS, 3 * WIDE)
    _store_rows(grad_qkv + base + 2 * WIDE, keys, grad_v, POSITIONS, 3 * WIDE)


def _plan(qkv: Tensor, heads: int, scale: float) -> tuple[int, dict[str, Any]]:
    batch, positions, columns = qkv.shape
    head = columns // (3 * heads)
    constants = {"POSITIONS": positions, "HEADS": heads, "HEAD": head, "SCALE": scale}
    tiling = tiles.attention(qkv, batch * positions, head)
    return batch * heads * triton.cdiv(positions, tiling["LINES"]), constants | tiling


def attend(qkv: Tensor, out: Tensor, log_sums: Tensor | None, heads: int, scale: float) -> None:
    """Fills the first heads * head size columns of `out`."""
    programs, constants = _plan(qkv, heads, scale)
    launch.launch(_attend, programs, qkv, out, log_sums, OUT_STRIDE=out.shape[-1], **constants)


def attend_backward(
    qkv: Tensor, out: Tensor, log_sums: Tensor, grad: Tensor, heads: int, scale: float
) -> Tensor:
    """Two kernels and no atomics, so the result is the same on every run."""
    programs, constants = _plan(qkv, heads, scale)
    overlaps, grad_qkv = torch.empty_like(log_sums), torch.empty_like(qkv)
    launch.launch(
        _query_gradients, programs, qkv, out, log_sums, grad, overlaps, grad_qkv, **constants
    )
    launch.launch(_key_gradients, programs, qkv, log_sums, grad, overlaps, grad_qkv, **constants)
    return grad_qkv
