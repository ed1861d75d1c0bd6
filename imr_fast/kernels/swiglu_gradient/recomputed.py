"""The whole sub-layer as one operator, which keeps only its input, output and norm's factors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from imr_fast.kernels.operators import like, operator
from imr_fast.kernels.swiglu.packing import pack
from imr_fast.kernels.variants import Lazy, Tiles


@operator
def swiglu(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    cast_gate_up: Tensor,
    cast_down: Tensor,
    across: bool,
    eps: float,
    tiles: list[int],
) -> tuple[Tensor, Tensor]:
    """The packed weights come twice: to take the gradients in float32, and in the dtype of x."""
    forward = Lazy("swiglu_gradient.kernels:forward")
    return forward(Tiles(*tiles), x.contiguous(), (cast_gate_up, cast_down), across, eps)


@operator
def swiglu_backward(
    x: Tensor,
    out: Tensor,
    scales: Tensor,
    gate_up: Tensor,
    down: Tensor,
    grad: Tensor,
    across: bool,
    tiles: list[int],
) -> tuple[Tensor, Tensor, Tensor]:
    saved = x.contiguous(), out.contiguous(), scales, grad.contiguous()
    return Lazy("swiglu_gradient.kernels:backward")(Tiles(*tiles), saved, (gate_up, down), across)


@swiglu.register_fake
def _(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return like(x), x.new_empty(len(x), x.shape[2 if rest[4] else 1], dtype=torch.float32)


@swiglu_backward.register_fake
def _(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return like(x), *(weight.new_empty(weight.shape, dtype=torch.float32) for weight in rest[2:4])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], *output, *inputs[3:5])
    ctx.mark_non_differentiable(output[1])
    ctx.numbers = inputs[5], inputs[7]


swiglu.register_autograd(
    lambda ctx, grad, _: (*swiglu_backward(*ctx.saved_tensors, grad, *ctx.numbers), *[None] * 5),
    setup_context=_save,
)


def build(
    tiles: Tiles, gate_up: Tensor, down: Tensor, across: bool, eps: float, dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    packed = pack(gate_up, down, max(tiles.units, tiles.step))
    cast = [weight.detach().to(dtype) for weight in packed]
    return lambda h: swiglu(h, *packed, *cast, across, eps, list(tiles))[0]
