"""norm(h + swiglu(h)) with gradient: across the positions in a mixer, and along the channels.

A variant builds a function of h from (gate_up, down, eps, dtype, across=).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from imr_fast.kernels import triton_utils
from imr_fast.kernels.check import Scratch, Trial
from imr_fast.kernels.eqr import ops
from imr_fast.kernels.eqr.damping import finish_rows, over_rows
from imr_fast.kernels.eqr.ops import NARROW, round_up
from imr_fast.kernels.eqr.swiglu import (
    aligned,
    bind_gate_up,
    bind_interleaved,
    corner,
    halves,
    launch_gate,
    pack,
    tiled_weights,
)
from imr_fast.kernels.registry import Choice, Operation, Tiles, Variant
from imr_fast.kernels.triton_utils import (
    approximate_tanh,
    block,
    counted,
    element_type,
    kernel,
    launch,
    like_first,
    lines_of,
    locate,
    numbered,
    operator,
    put,
    ragged_block,
    tiled,
)


def _reference(
    _: Tiles, gate_up: Tensor, down: Tensor, eps: float, dtype: torch.dtype, *, across: bool
) -> Callable[[Tensor], Tensor]:
    return lambda h: ops.plain_swiglu(h, gate_up, down, eps, across=across)


# "recomputed": the whole sub-layer is one operator, which keeps only its input, its output and the
# norm's factors. The backward kernel computes gate and up again. The library does the large
# products that remain: both weights' gradients, and a wide input's.


@triton.jit
def _through_gate(
    both: tl.tensor, grad_hidden: tl.tensor, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the hidden values, and the gradient of `both`."""
    LINES: tl.constexpr = both.shape[0]
    GROUPS: tl.constexpr = both.shape[1] // 16
    half, up = halves(both)
    t = approximate_tanh(half)
    silu = half + half * t
    grad_half = (grad_hidden * up * (1.0 + t + silu * (1.0 - t))).to(DTYPE)
    grad_up = (grad_hidden * silu).to(DTYPE)
    pairs = tl.join(
        tl.reshape(grad_half, (LINES, GROUPS, 8)), tl.reshape(grad_up, (LINES, GROUPS, 8))
    )
    return (silu * up).to(DTYPE), tl.reshape(tl.permute(pairs, (0, 1, 3, 2)), both.shape)


@triton.jit
def _through_norm(norm: tl.tuple, lines: tl.tensor, count: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Return the gradient of the norm's input. `norm` is (output, factors, output's gradient)."""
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
    """Store the input's gradient, and the four factors of the weights' gradients."""
    lines = numbered(tl.program_id(0), T.lines)
    count = counted(examples, S)
    at, mask = locate(lines, count, tl.arange(0, S.padded), S)
    line = tl.program_id(0) * T.lines
    tile = tl.load(x + at, mask, 0.0)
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
    rows = numbered(tl.program_id(0), ROWS)
    count = counted(examples, S)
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


@operator
def swiglu(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    cast_gate_up: Tensor,
    cast_down: Tensor,
    across: bool,
    eps: float,
    tile_sizes: list[int],
) -> tuple[Tensor, Tensor]:
    """Return the sub-layer's output and the norm's factors.

    The packed weights come twice: in float32 to take the gradients, and in the dtype of x.
    """
    x = x.contiguous()
    tiles = Tiles(*tile_sizes)
    out = torch.empty_like(x)
    scales = x.new_empty(len(x), x.shape[2 if across else 1], dtype=torch.float32)
    if len(cast_down) <= NARROW:
        # With one sum fewer than the backward pass, it has room for `step` units at a time.
        tiles = tiles._replace(units=tiles.step)
        bind_interleaved(tiles, x, out, (cast_gate_up, cast_down), eps, across=across)(None, scales)
        return out, scales
    count = scales.numel()
    hidden = x.new_empty(round_up(count, tiles.lines), cast_down.shape[1])
    bind_gate_up(tiles, x, cast_gate_up, hidden)()
    torch.addmm(x.flatten(0, 1), hidden[:count], cast_down.T, out=out.flatten(0, 1))
    finish_rows(out, eps, None, scales)
    return out, scales


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Compute aᵀ b in float32. Only cuBLAS gives that from 16-bit matrices."""
    return torch.mm(a.T, b, out_dtype=torch.float32) if a.is_cuda else a.T.float() @ b.float()


@operator
def swiglu_backward(
    x: Tensor,
    out: Tensor,
    scales: Tensor,
    gate_up: Tensor,
    down: Tensor,
    grad_out: Tensor,
    across: bool,
    tile_sizes: list[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x, and of the packed gate_up and down."""
    x = x.contiguous()
    norm = out.contiguous(), scales, grad_out.contiguous()
    count = scales.numel()
    size, inner = down.shape
    tiles = aligned(Tiles(*tile_sizes), size)
    sizes = lines_of(x, padded=size, inner=inner, approximate=True, across=across)
    lines = round_up(count, tiles.lines)
    grad_x = torch.empty_like(x)
    hidden = x.new_empty(lines, inner)
    grad_both = x.new_empty(lines, 2 * inner)
    outputs = (
        tiled(hidden, tiles.lines, tiles.units, tiles),
        tiled(grad_both, tiles.lines, 2 * tiles.units, tiles),
    )
    programs = lines // tiles.lines
    if size <= NARROW:
        rows = x.new_empty(lines, size)
        grad = x.new_empty(lines, size)
        tensors = (x, norm, grad_x, *tiled_weights(gate_up, down, tiles), rows, grad, *outputs)
        launch(_narrow_backward, programs, *tensors, len(x), S=sizes, T=tiles)
        return grad_x, _product(grad_both, rows), _product(grad, hidden)

    over_rows(_norm_backward, grad_x, norm, len(x))
    rows = x.flatten(0, 1)
    grad = grad_x.flatten(0, 1)
    inputs = (
        tiled(rows, tiles.lines, tiles.step, tiles),
        tiled(grad, tiles.lines, tiles.step, tiles),
        tiled(gate_up, 2 * tiles.units, tiles.step, tiles),
        tiled(down, tiles.step, tiles.units, tiles),
    )
    programs *= inner // tiles.units
    constants = {"S": sizes, "T": tiles, "DTYPE": element_type(x)}
    launch(_gate_up_backward, programs, *inputs, *outputs, len(x), **constants)
    grad_gate_up = _product(grad_both[:count], rows)
    grad_down = _product(grad, hidden[:count])
    grad.addmm_(grad_both[:count], gate_up)
    return grad_x, grad_gate_up, grad_down


@swiglu.register_fake
def _(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    across = rest[4]
    return like_first(x), x.new_empty(len(x), x.shape[2 if across else 1], dtype=torch.float32)


@swiglu_backward.register_fake
def _(x: Tensor, out: Tensor, scales: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return like_first(x), *(w.new_empty(w.shape, dtype=torch.float32) for w in rest[:2])


def _save_swiglu(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, _, _, cast_gate_up, cast_down, across, _, tile_sizes = inputs
    ctx.save_for_backward(x, *output, cast_gate_up, cast_down)
    ctx.mark_non_differentiable(output[1])
    ctx.numbers = across, tile_sizes


swiglu.register_autograd(
    lambda ctx, grad, _: (*swiglu_backward(*ctx.saved_tensors, grad, *ctx.numbers), *[None] * 5),
    setup_context=_save_swiglu,
)


def build_recomputed(
    tiles: Tiles, gate_up: Tensor, down: Tensor, eps: float, dtype: torch.dtype, *, across: bool
) -> Callable[[Tensor], Tensor]:
    packed = pack(gate_up, down, max(tiles.units, tiles.step))
    cast = [weight.detach().to(dtype) for weight in packed]
    return lambda h: swiglu(h, *packed, *cast, across, eps, list(tiles))[0]


# "pointwise": the library's products, with a kernel each for the gate and the norm between them.


@operator
def gate(gate_up: Tensor) -> Tensor:
    """Compute silu(gate) * up, of the two halves of the last axis."""
    return launch_gate(_like_half(gate_up), gate_up.contiguous(), None)


@operator
def gate_backward(gate_up: Tensor, grad: Tensor) -> Tensor:
    gate_up = gate_up.contiguous()
    return launch_gate(torch.empty_like(gate_up), gate_up, grad.contiguous())


def _like_half(gate_up: Tensor) -> Tensor:
    return gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)


gate.register_fake(_like_half)
gate_backward.register_fake(like_first)
gate.register_autograd(
    lambda ctx, grad: gate_backward(*ctx.saved_tensors, grad),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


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
    """Store norm(x + y); or given `grad`, the gradient of x + y."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)
    at = rows[:, None] * STRIDE + columns[None, :]
    mask = (rows < count)[:, None] & (columns < STRIDE)[None, :]
    value = tl.load(x + at, mask, 0.0).to(tl.float32) + tl.load(y + at, mask, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(value * value, 1) / SIZE + tl.cast(eps, tl.float32))[:, None]
    value *= scale
    if grad is not None:
        g = tl.load(grad + at, mask, 0.0).to(tl.float32)
        value = scale * (g - value * (tl.sum(g * value, 1) / SIZE)[:, None])
    tl.store(out + at, value.to(out.dtype.element_ty), mask)


def _launch_add_norm(x: Tensor, y: Tensor, grad: Tensor | None, size: int, eps: float) -> Tensor:
    out = torch.empty_like(x)
    stride = x.shape[-1]
    count = x.numel() // stride
    columns = triton.next_power_of_2(stride)
    rows = max(1, 2 * triton_utils.VALUES // max(32, columns))
    sizes = {"SIZE": size, "STRIDE": stride, "ROWS": rows, "COLUMNS": columns}
    launch(_add_norm, triton.cdiv(count, rows), out, x, y, grad, count, eps, **sizes)
    return out


@operator
def add_norm(x: Tensor, y: Tensor, size: int, eps: float) -> Tensor:
    """Compute the RMSNorm of x + y over the last axis, which is padded with zeros past `size`."""
    return _launch_add_norm(x.contiguous(), y.contiguous(), None, size, eps)


@operator
def add_norm_backward(x: Tensor, y: Tensor, grad: Tensor, size: int, eps: float) -> Tensor:
    return _launch_add_norm(x.contiguous(), y.contiguous(), grad.contiguous(), size, eps)


def _save_add_norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.numbers = inputs[2:]


def _add_norm_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    both = add_norm_backward(*ctx.saved_tensors, grad, *ctx.numbers)
    return both, both, None, None


add_norm.register_fake(like_first)
add_norm_backward.register_fake(like_first)
add_norm.register_autograd(_add_norm_gradients, setup_context=_save_add_norm)


def _along_rows(h: Tensor, gate_up: Tensor, down: Tensor, eps: float) -> Tensor:
    size = h.shape[-1]
    extra = -size % 8  # a size such as 97 is padded, for the library's fast products
    if extra:
        h = F.pad(h, (0, extra))
        gate_up = F.pad(gate_up, (0, extra))
        down = F.pad(down, (0, 0, 0, extra))
    h = h.contiguous()
    mixed = F.linear(gate(F.linear(h, gate_up.to(h.dtype))), down.to(h.dtype))
    return add_norm(h, mixed, size, eps)[..., :size]


def build_pointwise(
    _: Tiles, gate_up: Tensor, down: Tensor, eps: float, dtype: torch.dtype, *, across: bool
) -> Callable[[Tensor], Tensor]:
    if across:
        return lambda h: _along_rows(h.mT, gate_up, down, eps).mT
    return lambda h: _along_rows(h, gate_up, down, eps)


# The operations


def _trial(choice: Choice, scratch: Scratch, *, across: bool) -> Trial:
    h = scratch.states().requires_grad_()
    weights = ops.trial_swiglu_weights(scratch, across=across)
    with torch.enable_grad():
        function = choice.build(*weights, 1e-5, scratch.dtype, across=across)
    return scratch.with_gradient(lambda: function(h), [h], weights)


MIXING_GRADIENT = Operation(
    "mixing_gradient",
    (
        Variant("recomputed", "triton", build_recomputed, ops.is_short),
        Variant("pointwise", "triton", build_pointwise),
        Variant("reference", "reference", _reference),
    ),
    partial(_trial, across=True),
)
SWIGLU_GRADIENT = Operation(
    "swiglu_gradient",
    (
        Variant("recomputed", "triton", build_recomputed, ops.is_narrow),
        Variant("recomputed_wide", "triton", build_recomputed, ops.is_wide),
        Variant("pointwise", "triton", build_pointwise),
        Variant("reference", "reference", _reference),
    ),
    partial(_trial, across=False),
)
