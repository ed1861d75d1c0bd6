"""norm(h + attention(h)) with gradient.

A variant builds a function of h from (qkv, output, heads, rotation, eps). The library does the
products, with our operators for RoPE, attention and the norm between them. Those operators take
qkv as (batch, positions, 3 * heads * padded size).
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from imr_fast.kernels.check import Scratch, Trial
from imr_fast.kernels.eqr import ops
from imr_fast.kernels.eqr.attention import (
    Qkv,
    attend_online,
    fitted,
    layout_of,
    load_rows,
    padded_output,
    padded_qkv,
    padded_rotation,
    place,
    programs_for,
    rotated,
    store_rows,
)
from imr_fast.kernels.eqr.swiglu_backward import add_norm
from imr_fast.kernels.registry import Choice, Operation, Tiles, Variant
from imr_fast.kernels.triton_utils import launch, like_first, operator

LN_2 = tl.constexpr(math.log(2))


def _reference(
    _: Tiles, qkv: Tensor, output: Tensor, heads: int, rotation: Tensor | None, eps: float
) -> Callable[[Tensor], Tensor]:
    return lambda h: ops.plain_attention(h, qkv, output, heads, rotation, eps)


# RoPE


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


@operator
def rope(qkv: Tensor, rotation: Tensor, backward: bool) -> Tensor:
    """Rotate the neighbouring pairs of q and k, or with `backward` rotate them back."""
    qkv = qkv.contiguous()
    batch, positions, outputs = qkv.shape
    out = torch.empty_like(qkv)
    count = batch * positions
    size = 2 * rotation.shape[-1]
    layout = Qkv(positions, outputs // (3 * size), size, 1.0)
    constants = {"SIGN": -1.0 if backward else 1.0, "Q": layout, "num_warps": 8}
    launch(_rope, triton.cdiv(count, 16), out, qkv, rotation.contiguous(), count, **constants)
    return out


def _save_rope(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.reverse = not inputs[2]


rope.register_fake(like_first)
rope.register_autograd(
    lambda ctx, grad: (rope(grad, *ctx.saved_tensors, ctx.reverse), None, None),
    setup_context=_save_rope,
)


# Attention. Its backward pass is two kernels without atomics, so every run gives the same result.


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
    """Compute q's gradient, and leave each query's <out, grad> in `overlaps` for the keys'."""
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


@operator
def attend(qkv: Tensor, heads: int, scale: float, tile_sizes: list[int]) -> tuple[Tensor, Tensor]:
    """Return the heads' outputs side by side, and the log2 of each softmax's sum."""
    out, log_sums = _attend_outputs(qkv, heads)
    view = _by_head(qkv.contiguous(), heads)
    attend_online(Tiles(*tile_sizes), view, out, log_sums, scale / math.log(2))
    return out, log_sums


@operator
def attend_backward(
    qkv: Tensor, out: Tensor, log_sums: Tensor, grad: Tensor, scale: float, tile_sizes: list[int]
) -> Tensor:
    qkv, out, log_sums, grad = (tensor.contiguous() for tensor in (qkv, out, log_sums, grad))
    view = _by_head(qkv, log_sums.shape[1])
    tiles = fitted(Tiles(*tile_sizes), view)
    layout = layout_of(view, out.shape[-1], scale / math.log(2))
    programs = programs_for(view, tiles)
    overlaps = torch.empty_like(log_sums)
    grad_qkv = torch.empty_like(qkv)
    rest = log_sums, grad, overlaps, grad_qkv
    launch(_query_gradients, programs, qkv, out, *rest, S=layout, T=tiles)
    launch(_key_gradients, programs, qkv, *rest, S=layout, T=tiles)
    return grad_qkv


def _attend_outputs(qkv: Tensor, heads: int, *_: object) -> tuple[Tensor, Tensor]:
    batch, positions, columns = qkv.shape
    log_sums = qkv.new_empty(batch, heads, positions, dtype=torch.float32)
    return qkv.new_empty(batch, positions, columns // 3), log_sums


def _save_attend(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.numbers = inputs[2:]


attend.register_fake(_attend_outputs)
attend_backward.register_fake(like_first)
attend.register_autograd(
    lambda ctx, grad, _: (attend_backward(*ctx.saved_tensors, grad, *ctx.numbers), *[None] * 3),
    setup_context=_save_attend,
)


# The variants differ only in whose attention they use.


def _sublayer(
    mix: Callable[[Tensor, float], Tensor],
    qkv: Tensor,
    output: Tensor,
    heads: int,
    rotation: Tensor | None,
    eps: float,
) -> Callable[[Tensor], Tensor]:
    width = len(output)
    table = padded_rotation(rotation)
    qkv = padded_qkv(qkv, heads, rope=table is not None)
    output = padded_output(output, heads)

    def sublayer(h: Tensor) -> Tensor:
        rows = F.linear(h, qkv.to(h.dtype))
        if table is not None:
            rows = rope(rows, table, backward=False)
        mixed = mix(rows, (width // heads) ** -0.5)
        return add_norm(h, F.linear(mixed, output.to(h.dtype)), width, eps)

    return sublayer


def build_online(
    tiles: Tiles, qkv: Tensor, output: Tensor, heads: int, rotation: Tensor | None, eps: float
) -> Callable[[Tensor], Tensor]:
    def mix(rows: Tensor, scale: float) -> Tensor:
        return attend(rows, heads, scale, list(tiles))[0]

    return _sublayer(mix, qkv, output, heads, rotation, eps)


def build_sdpa(
    _: Tiles, qkv: Tensor, output: Tensor, heads: int, rotation: Tensor | None, eps: float
) -> Callable[[Tensor], Tensor]:
    def mix(rows: Tensor, scale: float) -> Tensor:
        q, k, v = rows.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        return F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2).flatten(2)

    return _sublayer(mix, qkv, output, heads, rotation, eps)


def _trial(choice: Choice, scratch: Scratch) -> Trial:
    h = scratch.states().requires_grad_()
    qkv, output, rotation = ops.trial_attention_weights(scratch)
    with torch.enable_grad():
        function = choice.build(qkv, output, scratch.sizes.heads, rotation, 1e-5)
    return scratch.with_gradient(lambda: function(h), [h], [qkv, output])


ATTENTION_GRADIENT = Operation(
    "attention_gradient",
    (
        Variant("online", "triton", build_online),
        Variant("sdpa", "triton", build_sdpa),
        Variant("reference", "reference", _reference),
    ),
    _trial,
)
