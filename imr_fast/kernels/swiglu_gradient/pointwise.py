"""The library's products, with a kernel each for the gate and the norm between them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from imr_fast.kernels.operators import add_norm, like, operator
from imr_fast.kernels.variants import Lazy, Tiles


@operator
def gate(gate_up: Tensor) -> Tensor:
    """silu(gate) * up, of the two halves of the last axis."""
    return Lazy("triton.pointwise:gate")(gate_up.contiguous())


@operator
def gate_backward(gate_up: Tensor, grad: Tensor) -> Tensor:
    return Lazy("triton.pointwise:gate_backward")(gate_up.contiguous(), grad.contiguous())


gate.register_fake(lambda gate_up: gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2))
gate_backward.register_fake(like)
gate.register_autograd(
    lambda ctx, grad: gate_backward(*ctx.saved_tensors, grad),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def _along_rows(h: Tensor, gate_up: Tensor, down: Tensor, eps: float) -> Tensor:
    """A size such as 97 is padded, for the library's fast products."""
    size = h.shape[-1]
    if extra := -size % 8:
        h, gate_up = F.pad(h, (0, extra)), F.pad(gate_up, (0, extra))
        down = F.pad(down, (0, 0, 0, extra))
    h = h.contiguous()
    mixed = F.linear(gate(F.linear(h, gate_up.to(h.dtype))), down.to(h.dtype))
    return add_norm(h, mixed, size, eps)[..., :size]


def build(
    _: Tiles, gate_up: Tensor, down: Tensor, across: bool, eps: float, dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    if across:
        return lambda h: _along_rows(h.mT, gate_up, down, eps).mT
    return lambda h: _along_rows(h, gate_up, down, eps)
