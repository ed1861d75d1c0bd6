"""EqR's steps with gradient: library products between Triton operators.

The operators are registered with torch.library here, and import Triton only when they run.
"""

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imr_fast.kernels.eqr.padding import attention_weights, padded_rotation
from imr_fast.kernels.eqr.reference import Kernels
from imr_fast.kernels.noise import START_STREAMS


def _triton(name: str) -> Any:
    return importlib.import_module(f"imr_fast.kernels.triton.{name}")


def _operator(function: Any) -> Any:
    return torch.library.custom_op(f"imr_fast::{function.__name__}", function, mutates_args=())


def _like(tensor: Tensor, *_: object) -> Tensor:
    return tensor.new_empty(tensor.shape)


@_operator
def gate(gate_up: Tensor) -> Tensor:
    """silu(gate) * up, of the two halves of the last axis."""
    return _triton("pointwise").gate(gate_up.contiguous())


@_operator
def gate_backward(gate_up: Tensor, grad: Tensor) -> Tensor:
    return _triton("pointwise").gate_backward(gate_up.contiguous(), grad.contiguous())


gate.register_fake(lambda gate_up: gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2))
gate_backward.register_fake(_like)
gate.register_autograd(
    lambda ctx, grad: gate_backward(*ctx.saved_tensors, grad),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@_operator
def add_norm(x: Tensor, y: Tensor, size: int, eps: float) -> Tensor:
    """RMSNorm of x + y over the last axis, of which all past `size` is padding of zeros."""
    return _triton("pointwise").add_norm(x.contiguous(), y.contiguous(), None, size, eps)


@_operator
def add_norm_backward(x: Tensor, y: Tensor, grad: Tensor, size: int, eps: float) -> Tensor:
    return _triton("pointwise").add_norm(
        x.contiguous(), y.contiguous(), grad.contiguous(), size, eps
    )


def _save_add_norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.numbers = inputs[2:]


def _add_norm_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    both = add_norm_backward(*ctx.saved_tensors, grad, *ctx.numbers)
    return both, both, None, None


add_norm.register_fake(_like)
add_norm_backward.register_fake(_like)
add_norm.register_autograd(_add_norm_gradients, setup_context=_save_add_norm)


@_operator
def rope(qkv: Tensor, rotation: Tensor, backward: bool) -> Tensor:
    """Rotates neighbouring pairs of q and k in (batch, positions, 3 * heads * padded size)."""
    return _triton("qkv").rope(qkv.contiguous(), rotation.contiguous(), backward)


def _save_rope(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.reverse = not inputs[2]


rope.register_fake(_like)
rope.register_autograd(
    lambda ctx, grad: (rope(grad, *ctx.saved_tensors, ctx.reverse), None, None),
    setup_context=_save_rope,
)


@_operator
def attend(qkv: Tensor, heads: int, scale: float) -> tuple[Tensor, Tensor]:
    """The heads' outputs side by side, and each softmax's log2 of its sum."""
    out, log_sums = _attend_outputs(qkv, heads, scale)
    _triton("attention").attend(qkv.contiguous(), out, log_sums, heads, scale)
    return out, log_sums


@_operator
def attend_backward(
    qkv: Tensor, out: Tensor, log_sums: Tensor, grad: Tensor, heads: int, scale: float
) -> Tensor:
    tensors = [tensor.contiguous() for tensor in (qkv, out, log_sums, grad)]
    return _triton("attention").attend_backward(*tensors, heads, scale)


def _attend_outputs(qkv: Tensor, heads: int, scale: float) -> tuple[Tensor, Tensor]:
    batch, positions, columns = qkv.shape
    log_sums = qkv.new_empty(batch, heads, positions, dtype=torch.float32)
    return qkv.new_empty(batch, positions, columns // 3), log_sums


def _save_attend(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.numbers = inputs[1:]


attend.register_fake(_attend_outputs)
attend_backward.register_fake(_like)
attend.register_autograd(
    lambda ctx, grad, _: (attend_backward(*ctx.saved_tensors, grad, *ctx.numbers), None, None),
    setup_context=_save_attend,
)


@_operator
def damp(
    h: Tensor, out: Tensor, seeds: Tensor | None, stream: int, damping: float, noise: float
) -> Tensor:
    """(1 - damping) h + damping out, plus the noise of `stream`."""
    return _triton("damping").damp(h.contiguous(), out.contiguous(), seeds, stream, damping, noise)


damp.register_fake(_like)
damp.register_autograd(
    lambda ctx, grad: (grad * (1 - ctx.damping), grad * ctx.damping, None, None, None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "damping", inputs[4]),
)


class TritonKernels(Kernels):
    def _swiglu(self, h: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        """norm(h + swiglu(h)). A size such as 97 is padded, for the library's fast products."""
        size = h.shape[-1]
        if extra := -size % 8:
            h, gate_up = F.pad(h, (0, extra)), F.pad(gate_up, (0, extra))
            down = F.pad(down, (0, 0, 0, extra))
        h = h.contiguous()
        mixed = F.linear(gate(F.linear(h, gate_up.to(h.dtype))), down.to(h.dtype))
        return add_norm(h, mixed, size, self.network.eps)[..., :size]

    def _attention(self, h: Tensor, mix_in: Tensor, mix_out: Tensor) -> Tensor:
        net, width = self.network, h.shape[-1]
        mix_in, mix_out = attention_weights(net, mix_in.to(h.dtype), mix_out.to(h.dtype))
        qkv = F.linear(h, mix_in)
        if (rotation := padded_rotation(net)) is not None:
            qkv = rope(qkv, rotation, False)
        mixed, _ = attend(qkv, net.heads, (width // net.heads) ** -0.5)
        return add_norm(h, F.linear(mixed, mix_out), width, net.eps)

    def update(self, h: Tensor, other: Tensor, injected: Tensor | None, index: int) -> Tensor:
        net = self.network
        out = h + (other if injected is None else other + injected)
        for mix_in, mix_out, gate_up, down in net.layers:
            if net.heads:
                out = self._attention(out, mix_in, mix_out)
            else:
                out = self._swiglu(out.mT, mix_in, mix_out).mT
            out = self._swiglu(out, gate_up, down)
        seeds = net.noise.seeds(h) if net.noise.scale else None
        return damp(h, out, seeds, START_STREAMS + index, net.damping, net.noise.scale)
