"""Finding and moving tiles of EqR's activations and weights.

Kernels work on *lines* of values. A line is a position's channels; or a channel's positions, which
mixes positions with no transposed copy. Weights are (outputs, inputs), padded with zeros.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from imr_fast.kernels.triton import launch

# The batch size is never compiled in, so the kernel that was checked is the one for every batch.
kernel = triton.jit(do_not_specialize=["examples"])


class Lines(NamedTuple):
    positions: int
    size: int  # values in a line
    span: int  # from one of them to the next
    each: int  # lines in an example
    padded: int  # the weights' size for a line
    inner: int  # hidden units, padded
    precision: str
    approximate: bool  # whether the noise may use the hardware's functions


def lines_of(x: Tensor, across: bool, padded: int, inner: int, approximate: bool) -> Lines:
    """Of a (batch, positions, width) tensor, along its channels or `across` its positions."""
    _, positions, width = x.shape
    layout = (positions, width, width) if across else (width, 1, positions)
    return Lines(positions, *layout, padded, inner, launch.precision(x.dtype), approximate)


@triton.jit
def numbered(block: tl.tensor, LINES: tl.constexpr) -> tl.tensor:
    return block.to(tl.int64) * LINES + tl.arange(0, LINES)


@triton.jit
def counted(examples: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return examples.to(tl.int64) * S.each


@triton.jit
def locate(
    lines: tl.tensor, count: tl.tensor, columns: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if S.span == 1:
        at = lines[:, None] * S.size + columns[None, :]
    else:
        starts = lines // S.span * (S.span * S.size) + lines % S.span
        at = starts[:, None] + columns[None, :] * S.span
    return at, (lines < count)[:, None] & (columns < S.size)[None, :]


@triton.jit
def norm_scale(squares: tl.tensor, eps: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(squares / S.size + tl.cast(eps, tl.float32))


@triton.jit
def weight_tile(
    weights: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, INPUTS: tl.constexpr
) -> tl.tensor:
    """The right-hand side of a product, from a matrix of INPUTS padded columns."""
    return tl.load(weights + outputs[None, :] * INPUTS + inputs[:, None])


@triton.jit
def block(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STRIDE: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """A tile that lies wholly within a matrix of weights."""
    if T.tma:
        return matrix.load([row, column])
    else:
        rows, columns = row + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS)
        return tl.load(matrix + rows[:, None] * STRIDE + columns[None, :])


@triton.jit
def ragged_block(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """A tile of a (height, WIDTH) matrix, with zeros for what lies outside."""
    if T.tma:
        return matrix.load([row, column])
    else:
        rows = (row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        columns = column + tl.arange(0, COLUMNS)[None, :]
        return tl.load(matrix + rows * WIDTH + columns, (rows < height) & (columns < WIDTH), 0.0)


@triton.jit
def put(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    tile: tl.tensor,
    STRIDE: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """Into a buffer that is padded to whole tiles."""
    if TMA:
        matrix.store([row, column], tile)
    else:
        rows = (row + tl.arange(0, tile.shape[0])).to(tl.int64)[:, None]
        tl.store(matrix + rows * STRIDE + column + tl.arange(0, tile.shape[1])[None, :], tile)
