"""All between two attentions of a narrow model in one kernel, and so in one pass over memory."""

import torch
import triton
import triton.language as tl

from imr_fast.kernels.attention.buffers import Heads
from imr_fast.kernels.between.reference import Between, Weights
from imr_fast.kernels.between.split import qkv_of, store_heads
from imr_fast.kernels.swiglu.interleaved import add_swiglu, tiled_weights
from imr_fast.kernels.swiglu.packing import pack
from imr_fast.kernels.triton import launch
from imr_fast.kernels.triton.ending import finish_strips
from imr_fast.kernels.triton.lines import (
    block,
    counted,
    kernel,
    lines_of,
    locate,
    norm_scale,
    numbered,
)
from imr_fast.kernels.variants import Tiles
from imr_fast.kernels.workspace import NARROW, Ending, Workspace, cover, pad

MIXED_STRIDE = tl.constexpr(NARROW)


@triton.jit
def _norm(tile: tl.tensor, eps: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tile * norm_scale(tl.sum(tile * tile, 1), eps, S)[:, None]


@triton.jit
def _rotated(tile: tl.tensor, rotation: tl.tensor, rows: tl.tensor, Q: tl.constexpr) -> tl.tensor:
    """The tile holds whole heads, which share one load of the angles."""
    PAIRS: tl.constexpr = Q.size // 2
    positions = (rows % Q.positions).to(tl.int32)
    angles = rotation + positions[:, None, None] * PAIRS + tl.arange(0, PAIRS)[None, None, :]
    cos, sin = tl.load(angles), tl.load(angles + Q.positions * PAIRS)
    a, b = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // Q.size, PAIRS, 2)))
    return tl.reshape(tl.join(a * cos - b * sin, b * cos + a * sin), tile.shape)


@kernel
def _project(
    x: tl.tensor,
    weights: tl.tensor,
    rotation: tl.tensor,
    qkv: tl.tensor,
    examples: tl.tensor,
    WIDE: tl.constexpr,
    Q: tl.constexpr,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    rows, count = numbered(tl.program_id(0), T.lines), counted(examples, S)
    at, mask = locate(rows, count, tl.arange(0, S.padded), S)
    tile, columns = tl.load(x + at, mask, 0.0), tl.arange(0, WIDE)
    real = (rows < count)[:, None] & (columns < Q.heads * Q.size)[None, :]
    for part in tl.static_range(3):
        out = tl.dot(tile, block(weights, part * WIDE, 0, WIDE, S.padded, S.padded, T).T)
        if part == 0:
            out *= Q.scale
        if part < 2 and rotation is not None:
            out = _rotated(out, rotation, rows, Q)
        store_heads(qkv + part * (Q.heads * Q.positions * Q.size), rows, columns, out, real, Q)


@kernel
def _between(
    x: tl.tensor,
    mixed: tl.tensor,
    output: tl.tensor,
    gate_up: tl.tensor,
    down: tl.tensor,
    next_qkv: tl.tensor,
    rotation: tl.tensor,
    qkv: tl.tensor,
    examples: tl.tensor,
    eps: tl.tensor,
    ending: tl.tuple,
    WIDE: tl.constexpr,
    Q: tl.constexpr,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    rows, count = numbered(tl.program_id(0), T.lines), counted(examples, S)
    at, mask = locate(rows, count, tl.arange(0, S.padded), S)
    source = mixed + rows[:, None] * MIXED_STRIDE + tl.arange(0, WIDE)[None, :]
    attended = tl.load(source, (rows < count)[:, None], 0.0)
    out = tl.load(x + at, mask, 0.0).to(tl.float32)
    out = _norm(tl.dot(attended, block(output, 0, 0, S.padded, WIDE, WIDE, T).T, out), eps, S)
    out = _norm(add_swiglu(out.to(attended.dtype), gate_up, down, S, T), eps, S)
    tl.store(x + at, out.to(attended.dtype), mask)
    if ending is not None:
        finish_strips(x, count, ending, S, T)
    tl.debug_barrier()
    _project(x, next_qkv, rotation, qkv, examples, WIDE, Q, S, T)


def build(tiles: Tiles, work: Workspace, heads: Heads, weights: Weights) -> Between:
    x, (gate_up, down) = work.x, pack(weights.gate_up, weights.down, tiles.units)
    padded, wide = len(down), cover(weights.output.shape[1])
    output = launch.tiled(pad(weights.output, padded, wide), padded, wide, tiles)
    next_qkv = torch.cat([pad(part, wide, padded) for part in weights.next_qkv.chunk(3)])
    before = (x, heads.mixed, output, *tiled_weights(gate_up, down, tiles))
    after = (launch.tiled(next_qkv, wide, padded, tiles), weights.rotation, heads.qkv, len(x))
    sizes = lines_of(x, False, padded, down.shape[1], approximate=True)
    constants = {"WIDE": wide, "Q": qkv_of(heads), "S": sizes, "T": tiles}
    programs = triton.cdiv(len(heads.mixed), tiles.lines)

    def run(ending: Ending | None) -> None:
        launch.launch(_between, programs, *before, *after, work.eps, ending, **constants)

    return Between(run, lambda: launch.launch(_project, programs, x, *after, **constants))
