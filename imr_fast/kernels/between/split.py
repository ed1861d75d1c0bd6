"""A launch or two for each product between two attentions, at any size."""

from collections.abc import Callable

import triton
import triton.language as tl

from imr_fast.kernels.attention.buffers import Heads
from imr_fast.kernels.between.reference import Between, Weights
from imr_fast.kernels.swiglu import cublas, split
from imr_fast.kernels.triton import launch
from imr_fast.kernels.triton.lines import counted, kernel, lines_of, locate, numbered, weight_tile
from imr_fast.kernels.triton.rope import Qkv, rotated
from imr_fast.kernels.variants import Tiles
from imr_fast.kernels.workspace import Ending, SubLayer, Workspace, pad, round_up


def qkv_of(heads: Heads) -> Qkv:
    _, _, count, positions, size = heads.qkv.shape
    return Qkv(positions, count, size, heads.scale)


@triton.jit
def store_heads(
    qkv: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.tensor,
    mask: tl.tensor,
    Q: tl.constexpr,
) -> None:
    """From a tile of the product's rows to the layout of `Heads`."""
    starts = (rows // Q.positions * (3 * Q.heads * Q.positions) + rows % Q.positions) * Q.size
    within = columns // Q.size * (Q.positions * Q.size) + columns % Q.size
    tl.store(qkv + starts[:, None] + within[None, :], tile.to(qkv.dtype.element_ty), mask)


@kernel
def _project_qkv(
    x: tl.tensor,
    weights: tl.tensor,
    rotation: tl.tensor,
    qkv: tl.tensor,
    examples: tl.tensor,
    Q: tl.constexpr,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = 3 * Q.heads * Q.size
    program, across = tl.program_id(0), (OUTPUTS + T.columns - 1) // T.columns
    rows, count = numbered(program // across, T.lines), counted(examples, S)
    first_column = program % across * T.columns
    columns = first_column + tl.arange(0, T.columns)
    out = tl.zeros((T.lines, T.columns), tl.float32)
    for first in range(0, S.size, T.step):
        inputs = first + tl.arange(0, T.step)
        at, mask = locate(rows, count, inputs, S)
        tile, matrix = tl.load(x + at, mask, 0.0), weight_tile(weights, inputs, columns, S.padded)
        out = tl.dot(tile, matrix, out, input_precision=S.precision)
    if rotation is not None:
        out = rotated(out, rotation, rows, first_column, 1.0, Q)
    out *= tl.where(columns < Q.heads * Q.size, Q.scale, 1.0)[None, :]
    store_heads(qkv, rows, columns, out, (rows < count)[:, None] & (columns < OUTPUTS)[None, :], Q)


def _projection(
    tiles: Tiles, work: Workspace, heads: Heads, weights: Weights
) -> Callable[[], None]:
    x, outputs = work.x, len(weights.next_qkv)
    tiles = tiles._replace(columns=min(64, tiles.columns))  # RoPE's tables need registers too
    sizes = lines_of(x, False, round_up(x.shape[2]), 0, approximate=False)
    tensors = x, pad(weights.next_qkv, round_up(outputs), sizes.padded), weights.rotation, heads.qkv
    programs = triton.cdiv(len(heads.mixed), tiles.lines) * triton.cdiv(outputs, tiles.columns)
    return lambda: launch.launch(
        _project_qkv, programs, *tensors, len(x), Q=qkv_of(heads), S=sizes, T=tiles
    )


def _in_turn(output: SubLayer, swiglu: SubLayer, project: Callable[[], None]) -> Between:
    def run(ending: Ending | None) -> None:
        output(None)
        swiglu(ending)
        project()

    return Between(run, project)


def build(tiles: Tiles, work: Workspace, heads: Heads, weights: Weights) -> Between:
    return _in_turn(
        split.project(tiles, work, heads.mixed, weights.output),
        split.build(tiles, work, weights.gate_up, weights.down, False),
        _projection(tiles, work, heads, weights),
    )


def build_with_cublas(tiles: Tiles, work: Workspace, heads: Heads, weights: Weights) -> Between:
    output = pad(weights.output, len(weights.output), heads.mixed.shape[1])
    return _in_turn(
        cublas.project(work, heads.mixed, output),
        cublas.build_down(tiles, work, weights.gate_up, weights.down, False),
        _projection(tiles, work, heads, weights),
    )
