"""Swiglus with a product each for gate and up, at any size and in any dtype."""

import triton
import triton.language as tl
from torch import Tensor

from imr_fast.kernels.triton import launch
from imr_fast.kernels.triton.ending import finish_update
from imr_fast.kernels.triton.lines import (
    counted,
    kernel,
    lines_of,
    locate,
    norm_scale,
    numbered,
    weight_tile,
)
from imr_fast.kernels.variants import Tiles
from imr_fast.kernels.workspace import NARROW, Ending, SubLayer, Workspace, cover, pad, round_up


@triton.jit
def _activate(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * up / (1.0 + tl.exp2(gate * -1.4426950408889634))


@triton.jit
def _finish_lines(
    x: tl.tensor,
    lines: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    ending: tl.tuple,
    S: tl.constexpr,
) -> None:
    """Scale lines that this program has just stored. Narrow strips keep the noise in registers."""
    tl.debug_barrier()
    for first in range(0, S.size, 32):
        at, mask = locate(lines, count, first + tl.arange(0, 32), S)
        out = tl.load(x + at, mask, 0.0).to(tl.float32) * scale
        if ending is None:
            tl.store(x + at, out.to(x.dtype.element_ty), mask)
        else:
            finish_update(out, x, lines, count, first, ending, S)


@kernel
def _narrow_swiglu(
    x: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    down: tl.tensor,
    examples: tl.tensor,
    eps: tl.tensor,
    ending: tl.tuple,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """A whole line fits one tile, so the inner activation never leaves the chip."""
    lines, count = numbered(tl.program_id(0), T.lines), counted(examples, S)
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
    tl.store(x + at, (out * scale if ending is None else out).to(tile.dtype), mask)
    if ending is not None:
        _finish_lines(x, lines, count, scale, ending, S)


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
    """hidden = silu(x gate) * (x up). Neighbouring programs share their lines of x."""
    program, across = tl.program_id(0), S.inner // T.columns
    lines, count = numbered(program // across, T.lines), counted(examples, S)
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
    ending: tl.tuple,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """A line that is wider than a tile is stored unnormalised, and finished from the cache."""
    lines, count = numbered(tl.program_id(0), T.lines), counted(examples, S)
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
        if S.size <= T.columns and ending is None:
            out *= norm_scale(squares, eps, S)[:, None]
        tl.store(x + at, out.to(x.dtype.element_ty), mask)
    if S.size > T.columns or ending is not None:
        _finish_lines(x, lines, count, norm_scale(squares, eps, S)[:, None], ending, S)


def project(
    tiles: Tiles, work: Workspace, hidden: Tensor, down: Tensor, across: bool = False
) -> SubLayer:
    """x = norm(x + hidden down), where `hidden` is padded to whole tiles."""
    x, tiles = work.x, tiles._replace(columns=min(tiles.columns, cover(len(down))))
    sizes = lines_of(x, across, round_up(len(down)), hidden.shape[1], approximate=False)
    programs, down = triton.cdiv(len(hidden), tiles.lines), pad(down, sizes.padded, sizes.inner)
    return lambda ending: launch.launch(
        _project_norm, programs, x, hidden, down, len(x), work.eps, ending, S=sizes, T=tiles
    )


def build(tiles: Tiles, work: Workspace, gate_up: Tensor, down: Tensor, across: bool) -> SubLayer:
    x, (size, inner) = work.x, down.shape
    padded = cover(size) if size <= NARROW else round_up(size)
    sizes = lines_of(x, across, padded, round_up(inner), approximate=False)
    gate, up = (pad(half, sizes.inner, padded) for half in gate_up.chunk(2))
    programs = triton.cdiv(len(x) * sizes.each, tiles.lines)
    if size <= NARROW:
        tensors = x, gate, up, pad(down, padded, sizes.inner)
        return lambda ending: launch.launch(
            _narrow_swiglu, programs, *tensors, len(x), work.eps, ending, S=sizes, T=tiles
        )

    hidden = work.buffer("hidden", len(x) * sizes.each, sizes.inner)
    second = project(tiles, work, hidden, down, across)
    halved = tiles._replace(columns=min(64, tiles.columns))  # it holds gate and up side by side
    programs *= sizes.inner // halved.columns

    def run(ending: Ending | None) -> None:
        launch.launch(_gate_up, programs, x, gate, up, hidden, len(x), S=sizes, T=halved)
        second(ending)

    return run
