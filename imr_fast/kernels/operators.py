"""Triton kernels as operators, so that torch.compile and autograd can pass through them."""

from typing import Any

import torch
from torch import Tensor

from imr_fast.kernels.variants import Lazy


def operator(function: Any) -> Any:
    return torch.library.custom_op(f"imr_fast::{function.__name__}", function, mutates_args=())


def like(tensor: Tensor, *_: object) -> Tensor:
    return tensor.new_empty(tensor.shape)


_add_norm = Lazy("triton.pointwise:add_norm")


@operator
def add_norm(x: Tensor, y: Tensor, size: int, eps: float) -> Tensor:
    """RMSNorm of x + y over the last axis, of which all past `size` is padding of zeros."""
    return _add_norm(x.contiguous(), y.contiguous(), None, size, eps)


@operator
def add_norm_backward(x: Tensor, y: Tensor, grad: Tensor, size: int, eps: float) -> Tensor:
    return _add_norm(x.contiguous(), y.contiguous(), grad.contiguous(), size, eps)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.numbers = inputs[2:]


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    both = add_norm_backward(*ctx.saved_tensors, grad, *ctx.numbers)
    return both, both, None, None


add_norm.register_fake(like)
add_norm_backward.register_fake(like)
add_norm.register_autograd(_gradients, setup_context=_save)
