"""norm(x + swiglu(x)) and norm(x + a W), in place on x, with the update's end as an epilogue.

The kernels work on *lines* of SIZE values. With SPAN = 1 a line is a position's channels. With
SPAN = width it is a channel's positions, which mixes positions with no transposed copy. Weights
are (outputs, inputs), padded with zeros to whole tiles.
"""

import triton
import triton.language as tl

from imr_fast.kernels.triton.damping import finish_update


@triton.jit
def _locate(
    lines: tl.tensor, count: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if SPAN == 1:
        at = lines[:, None] * SIZE + columns[None, :]
    else:
        at = (lines // SPAN * (SPAN * SIZE) + lines % SPAN)[:, None] + columns[None, :] * SPAN
    return at, (lines < count)[:, None] & (columns < SIZE)[None, :]


@triton.jit
def weight_tile(
    weights: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, INPUTS: tl.constexpr
) -> tl.tensor:
    """The right-hand side of a product, from a matrix of INPUTS padded columns."""
    return tl.load(weights + outputs[None, :] * INPUTS + inputs[:, None])


@triton.jit
def _activate(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * up / (1.0 + tl.exp2(gate * -1.4426950408889634))


@triton.jit
def _scale(squares: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(squares / SIZE + tl.cast(eps, tl.float32))[:, None]


@triton.jit
def _finish_lines(
    x: tl.tensor,
    lines: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    h: tl.tensor,
    other: tl.tensor,
    injected: tl.tensor,
    total: tl.tensor,
    seeds: tl.tensor,
    streams: tl.tensor,
    next_stream: tl.tensor,
    damping: tl.tensor,
    noise: tl.tensor,
    POSITIONS: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Scale lines that this program has just stored. Narrow strips keep the noise in registers."""
    tl.debug_barrier()
    for first in range(0, SIZE, 32):
        at, mask = _locate(lines, count, first + tl.arange(0, 32), SIZE, SPAN)
        out = tl.load(x + at, mask, 0.0).to(tl.float32) * scale
        if h is None:
            tl.store(x + at, out.to(x.dtype.element_ty), mask)
        else:
            finish_update(
                out,
                lines,
                lines < count,
                first,
                x,
                h,
                other,
                injected,
                total,
                seeds,
                streams,
                next_stream,
                damping,
                noise,
                SIZE,
                POSITIONS,
            )


@triton.jit
def narrow_swiglu(
    x: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    down: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    h: tl.tensor,
    other: tl.tensor,
    injected: tl.tensor,
    total: tl.tensor,
    seeds: tl.tensor,
    streams: tl.tensor,
    next_stream: tl.tensor,
    damping: tl.tensor,
    noise: tl.tensor,
    POSITIONS: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    PADDED: tl.constexpr,
    INNER: tl.constexpr,
    LINES: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A whole line fits one tile, so the inner activation never leaves the chip."""
    lines = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)
    columns = tl.arange(0, PADDED)
    at, mask = _locate(lines, count, columns, SIZE, SPAN)
    tile = tl.load(x + at, mask, 0.0)
    out = tile.to(tl.float32)
    for first in range(0, INNER, STEP):
        units = first + tl.arange(0, STEP)
        gates = tl.dot(tile, weight_tile(gate, columns, units, PADDED), input_precision=PRECISION)
        ups = tl.dot(tile, weight_tile(up, columns, units, PADDED), input_precision=PRECISION)
        hidden = _activate(gates, ups).to(tile.dtype)
        out = tl.dot(
            hidden, weight_tile(down, units, columns, INNER), out, input_precision=PRECISION
        )
    scale = _scale(tl.sum(out * out, 1), eps, SIZE)
    tl.store(x + at, (out * scale if h is None else out).to(tile.dtype), mask)
    if h is not None:
        _finish_lines(
            x,
            lines,
            count,
            scale,
            h,
            other,
            injected,
            total,
            seeds,
            streams,
            next_stream,
            damping,
            noise,
            POSITIONS,
            SIZE,
            SPAN,
        )


@triton.jit
def _gate_tile(
    x: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    hidden: tl.tensor,
    lines: tl.tensor,
    count: tl.tensor,
    units: tl.tensor,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    PADDED: tl.constexpr,
    INNER: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    gates = tl.zeros((lines.shape[0], units.shape[0]), tl.float32)
    ups = tl.zeros((lines.shape[0], units.shape[0]), tl.float32)
    for first in range(0, SIZE, STEP):
        columns = first + tl.arange(0, STEP)
        at, mask = _locate(lines, count, columns, SIZE, SPAN)
        tile = tl.load(x + at, mask, 0.0)
        gates = tl.dot(
            tile, weight_tile(gate, columns, units, PADDED), gates, input_precision=PRECISION
        )
        ups = tl.dot(tile, weight_tile(up, columns, units, PADDED), ups, input_precision=PRECISION)
    to = hidden + lines[:, None] * INNER + units[None, :]
    tl.store(to, _activate(gates, ups).to(hidden.dtype.element_ty), (lines < count)[:, None])


@triton.jit
def gate_up(
    x: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    hidden: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    PADDED: tl.constexpr,
    INNER: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """hidden = silu(x gate) * (x up). Neighbouring programs share their lines of x."""
    program, across = tl.program_id(0), INNER // COLUMNS
    lines = (program // across).to(tl.int64) * LINES + tl.arange(0, LINES)
    units = program % across * COLUMNS + tl.arange(0, COLUMNS)
    _gate_tile(x, gate, up, hidden, lines, count, units, SIZE, SPAN, PADDED, INNER, STEP, PRECISION)


@triton.jit
def project_norm(
    x: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    hidden: tl.tensor,
    down: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    h: tl.tensor,
    other: tl.tensor,
    injected: tl.tensor,
    total: tl.tensor,
    seeds: tl.tensor,
    streams: tl.tensor,
    next_stream: tl.tensor,
    damping: tl.tensor,
    noise: tl.tensor,
    POSITIONS: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    PADDED: tl.constexpr,
    INNER: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """x = norm(x + hidden down). Given `gate`, the program first makes its own lines of `hidden`.

    A line that is wider than a tile is written back unnormalised, and finished from the cache.
    """
    lines = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)
    if gate is not None:
        for first in range(0, INNER, STEP):
            units = first + tl.arange(0, STEP)
            _gate_tile(
                x, gate, up, hidden, lines, count, units, SIZE, SPAN, PADDED, INNER, STEP, PRECISION
            )
        tl.debug_barrier()

    squares = tl.zeros((LINES,), tl.float32)
    for first in range(0, SIZE, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        out = tl.zeros((LINES, COLUMNS), tl.float32)
        for unit in range(0, INNER, STEP):
            units = unit + tl.arange(0, STEP)
            tile = tl.load(
                hidden + lines[:, None] * INNER + units[None, :], (lines < count)[:, None], 0.0
            )
            out = tl.dot(
                tile, weight_tile(down, units, columns, INNER), out, input_precision=PRECISION
            )
        at, mask = _locate(lines, count, columns, SIZE, SPAN)
        out += tl.load(x + at, mask, 0.0).to(tl.float32)
        squares += tl.sum(out * out, 1)
        if SIZE <= COLUMNS and h is None:
            out *= _scale(squares, eps, SIZE)
        tl.store(x + at, out.to(x.dtype.element_ty), mask)

    if SIZE > COLUMNS or h is not None:
        _finish_lines(
            x,
            lines,
            count,
            _scale(squares, eps, SIZE),
            h,
            other,
            injected,
            total,
            seeds,
            streams,
            next_stream,
            damping,
            noise,
            POSITIONS,
            SIZE,
            SPAN,
        )
