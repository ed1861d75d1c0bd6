"""The swiglu's gradients, with gate and up computed again inside the kernel that needs them.

The library does the large products that remain: both weights' gradients, and a wide input's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from imr_fast.kernels.swiglu import cublas, interleaved
from imr_fast.kernels.swiglu.cublas import corner
from imr_fast.kernels.swiglu.interleaved import halves
from imr_fast.kernels.triton import approximate, launch
from imr_fast.kernels.triton.ending import finish_rows, over_rows
from imr_fast.kernels.triton.lines import (
    block,
    counted,
    kernel,
    lines_of,
    locate,
    numbered,
    put,
    ragged_block,
)
from imr_fast.kernels.variants import Tiles
from imr_fast.kernels.workspace import NARROW, round_up

Packed = tuple[Tensor, Tensor]
Saved = tuple[Tensor, Tensor, Tensor, Tensor]  # x, out, the norm's factors, the gradient of out
Gradients = tuple[Tensor, Tensor, Tensor]  # of x, and of the packed gate_up and down


@triton.jit
def _through_gate(
    both: tl.tensor, grad_hidden: tl.tensor, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """(the hidden values, the gradient of `both`)."""
    LINES: tl.constexpr = both.shape[0]
    GROUPS: tl.constexpr = both.shape[1] // 16
    half, up = halves(both)
    t = approximate.tanh(half)
    silu = half + half * t
    grad_half = (grad_hidden * up * (1.0 + t + silu * (1.0 - t))).to(DTYPE)
    grad_up = (grad_hidden * silu).to(DTYPE)
    pairs = tl.join(
        tl.reshape(grad_half, (LINES, GROUPS, 8)), tl.reshape(grad_up, (LINES, GROUPS, 8))
    )
    return (silu * up).to(DTYPE), tl.reshape(tl.permute(pairs, (0, 1, 3, 2)), both.shape)


@triton.jit
def _through_norm(norm: tl.tuple, lines: tl.tensor, count: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The gradient of the norm's input. `norm` is its output, factors and output's gradient."""
    at, mask = locate(lines, count, tl.arange(0, S.padded), S)
    out = tl.load(norm[0] + at, mask, 0.0).to(tl.float32)
    scale = tl.load(norm[1] + lines, lines < count, 0.0)[:, None]
    grad = tl.load(norm[2] + at, mask, 0.0).to(tl.float32)
    grad = scale * (grad - out * (tl.sum(out * grad, 1) / S.size)[:, None])
    return grad.to(norm[0].dtype.element_ty)


@kernel
def _narrow_backward(
    x: tl.tensor,
    norm: tl.tuple,
    grad_x: tl.tensor,
    gate_up: tl.tensor,
    down: tl.tensor,
    x_lines: tl.tensor,
    grad_lines: tl.tensor,
    hidden: tl.tensor,
    grad_both: tl.tensor,
    examples: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """The input's gradient, and the four matrices whose products are the weights' gradients."""
    lines, count = numbered(tl.program_id(0), T.lines), counted(examples, S)
    at, mask = locate(lines, count, tl.arange(0, S.padded), S)
    line, tile = tl.program_id(0) * T.lines, tl.load(x + at, mask, 0.0)
    grad = _through_norm(norm, lines, count, S)
    put(x_lines, line, 0, tile, S.padded, False)
    put(grad_lines, line, 0, grad, S.padded, False)
    total = grad.to(tl.float32)
    for first in range(0, S.inner, T.units):
        weights = block(gate_up, 2 * first, 0, 2 * T.units, S.padded, S.padded, T)
        grad_hidden = tl.dot(grad, block(down, 0, first, S.padded, T.units, S.inner, T))
        active, slopes = _through_gate(tl.dot(tile, weights.T), grad_hidden, tile.dtype)
        total = tl.dot(slopes, weights, total)
        put(hidden, line, first, active, S.inner, T.tma)
        put(grad_both, line, 2 * first, slopes, 2 * S.inner, T.tma)
    tl.store(grad_x + at, total.to(tile.dtype), mask)


@kernel
def _norm_backward(
    grad: tl.tensor, norm: tl.tuple, examples: tl.tensor, S: tl.constexpr, ROWS: tl.constexpr
) -> None:
    rows, count = numbered(tl.program_id(0), ROWS), counted(examples, S)
    at, mask = locate(rows, count, tl.arange(0, S.padded), S)
    tl.store(grad + at, _through_norm(norm, rows, count, S), mask)


@kernel
def _gate_up_backward(
    x: tl.tensor,
    grad: tl.tensor,
    gate_up: tl.tensor,
    down: tl.tensor,
    hidden: tl.tensor,
    grad_both: tl.tensor,
    examples: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    line, unit = corner(S, T)
    count = counted(examples, S)
    both = tl.zeros((T.lines, 2 * T.units), tl.float32)
    grad_hidden = tl.zeros((T.lines, T.units), tl.float32)
    for first in range(0, S.size, T.step):
        pairs = ragged_block(gate_up, 2 * unit, first, 2 * S.inner, 2 * T.units, T.step, S.size, T)
        rows = ragged_block(x, line, first, count, T.lines, T.step, S.size, T)
        both = tl.dot(rows, pairs.T, both)
        units = ragged_block(down, first, unit, S.size, T.step, T.units, S.inner, T)
        slopes = ragged_block(grad, line, first, count, T.lines, T.step, S.size, T)
        grad_hidden = tl.dot(slopes, units, grad_hidden)
    active, grad_pairs = _through_gate(both, grad_hidden, DTYPE)
    put(hidden, line, unit, active, S.inner, T.tma)
    put(grad_both, line, 2 * unit, grad_pairs, 2 * S.inner, T.tma)


def forward(
    tiles: Tiles, x: Tensor, packed: Packed, across: bool, eps: float
) -> tuple[Tensor, Tensor]:
    """(out, the norm's factors)."""
    (gate_up, down), out = packed, torch.empty_like(x)
    scales = x.new_empty(len(x), x.shape[2 if across else 1], dtype=torch.float32)
    if len(down) <= NARROW:
        # With one sum fewer than the backward pass, it has room for `step` units at a time.
        tiles = tiles._replace(units=tiles.step)
        interleaved.bind(tiles, x, out, packed, across, eps)(None, scales)
        return out, scales
    count = scales.numel()
    hidden = x.new_empty(round_up(count, tiles.lines), down.shape[1])
    cublas.bind_gate_up(tiles, x, gate_up, hidden)()
    torch.addmm(x.flatten(0, 1), hidden[:count], down.T, out=out.flatten(0, 1))
    finish_rows(out, eps, None, scales)
    return out, scales


def _product(a: Tensor, b: Tensor) -> Tensor:
    """aᵀ b in float32. Only cuBLAS gives that from 16-bit matrices."""
    return torch.mm(a.T, b, out_dtype=torch.float32) if a.is_cuda else a.T.float() @ b.float()


def backward(tiles: Tiles, saved: Saved, packed: Packed, across: bool) -> Gradients:
    (x, *norm), (gate_up, down), count = saved, packed, saved[2].numel()
    size, inner = down.shape
    tiles = cublas.aligned(tiles, size)
    sizes, lines = lines_of(x, across, size, inner, approximate=True), round_up(count, tiles.lines)
    grad_x = torch.empty_like(x)
    hidden, grad_both = x.new_empty(lines, inner), x.new_empty(lines, 2 * inner)
    outputs = (
        launch.tiled(hidden, tiles.lines, tiles.units, tiles),
        launch.tiled(grad_both, tiles.lines, 2 * tiles.units, tiles),
    )
    programs = lines // tiles.lines
    if size <= NARROW:
        rows, grad = x.new_empty(lines, size), x.new_empty(lines, size)
        weights = interleaved.tiled_weights(gate_up, down, tiles)
        tensors = (x, tuple(norm), grad_x, *weights, rows, grad, *outputs)
        launch.launch(_narrow_backward, programs, *tensors, len(x), S=sizes, T=tiles)
        return grad_x, _product(grad_both, rows), _product(grad, hidden)

    over_rows(_norm_backward, grad_x, tuple(norm), len(x))
    rows, grad = x.flatten(0, 1), grad_x.flatten(0, 1)
    inputs = (
        launch.tiled(rows, tiles.lines, tiles.step, tiles),
        launch.tiled(grad, tiles.lines, tiles.step, tiles),
        launch.tiled(gate_up, 2 * tiles.units, tiles.step, tiles),
        launch.tiled(down, tiles.step, tiles.units, tiles),
    )
    programs *= inner // tiles.units
    constants = {"S": sizes, "T": tiles, "DTYPE": launch.element_type(x)}
    launch.launch(_gate_up_backward, programs, *inputs, *outputs, len(x), **constants)
    grad_gate_up, grad_down = _product(grad_both[:count], rows), _product(grad, hidden[:count])
    grad.addmm_(grad_both[:count], gate_up)
    return grad_x, grad_gate_up, grad_down
