"""A narrow swiglu in one kernel, with one product for gate and up and one instruction for silu."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from imr_fast.kernels.swiglu.packing import pack
from imr_fast.kernels.triton import approximate, launch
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
from imr_fast.kernels.workspace import Ending, SubLayer, Workspace


@triton.jit
def halves(both: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """(half the gate, up) from a product with packed weights, without leaving the registers."""
    LINES: tl.constexpr = both.shape[0]
    UNITS: tl.constexpr = both.shape[1] // 2
    half, up = tl.split(tl.permute(tl.reshape(both, (LINES, UNITS // 8, 2, 8)), (0, 1, 3, 2)))
    return tl.reshape(half, (LINES, UNITS)), tl.reshape(up, (LINES, UNITS))


@triton.jit
def activate(both: tl.tensor) -> tl.tensor:
    half, up = halves(both)
    return (half + half * approximate.tanh(half)) * up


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
    ending: tl.tuple,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    lines, count = numbered(tl.program_id(0), T.lines), counted(examples, S)
    at, mask = locate(lines, count, tl.arange(0, S.padded), S)
    mixed = add_swiglu(tl.load(x + at, mask, 0.0), gate_up, down, S, T)
    scale = norm_scale(tl.sum(mixed * mixed, 1), eps, S)
    tl.store(out + at, (mixed * scale[:, None]).to(out.dtype.element_ty), mask)
    if scales is not None:
        tl.store(scales + lines, scale, lines < count)
    if ending is not None:
        finish_strips(out, count, ending, S, T)


def tiled_weights(gate_up: Tensor, down: Tensor, tiles: Tiles) -> tuple[Any, Any]:
    """Packed weights, as `add_swiglu` takes them."""
    return (
        launch.tiled(gate_up, 2 * tiles.units, len(down), tiles),
        launch.tiled(down, len(down), tiles.units, tiles),
    )


def bind(
    tiles: Tiles, x: Tensor, out: Tensor, packed: tuple[Tensor, Tensor], across: bool, eps: float
) -> Any:
    """The launch, as a function of the ending and of where to leave the norm's factors."""
    sizes = lines_of(x, across, *packed[1].shape, approximate=True)  # type: ignore[call-arg,misc]
    programs, weights = triton.cdiv(len(x) * sizes.each, tiles.lines), tiled_weights(*packed, tiles)

    def run(ending: Ending | None, scales: Tensor | None = None) -> None:
        tensors = (x, out, scales, *weights)
        launch.launch(_interleaved, programs, *tensors, len(x), eps, ending, S=sizes, T=tiles)

    return run


def build(tiles: Tiles, work: Workspace, gate_up: Tensor, down: Tensor, across: bool) -> SubLayer:
    return bind(tiles, work.x, work.x, pack(gate_up, down, tiles.units), across, work.eps)
