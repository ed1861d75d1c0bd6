"""From one attention to the next, in place: the output product, the swiglu, and the next qkv.

A variant builds a PostAttention from (workspace, attention's buffers, Weights).
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from imr_fast.core.tensors import accumulate_dtype
from imr_fast.kernels.check import Scratch, Trial
from imr_fast.kernels.eqr import ops, swiglu
from imr_fast.kernels.eqr.attention import Qkv, padded_output, padded_qkv, padded_rotation, rotated
from imr_fast.kernels.eqr.damping import finish_strips
from imr_fast.kernels.eqr.ops import (
    NARROW,
    AttentionBuffers,
    Epilogue,
    LayerWeights,
    SubLayer,
    Workspace,
    cover,
    pad,
    round_up,
)
from imr_fast.kernels.eqr.swiglu import add_swiglu
from imr_fast.kernels.registry import Case, Choice, Operation, Tiles, Variant
from imr_fast.kernels.triton_utils import (
    block,
    counted,
    kernel,
    launch,
    lines_of,
    locate,
    norm_scale,
    numbered,
    tiled,
    weight_tile,
)

MIXED_STRIDE = tl.constexpr(NARROW)


class Weights(NamedTuple):
    output: Tensor
    gate_up: Tensor
    down: Tensor
    next_qkv: Tensor
    rotation: Tensor | None


def padded_weights(
    layer: LayerWeights, next_qkv: Tensor, heads: int, rotation: Tensor | None
) -> Weights:
    """Gather the rest of a layer and the next one's qkv, with each head padded."""
    next_qkv = padded_qkv(next_qkv, heads, rope=rotation is not None)
    output = padded_output(layer.mix_out, heads)
    return Weights(output, layer.gate_up, layer.down, next_qkv, padded_rotation(rotation))


class PostAttention(NamedTuple):
    run: SubLayer
    project: Callable[[], None]  # only the last part, from x to qkv, with which a rollout begins


def _reference(
    _: Tiles, work: Workspace, buffers: AttentionBuffers, weights: Weights
) -> PostAttention:
    def project() -> None:
        rows = F.linear(work.x, weights.next_qkv).unflatten(-1, (3, buffers.qkv.shape[2], -1))
        rows = rows.permute(0, 2, 3, 1, 4)
        turned = rows[:, :2].to(accumulate_dtype(rows.dtype))
        if weights.rotation is not None:
            cos, sin = weights.rotation
            a = turned[..., 0::2]
            b = turned[..., 1::2]
            turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)
        buffers.qkv[:, 0] = turned[:, 0] * buffers.scale
        buffers.qkv[:, 1] = turned[:, 1]
        buffers.qkv[:, 2] = rows[:, 2]

    def run(epilogue: Epilogue | None) -> None:
        h = ops.norm(work.x + F.linear(buffers.outputs.flatten(2), weights.output), work.eps)
        out = ops.plain_swiglu(h, weights.gate_up, weights.down, work.eps, across=False)
        work.finish(out, epilogue)
        project()

    return PostAttention(run, project)


def _qkv_of(buffers: AttentionBuffers) -> Qkv:
    _, _, heads, positions, size = buffers.qkv.shape
    return Qkv(positions, heads, size, buffers.scale)


@triton.jit
def store_heads(
    qkv: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.tensor,
    mask: tl.tensor,
    Q: tl.constexpr,
) -> None:
    """From a tile of the product's rows to the layout of AttentionBuffers."""
    starts = (rows // Q.positions * (3 * Q.heads * Q.positions) + rows % Q.positions) * Q.size
    within = columns // Q.size * (Q.positions * Q.size) + columns % Q.size
    tl.store(qkv + starts[:, None] + within[None, :], tile.to(qkv.dtype.element_ty), mask)


# "one_kernel": all of it in one kernel, and so in one pass over memory, for a narrow model.


@triton.jit
def _norm(tile: tl.tensor, eps: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tile * norm_scale(tl.sum(tile * tile, 1), eps, S)[:, None]


@triton.jit
def _rotated(tile: tl.tensor, rotation: tl.tensor, rows: tl.tensor, Q: tl.constexpr) -> tl.tensor:
    """Apply RoPE to a tile of whole heads, which share one load of the angles."""
    PAIRS: tl.constexpr = Q.size // 2
    positions = (rows % Q.positions).to(tl.int32)
    angles = rotation + positions[:, None, None] * PAIRS + tl.arange(0, PAIRS)[None, None, :]
    cos = tl.load(angles)
    sin = tl.load(angles + Q.positions * PAIRS)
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
    """Compute q, k and v from this program's rows of x."""
    rows = numbered(tl.program_id(0), T.lines)
    count = counted(examples, S)
    at, mask = locate(rows, count, tl.arange(0, S.padded), S)
    tile = tl.load(x + at, mask, 0.0)
    columns = tl.arange(0, WIDE)
    real = (rows < count)[:, None] & (columns < Q.heads * Q.size)[None, :]
    for part in tl.static_range(3):
        out = tl.dot(tile, block(weights, part * WIDE, 0, WIDE, S.padded, S.padded, T).T)
        if part == 0:
            out *= Q.scale
        if part < 2 and rotation is not None:
            out = _rotated(out, rotation, rows, Q)
        store_heads(qkv + part * (Q.heads * Q.positions * Q.size), rows, columns, out, real, Q)


@kernel
def _post_attention(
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
    epilogue: tl.tuple,
    WIDE: tl.constexpr,
    Q: tl.constexpr,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    rows = numbered(tl.program_id(0), T.lines)
    count = counted(examples, S)
    at, mask = locate(rows, count, tl.arange(0, S.padded), S)
    source = mixed + rows[:, None] * MIXED_STRIDE + tl.arange(0, WIDE)[None, :]
    attended = tl.load(source, (rows < count)[:, None], 0.0)
    out = tl.load(x + at, mask, 0.0).to(tl.float32)
    out = _norm(tl.dot(attended, block(output, 0, 0, S.padded, WIDE, WIDE, T).T, out), eps, S)
    out = _norm(add_swiglu(out.to(attended.dtype), gate_up, down, S, T), eps, S)
    tl.store(x + at, out.to(attended.dtype), mask)
    if epilogue is not None:
        finish_strips(x, count, epilogue, S, T)
    tl.debug_barrier()
    _project(x, next_qkv, rotation, qkv, examples, WIDE, Q, S, T)


def build_one_kernel(
    tiles: Tiles, work: Workspace, buffers: AttentionBuffers, weights: Weights
) -> PostAttention:
    x = work.x
    gate_up, down = swiglu.pack(weights.gate_up, weights.down, tiles.units)
    padded = len(down)
    wide = cover(weights.output.shape[1])
    output = tiled(pad(weights.output, padded, wide), padded, wide, tiles)
    next_qkv = torch.cat([pad(part, wide, padded) for part in weights.next_qkv.chunk(3)])
    before = (x, buffers.mixed, output, *swiglu.tiled_weights(gate_up, down, tiles))
    after = (tiled(next_qkv, wide, padded, tiles), weights.rotation, buffers.qkv, len(x))
    sizes = lines_of(x, padded=padded, inner=down.shape[1], approximate=True)
    constants = {"WIDE": wide, "Q": _qkv_of(buffers), "S": sizes, "T": tiles}
    programs = triton.cdiv(len(buffers.mixed), tiles.lines)

    def run(epilogue: Epilogue | None) -> None:
        launch(_post_attention, programs, *before, *after, work.eps, epilogue, **constants)

    return PostAttention(run, lambda: launch(_project, programs, x, *after, **constants))


# "split" and "cublas_down": a launch or two for each product, at any size.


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
    program = tl.program_id(0)
    across = (OUTPUTS + T.columns - 1) // T.columns
    rows = numbered(program // across, T.lines)
    count = counted(examples, S)
    first_column = program % across * T.columns
    columns = first_column + tl.arange(0, T.columns)
    out = tl.zeros((T.lines, T.columns), tl.float32)
    for first in range(0, S.size, T.step):
        inputs = first + tl.arange(0, T.step)
        at, mask = locate(rows, count, inputs, S)
        tile = tl.load(x + at, mask, 0.0)
        matrix = weight_tile(weights, inputs, columns, S.padded)
        out = tl.dot(tile, matrix, out, input_precision=S.precision)
    if rotation is not None:
        out = rotated(out, rotation, rows, first_column, 1.0, Q)
    out *= tl.where(columns < Q.heads * Q.size, Q.scale, 1.0)[None, :]
    store_heads(qkv, rows, columns, out, (rows < count)[:, None] & (columns < OUTPUTS)[None, :], Q)


def _projection(
    tiles: Tiles, work: Workspace, buffers: AttentionBuffers, weights: Weights
) -> Callable[[], None]:
    x = work.x
    outputs = len(weights.next_qkv)
    tiles = tiles._replace(columns=min(64, tiles.columns))  # RoPE's tables need registers too
    sizes = lines_of(x, padded=round_up(x.shape[2]), inner=0, approximate=False)
    next_qkv = pad(weights.next_qkv, round_up(outputs), sizes.padded)
    arguments = x, next_qkv, weights.rotation, buffers.qkv, len(x)
    programs = triton.cdiv(len(buffers.mixed), tiles.lines) * triton.cdiv(outputs, tiles.columns)
    return lambda: launch(_project_qkv, programs, *arguments, Q=_qkv_of(buffers), S=sizes, T=tiles)


def _in_turn(output: SubLayer, channels: SubLayer, project: Callable[[], None]) -> PostAttention:
    def run(epilogue: Epilogue | None) -> None:
        output(None)
        channels(epilogue)
        project()

    return PostAttention(run, project)


def build_split(
    tiles: Tiles, work: Workspace, buffers: AttentionBuffers, weights: Weights
) -> PostAttention:
    return _in_turn(
        swiglu.project(tiles, work, buffers.mixed, weights.output, across=False),
        swiglu.build_split(tiles, work, weights.gate_up, weights.down, across=False),
        _projection(tiles, work, buffers, weights),
    )


def build_cublas_down(
    tiles: Tiles, work: Workspace, buffers: AttentionBuffers, weights: Weights
) -> PostAttention:
    output = pad(weights.output, len(weights.output), buffers.mixed.shape[1])
    return _in_turn(
        swiglu.project_by_cublas(work, buffers.mixed, output),
        swiglu.build_cublas_down(tiles, work, weights.gate_up, weights.down, across=False),
        _projection(tiles, work, buffers, weights),
    )


# The operation


def _is_all_narrow(case: Case) -> bool:
    heads = case.sizes.heads
    return ops.is_narrow(case) and heads * cover(case.sizes.width // heads) <= NARROW


def _trial(choice: Choice, scratch: Scratch) -> Trial:
    sizes = scratch.sizes
    work = Workspace(scratch.states(), 1e-5)
    buffers = AttentionBuffers(work.x, sizes.heads)
    epilogue = ops.trial_epilogue(scratch)
    buffers.outputs.copy_(scratch.batch(*buffers.outputs.shape[1:]))
    qkv, output, rotation = ops.trial_attention_weights(scratch)
    layer = LayerWeights(qkv, output, *ops.trial_swiglu_weights(scratch, across=False))
    layer = layer.converted(scratch.dtype)
    built = choice.build(work, buffers, padded_weights(layer, layer.mix_in, sizes.heads, rotation))

    def results() -> list[Tensor]:
        built.project()
        first = buffers.qkv.clone()
        if sizes.layers > 1:
            built.run(None)
        built.run(epilogue)
        return [work.x, epilogue.h, epilogue.total, first, buffers.qkv]

    return Trial(lambda: built.run(epilogue), results)


POST_ATTENTION = Operation(
    "post_attention",
    (
        Variant("one_kernel", "triton", build_one_kernel, _is_all_narrow),
        Variant("cublas_down", "triton", build_cublas_down, ops.is_wide),
        Variant("split", "triton", build_split, ops.split_fits),
        Variant("reference", "reference", _reference),
    ),
    _trial,
)
