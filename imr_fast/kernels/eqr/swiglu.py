"""x = norm(x + swiglu(x)) in place: across the positions in a mixer, and along the channels.

A variant builds a SubLayer from (workspace, gate_up, down, across=).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from imr_fast.kernels import triton_utils
from imr_fast.kernels.check import Scratch, Trial
from imr_fast.kernels.eqr import ops
from imr_fast.kernels.eqr.damping import finish_rows, finish_strips, finish_update
from imr_fast.kernels.eqr.ops import NARROW, Epilogue, SubLayer, Workspace, cover, pad, round_up
from imr_fast.kernels.registry import Case, Choice, Operation, Tiles, Variant
from imr_fast.kernels.triton_utils import (
    approximate_tanh,
    block,
    counted,
    element_type,
    kernel,
    launch,
    lines_of,
    locate,
    norm_scale,
    numbered,
    put,
    ragged_block,
    tiled,
    weight_tile,
)


def _reference(
    _: Tiles, work: Workspace, gate_up: Tensor, down: Tensor, *, across: bool
) -> SubLayer:
    def run(epilogue: Epilogue | None) -> None:
        work.finish(ops.plain_swiglu(work.x, gate_up, down, work.eps, across=across), epilogue)

    return run


# "interleaved": a narrow swiglu in one kernel, with one product for gate and up, and one
# instruction for silu.


def pack(gate_up: Tensor, down: Tensor, units: int) -> tuple[Tensor, Tensor]:
    """Let gate and up alternate in eights, so that one product gives a thread both.

    The gate is halved, for silu(2h) = h + h tanh(h). Hidden units are padded to a multiple of
    `units`, and a narrow line to a power of two. Packing is differentiable.
    """
    size, inner = down.shape
    size = cover(size) if size <= NARROW else size
    inner = round_up(inner, units)
    gate, up = (pad(half, inner, size).view(-1, 8, size) for half in gate_up.chunk(2))
    return torch.stack([gate / 2, up], 1).flatten(0, 2), pad(down, size, inner)


@triton.jit
def halves(both: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Split a product with packed weights into (half the gate, up), within the registers."""
    LINES: tl.constexpr = both.shape[0]
    UNITS: tl.constexpr = both.shape[1] // 2
    half, up = tl.split(tl.permute(tl.reshape(both, (LINES, UNITS // 8, 2, 8)), (0, 1, 3, 2)))
    return tl.reshape(half, (LINES, UNITS)), tl.reshape(up, (LINES, UNITS))


@triton.jit
def activate(both: tl.tensor) -> tl.tensor:
    half, up = halves(both)
    return (half + half * approximate_tanh(half)) * up


@triton.jit
def add_swiglu(
    tile: tl.tensor, gate_up: tl.tensor, down: tl.tensor, S: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    out = tile.to(tl.float32)
    for first in range(0, S.inner, T.units):
        both = tl.dot(tile, block(gate_up, 2 * first, 0, 2 * T.units, S.padded, S.padded, T).T)
        hidden = activate(both).to(tile.dtype)
        out = tl.dot(hidden, block(down, 0, first, S.padded, T.units, S.inner, T).T, out)
    return out


@kernel
def _interleaved(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    gate_up: tl.tensor,
    down: tl.tensor,
    examples: tl.tensor,
    eps: tl.tensor,
    epilogue: tl.tuple,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    lines = numbered(tl.program_id(0), T.lines)
    count = counted(examples, S)
    at, mask = locate(lines, count, tl.arange(0, S.padded), S)
    mixed = add_swiglu(tl.load(x + at, mask, 0.0), gate_up, down, S, T)
    scale = norm_scale(tl.sum(mixed * mixed, 1), eps, S)
    tl.store(out + at, (mixed * scale[:, None]).to(out.dtype.element_ty), mask)
    if scales is not None:
        tl.store(scales + lines, scale, lines < count)
    if epilogue is not None:
        finish_strips(out, count, epilogue, S, T)


def tiled_weights(gate_up: Tensor, down: Tensor, tiles: Tiles) -> tuple[Any, Any]:
    """Wrap packed weights as `add_swiglu` takes them."""
    return (
        tiled(gate_up, 2 * tiles.units, len(down), tiles),
        tiled(down, len(down), tiles.units, tiles),
    )


def bind_interleaved(
    tiles: Tiles, x: Tensor, out: Tensor, packed: tuple[Tensor, Tensor], eps: float, *, across: bool
) -> Callable[..., None]:
    """Return the launch, as a function of the epilogue and of a place for the norm's factors."""
    padded, inner = packed[1].shape
    sizes = lines_of(x, padded=padded, inner=inner, approximate=True, across=across)
    programs = triton.cdiv(len(x) * sizes.each, tiles.lines)
    weights = tiled_weights(*packed, tiles)

    def run(epilogue: Epilogue | None, scales: Tensor | None = None) -> None:
        tensors = (x, out, scales, *weights)
        launch(_interleaved, programs, *tensors, len(x), eps, epilogue, S=sizes, T=tiles)

    return run


def build_interleaved(
    tiles: Tiles, work: Workspace, gate_up: Tensor, down: Tensor, *, across: bool
) -> SubLayer:
    packed = pack(gate_up, down, tiles.units)
    return bind_interleaved(tiles, work.x, work.x, packed, work.eps, across=across)


# "cublas_down" and "cublas": wide swiglus. A tile that spans the norm's columns ruins the down
# product, so cuBLAS takes it.


@triton.jit
def corner(S: tl.constexpr, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's first line and first hidden unit. Neighbours share their lines."""
    program = tl.program_id(0)
    across = S.inner // T.units
    return program // across * T.lines, program % across * T.units


@kernel
def _gate_up_product(
    x: tl.tensor,
    gate_up: tl.tensor,
    hidden: tl.tensor,
    examples: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    line, unit = corner(S, T)
    both = tl.zeros((T.lines, 2 * T.units), tl.float32)
    for first in range(0, S.size, T.step):
        rows = ragged_block(x, line, first, counted(examples, S), T.lines, T.step, S.size, T)
        pairs = ragged_block(gate_up, 2 * unit, first, 2 * S.inner, 2 * T.units, T.step, S.size, T)
        both = tl.dot(rows, pairs.T, both)
    put(hidden, line, unit, activate(both).to(DTYPE), S.inner, T.tma)


@triton.jit(do_not_specialize=["count"])
def _gate(
    out: tl.tensor,
    gate_up: tl.tensor,
    grad: tl.tensor,
    count: tl.tensor,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store silu(gate) * up; or given `grad`, the gradients of gate and up."""
    unit = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    at = unit // INNER * INNER + unit
    mask = unit < count.to(tl.int64) * INNER
    gate = tl.load(gate_up + at, mask, 0.0).to(tl.float32)
    up = tl.load(gate_up + at + INNER, mask, 0.0).to(tl.float32)
    opening = 1.0 / (1.0 + tl.exp2(gate * -1.4426950408889634))
    if grad is None:
        tl.store(out + unit, (gate * opening * up).to(out.dtype.element_ty), mask)
    else:
        g = tl.load(grad + unit, mask, 0.0).to(tl.float32) * opening
        tl.store(out + at, (g * up * (1.0 + gate * (1.0 - opening))).to(out.dtype.element_ty), mask)
        tl.store(out + at + INNER, (g * gate).to(out.dtype.element_ty), mask)


def launch_gate(out: Tensor, gate_up: Tensor, grad: Tensor | None) -> Tensor:
    """Fill `out` with silu(gate) * up; or given `grad`, with the gradients of gate and up."""
    count = gate_up.shape[:-1].numel()
    inner = gate_up.shape[-1] // 2
    programs = triton.cdiv(count * inner, triton_utils.VALUES)
    launch(_gate, programs, out, gate_up, grad, count, INNER=inner, BLOCK=triton_utils.VALUES)
    return out


def aligned(tiles: Tiles, width: int) -> Tiles:
    """Turn the tensor memory accelerator off, unless rows are multiples of 16 bytes."""
    return tiles._replace(tma=0) if width % 8 else tiles


def bind_gate_up(tiles: Tiles, x: Tensor, gate_up: Tensor, hidden: Tensor) -> Callable[[], None]:
    """Build hidden = silu(x gate) * (x up) from packed weights. `hidden` holds whole tiles."""
    tiles = aligned(tiles, x.shape[2])
    sizes = lines_of(x, padded=x.shape[2], inner=hidden.shape[1], approximate=True)
    programs = len(hidden) // tiles.lines * (sizes.inner // tiles.units)
    tensors = (
        tiled(x.flatten(0, 1), tiles.lines, tiles.step, tiles),
        tiled(gate_up, 2 * tiles.units, tiles.step, tiles),
        tiled(hidden, tiles.lines, tiles.units, tiles),
    )
    constants = {"S": sizes, "T": tiles, "DTYPE": element_type(x)}
    return lambda: launch(_gate_up_product, programs, *tensors, len(x), **constants)


def project_by_cublas(work: Workspace, hidden: Tensor, down: Tensor) -> SubLayer:
    """Build x = norm(x + hidden down)."""
    rows = work.x.flatten(0, 1)
    hidden = hidden[: len(rows)]
    transposed = down.T

    def run(epilogue: Epilogue | None) -> None:
        rows.addmm_(hidden, transposed)
        finish_rows(work.x, work.eps, epilogue)

    return run


def _then(first: Callable[[], object], second: SubLayer) -> SubLayer:
    def run(epilogue: Epilogue | None) -> None:
        first()
        second(epilogue)

    return run


def build_cublas_down(
    tiles: Tiles, work: Workspace, gate_up: Tensor, down: Tensor, *, across: bool
) -> SubLayer:
    """Use our product for gate and up, which also applies the activation."""
    gate_up, down = pack(gate_up, down, tiles.units)
    hidden = work.buffer("hidden", round_up(work.x.shape[:2].numel(), tiles.lines), down.shape[1])
    first = bind_gate_up(tiles, work.x, gate_up, hidden)
    return _then(first, project_by_cublas(work, hidden, down))


def build_cublas(
    _: Tiles, work: Workspace, gate_up: Tensor, down: Tensor, *, across: bool
) -> SubLayer:
    """Leave both products to cuBLAS."""
    rows = work.x.flatten(0, 1)
    transposed = gate_up.T
    both = work.buffer("gate and up", len(rows), len(gate_up))
    hidden = work.buffer("hidden", len(rows), down.shape[1])
    return _then(
        lambda: launch_gate(hidden, torch.mm(rows, transposed, out=both), None),
        project_by_cublas(work, hidden, down),
    )


# "split": a product each for gate and up, at any size and in any dtype.


@triton.jit
def _activate(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * up / (1.0 + tl.exp2(gate * -1.4426950408889634))


@triton.jit
def _finish_lines(
    x: tl.tensor,
    lines: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    epilogue: tl.tuple,
    S: tl.constexpr,
) -> None:
    """Scale lines that this program has just stored. Narrow strips keep the noise in registers."""
    tl.debug_barrier()
    for first in range(0, S.size, 32):
        at, mask = locate(lines, count, first + tl.arange(0, 32), S)
        out = tl.load(x + at, mask, 0.0).to(tl.float32) * scale
        if epilogue is None:
            tl.store(x + at, out.to(x.dtype.element_ty), mask)
        else:
            finish_update(out, x, lines, count, first, epilogue, S)


@kernel
def _narrow_swiglu(
    x: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    down: tl.tensor,
    examples: tl.tensor,
    eps: tl.tensor,
    epilogue: tl.tuple,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Run the sub-layer on lines that fit one tile, so the hidden values never leave the chip."""
    lines = numbered(tl.program_id(0), T.lines)
    count = counted(examples, S)
    columns = tl.arange(0, S.padded)
    at, mask = locate(lines, count, columns, S)
    tile = tl.load(x + at, mask, 0.0)
    out = tile.to(tl.float32)
    for first in range(0, S.inner, T.units):
        units = first + tl.arange(0, T.units)
        gate_tile = weight_tile(gate, columns, units, S.padded)
        gates = tl.dot(tile, gate_tile, input_precision=S.precision)
        ups = tl.dot(tile, weight_tile(up, columns, units, S.padded), input_precision=S.precision)
        hidden = _activate(gates, ups).to(tile.dtype)
        down_tile = weight_tile(down, units, columns, S.inner)
        out = tl.dot(hidden, down_tile, out, input_precision=S.precision)
    scale = norm_scale(tl.sum(out * out, 1), eps, S)[:, None]
    tl.store(x + at, (out * scale if epilogue is None else out).to(tile.dtype), mask)
    if epilogue is not None:
        _finish_lines(x, lines, count, scale, epilogue, S)


@kernel
def _gate_up(
    x: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    hidden: tl.tensor,
    examples: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Store hidden = silu(x gate) * (x up). Neighbouring programs share their lines of x."""
    program = tl.program_id(0)
    across = S.inner // T.columns
    lines = numbered(program // across, T.lines)
    count = counted(examples, S)
    units = program % across * T.columns + tl.arange(0, T.columns)
    gates = tl.zeros((T.lines, T.columns), tl.float32)
    ups = tl.zeros((T.lines, T.columns), tl.float32)
    for first in range(0, S.size, T.step):
        columns = first + tl.arange(0, T.step)
        at, mask = locate(lines, count, columns, S)
        tile = tl.load(x + at, mask, 0.0)
        gate_tile = weight_tile(gate, columns, units, S.padded)
        gates = tl.dot(tile, gate_tile, gates, input_precision=S.precision)
        up_tile = weight_tile(up, columns, units, S.padded)
        ups = tl.dot(tile, up_tile, ups, input_precision=S.precision)
    to = hidden + lines[:, None] * S.inner + units[None, :]
    tl.store(to, _activate(gates, ups).to(hidden.dtype.element_ty), (lines < count)[:, None])


@kernel
def _project_norm(
    x: tl.tensor,
    hidden: tl.tensor,
    down: tl.tensor,
    examples: tl.tensor,
    eps: tl.tensor,
    epilogue: tl.tuple,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Store norm(x + hidden down). A line wider than a tile is normalised from the cache."""
    lines = numbered(tl.program_id(0), T.lines)
    count = counted(examples, S)
    squares = tl.zeros((T.lines,), tl.float32)
    for first in range(0, S.size, T.columns):
        columns = first + tl.arange(0, T.columns)
        out = tl.zeros((T.lines, T.columns), tl.float32)
        for unit in range(0, S.inner, T.step):
            units = unit + tl.arange(0, T.step)
            source = hidden + lines[:, None] * S.inner + units[None, :]
            tile = tl.load(source, (lines < count)[:, None], 0.0)
            down_tile = weight_tile(down, units, columns, S.inner)
            out = tl.dot(tile, down_tile, out, input_precision=S.precision)
        at, mask = locate(lines, count, columns, S)
        out += tl.load(x + at, mask, 0.0).to(tl.float32)
        squares += tl.sum(out * out, 1)
        if S.size <= T.columns and epilogue is None:
            out *= norm_scale(squares, eps, S)[:, None]
        tl.store(x + at, out.to(x.dtype.element_ty), mask)
    if S.size > T.columns or epilogue is not None:
        _finish_lines(x, lines, count, norm_scale(squares, eps, S)[:, None], epilogue, S)


def project(
    tiles: Tiles, work: Workspace, hidden: Tensor, down: Tensor, *, across: bool
) -> SubLayer:
    """Build x = norm(x + hidden down), where `hidden` is padded to whole tiles."""
    x = work.x
    tiles = tiles._replace(columns=min(tiles.columns, cover(len(down))))
    padded = round_up(len(down))
    inner = hidden.shape[1]
    sizes = lines_of(x, padded=padded, inner=inner, approximate=False, across=across)
    programs = triton.cdiv(len(hidden), tiles.lines)
    down = pad(down, padded, inner)
    return lambda epilogue: launch(
        _project_norm, programs, x, hidden, down, len(x), work.eps, epilogue, S=sizes, T=tiles
    )


def build_split(
    tiles: Tiles, work: Workspace, gate_up: Tensor, down: Tensor, *, across: bool
) -> SubLayer:
    x = work.x
    size, inner = down.shape
    padded = cover(size) if size <= NARROW else round_up(size)
    sizes = lines_of(x, padded=padded, inner=round_up(inner), approximate=False, across=across)
    gate, up = (pad(half, sizes.inner, padded) for half in gate_up.chunk(2))
    programs = triton.cdiv(len(x) * sizes.each, tiles.lines)
    if size <= NARROW:
        tensors = x, gate, up, pad(down, padded, sizes.inner)
        return lambda epilogue: launch(
            _narrow_swiglu, programs, *tensors, len(x), work.eps, epilogue, S=sizes, T=tiles
        )

    hidden = work.buffer("hidden", len(x) * sizes.each, sizes.inner)
    halved = tiles._replace(columns=min(64, tiles.columns))  # it holds gate and up side by side
    programs *= sizes.inner // halved.columns
    return _then(
        lambda: launch(_gate_up, programs, x, gate, up, hidden, len(x), S=sizes, T=halved),
        project(tiles, work, hidden, down, across=across),
    )


# The operations


def _fits_a_row(case: Case) -> bool:
    return case.sizes.width <= ops.WIDEST_ROW


def _trial(choice: Choice, scratch: Scratch, *, across: bool) -> Trial:
    work = Workspace(scratch.states(), 1e-5)
    weights = [
        w.detach().to(scratch.dtype) for w in ops.trial_swiglu_weights(scratch, across=across)
    ]
    sublayer = choice.build(work, *weights, across=across)
    epilogue = None if across else ops.trial_epilogue(scratch)

    def results() -> list[Tensor]:
        if epilogue is not None and scratch.sizes.layers > 1:
            sublayer(None)
        sublayer(epilogue)
        return [work.x] if epilogue is None else [work.x, epilogue.h, epilogue.total]

    return Trial(lambda: sublayer(epilogue), results)


MIXING = Operation(
    "mixing",
    (
        Variant("interleaved", "triton", build_interleaved, ops.is_short),
        Variant("split", "triton", build_split, ops.split_fits),
        Variant("reference", "reference", _reference),
    ),
    partial(_trial, across=True),
)
SWIGLU = Operation(
    "swiglu",
    (
        Variant("interleaved", "triton", build_interleaved, ops.is_narrow),
        Variant("cublas_down", "triton", build_cublas_down, ops.is_wide),
        Variant("cublas", "triton", build_cublas, _fits_a_row),
        Variant("split", "triton", build_split, ops.split_fits),
        Variant("reference", "reference", _reference),
    ),
    partial(_trial, across=False),
)
