"""The gate and the norm, forward and backward, between the library's products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from imr_fast.kernels.triton import launch


@triton.jit(do_not_specialize=["count"])
def _gate(
    out: tl.tensor,
    gate_up: tl.tensor,
    grad: tl.tensor,
    count: tl.tensor,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """silu(gate) * up; or given `grad`, the gradients of gate and up."""
    unit = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    at, mask = unit // INNER * INNER + unit, unit < count.to(tl.int64) * INNER
    gate = tl.load(gate_up + at, mask, 0.0).to(tl.float32)
    up = tl.load(gate_up + at + INNER, mask, 0.0).to(tl.float32)
    opening = 1.0 / (1.0 + tl.exp2(gate * -1.4426950408889634))
    if grad is None:
        tl.store(out + unit, (gate * opening * up).to(out.dtype.element_ty), mask)
    else:
        g = tl.load(grad + unit, mask, 0.0).to(tl.float32) * opening
        tl.store(out + at, (g * up * (1.0 + gate * (1.0 - opening))).to(out.dtype.element_ty), mask)
        tl.store(out + at + INNER, (g * gate).to(out.dtype.element_ty), mask)


def _run_gate(out: Tensor, gate_up: Tensor, grad: Tensor | None) -> Tensor:
    count, inner = gate_up.shape[:-1].numel(), gate_up.shape[-1] // 2
    programs = triton.cdiv(count * inner, launch.VALUES)
    launch.launch(_gate, programs, out, gate_up, grad, count, INNER=inner, BLOCK=launch.VALUES)
    return out


def gate(gate_up: Tensor, out: Tensor | None = None) -> Tensor:
    if out is None:
        out = gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)
    return _run_gate(out, gate_up, None)


def gate_backward(gate_up: Tensor, grad: Tensor) -> Tensor:
    return _run_gate(torch.empty_like(gate_up), gate_up, grad)


@triton.jit(do_not_specialize=["count"])
def _add_norm(
    out: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    grad: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    at = rows[:, None] * STRIDE + columns[None, :]
    mask = (rows < count)[:, None] & (columns < STRIDE)[None, :]
    value = tl.load(x + at, mask, 0.0).to(tl.float32) + tl.load(y + at, mask, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(value * value, 1) / SIZE + tl.cast(eps, tl.float32))[:, None]
    value *= scale
    if grad is not None:
        g = tl.load(grad + at, mask, 0.0).to(tl.float32)
        value = scale * (g - value * (tl.sum(g * value, 1) / SIZE)[:, None])
    tl.store(out + at, value.to(out.dtype.element_ty), mask)


def add_norm(x: Tensor, y: Tensor, grad: Tensor | None, size: int, eps: float) -> Tensor:
    """norm(x + y); or given `grad`, the gradient of x + y."""
    out, stride = torch.empty_like(x), x.shape[-1]
    count, columns = x.numel() // stride, triton.next_power_of_2(stride)
    rows = max(1, 2 * launch.VALUES // max(32, columns))
    sizes = {"SIZE": size, "STRIDE": stride, "ROWS": rows, "COLUMNS": columns}
    launch.launch(_add_norm, triton.cdiv(count, rows), out, x, y, grad, count, eps, **sizes)
    return out
