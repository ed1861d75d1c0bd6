"""The qkv product with RoPE as its epilogue, and RoPE alone for the steps with gradient.

A row of qkv holds q, k and v, each as heads of a padded size. RoPE pairs are neighbours.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from imr_fast.kernels.triton import launch
from imr_fast.kernels.triton.swiglu import weight_tile


@triton.jit
def _rotated(
    tile: tl.tensor,
    rotation: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    POSITIONS: tl.constexpr,
    HEAD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SIGN: tl.constexpr,
) -> tl.tensor:
    pairs = first_column // 2 + tl.arange(0, tile.shape[1] // 2)
    at = (rows % POSITIONS).to(tl.int32)[:, None] * (HEAD // 2) + (pairs % (HEAD // 2))[None, :]
    turned = (pairs < OUTPUTS // 3)[None, :]  # q and k, but not v
    cos = tl.load(rotation + at, turned, 1.0)
    sin = tl.load(rotation + POSITIONS * (HEAD // 2) + at, turned, 0.0) * SIGN
    a, b = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
    return tl.interleave(a * cos - b * sin, b * cos + a * sin)


@triton.jit
def project_qkv(
    x: tl.tensor,
    weights: tl.tensor,
    rotation: tl.tensor,
    qkv: tl.tensor,
    count: tl.tensor,
    POSITIONS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    HEAD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    program, across = tl.program_id(0), (OUTPUTS + COLUMNS - 1) // COLUMNS
    rows = (program // across).to(tl.int64) * LINES + tl.arange(0, LINES)
    first_column = program % across * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)
    out = tl.zeros((LINES, COLUMNS), tl.float32)
    for first in range(0, WIDTH, STEP):
        inputs = first + tl.arange(0, STEP)
        within = (rows < count)[:, None] & (inputs < WIDTH)[None, :]
        tile = tl.load(x + rows[:, None] * WIDTH + inputs[None, :], within, 0.0)
        out = tl.dot(
            tile, weight_tile(weights, inputs, columns, PADDED), out, input_precision=PRECISION
        )
    if rotation is not None:
        out = _rotated(out, rotation, rows, first_column, POSITIONS, HEAD, OUTPUTS, 1.0)
    mask = (rows < count)[:, None] & (columns < OUTPUTS)[None, :]
    tl.store(qkv + rows[:, None] * OUTPUTS + columns[None, :], out.to(qkv.dtype.element_ty), mask)


@triton.jit
def _rope(
    out: tl.tensor,
    qkv: tl.tensor,
    rotation: tl.tensor,
    count: tl.tensor,
    POSITIONS: tl.constexpr,
    HEAD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SIGN: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)
    for first in range(0, OUTPUTS, 128):
        columns = first + tl.arange(0, 128)
        at = rows[:, None] * OUTPUTS + columns[None, :]
        mask = (rows < count)[:, None] & (columns < OUTPUTS)[None, :]
        tile = tl.load(qkv + at, mask, 0.0).to(tl.float32)
        tile = _rotated(tile, rotation, rows, first, POSITIONS, HEAD, OUTPUTS, SIGN)
        tl.store(out + at, tile.to(out.dtype.element_ty), mask)


def rope(qkv: Tensor, rotation: Tensor, backward: bool) -> Tensor:
    batch, positions, outputs = qkv.shape
    out, count = torch.empty_like(qkv), batch * positions
    sizes = {"POSITIONS": positions, "HEAD": 2 * rotation.shape[-1], "OUTPUTS": outputs}
    sign = -1.0 if backward else 1.0
    launch.launch(_rope, triton.cdiv(count, 16), out, qkv, rotation, count, SIGN=sign, **sizes)
    return out
