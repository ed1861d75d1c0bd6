"""The library's products, with operators for RoPE, attention and the norm between them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imr_fast.kernels.attention.padding import padded_output, padded_qkv, padded_rotation
from imr_fast.kernels.operators import add_norm, like, operator
from imr_fast.kernels.variants import Lazy, Tiles


@operator
def rope(qkv: Tensor, rotation: Tensor, backward: bool) -> Tensor:
    """Rotates neighbouring pairs of q and k in (batch, positions, 3 * heads * padded size)."""
    kernel = Lazy("attention_gradient.kernels:rope")
    return kernel(qkv.contiguous(), rotation.contiguous(), backward)


def _save_rope(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.reverse = not inputs[2]


rope.register_fake(like)
rope.register_autograd(
    lambda ctx, grad: (rope(grad, *ctx.saved_tensors, ctx.reverse), None, None),
    setup_context=_save_rope,
)


@operator
def attend(qkv: Tensor, heads: int, scale: float, tiles: list[int]) -> tuple[Tensor, Tensor]:
    """The heads' outputs side by side, and each softmax's log2 of its sum."""
    out, log_sums = _attend_outputs(qkv, heads)
    kernel = Lazy("attention_gradient.kernels:forward")
    kernel(Tiles(*tiles), qkv.contiguous(), out, log_sums, scale)
    return out, log_sums


@operator
def attend_backward(
    qkv: Tensor, out: Tensor, log_sums: Tensor, grad: Tensor, scale: float, tiles: list[int]
) -> Tensor:
    tensors = [tensor.contiguous() for tensor in (qkv, out, log_sums, grad)]
    return Lazy("attention_gradient.kernels:backward")(Tiles(*tiles), *tensors, scale)


def _attend_outputs(qkv: Tensor, heads: int, *_: object) -> tuple[Tensor, Tensor]:
    batch, positions, columns = qkv.shape
    log_sums = qkv.new_empty(batch, heads, positions, dtype=torch.float32)
    return qkv.new_empty(batch, positions, columns // 3), log_sums


def _save_attend(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.numbers = inputs[2:]


attend.register_fake(_attend_outputs)
attend_backward.register_fake(like)
attend.register_autograd(
    lambda ctx, grad, _: (attend_backward(*ctx.saved_tensors, grad, *ctx.numbers), *[None] * 3),
    setup_context=_save_attend,
)


def _around(
    mix: Callable[[Tensor, float], Tensor],
    qkv: Tensor,
    output: Tensor,
    heads: int,
    rotation: Tensor | None,
    eps: float,
) -> Callable[[Tensor], Tensor]:
    width, table = len(output), padded_rotation(rotation)
    qkv, output = padded_qkv(qkv, heads, table is not None), padded_output(output, heads)

    def sublayer(h: Tensor) -> Tensor:
        rows = F.linear(h, qkv.to(h.dtype))
        mixed = mix(rows if table is None else rope(rows, table, False), (width // heads) ** -0.5)
        return add_norm(h, F.linear(mixed, output.to(h.dtype)), width, eps)

    return sublayer


def build(
    tiles: Tiles, qkv: Tensor, output: Tensor, heads: int, rotation: Tensor | None, eps: float
) -> Callable[[Tensor], Tensor]:
    def mix(rows: Tensor, scale: float) -> Tensor:
        return attend(rows, heads, scale, list(tiles))[0]

    return _around(mix, qkv, output, heads, rotation, eps)


def build_with_sdpa(
    _: Tiles, qkv: Tensor, output: Tensor, heads: int, rotation: Tensor | None, eps: float
) -> Callable[[Tensor], Tensor]:
    def mix(rows: Tensor, scale: float) -> Tensor:
        q, k, v = rows.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        return F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2).flatten(2)

    return _around(mix, qkv, output, heads, rotation, eps)
