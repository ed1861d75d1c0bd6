"""Wide swiglus. A tile that spans the norm's columns ruins the down product, so cuBLAS takes it."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from imr_fast.kernels.swiglu.interleaved import activate
from imr_fast.kernels.swiglu.packing import pack
from imr_fast.kernels.triton import launch, pointwise
from imr_fast.kernels.triton.ending import finish_rows
from imr_fast.kernels.triton.lines import counted, kernel, lines_of, put, ragged_block
from imr_fast.kernels.variants import Tiles
from imr_fast.kernels.workspace import Ending, SubLayer, Workspace, round_up


@triton.jit
def corner(S: tl.constexpr, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's first line and first hidden unit. Neighbours share their lines."""
    program, across = tl.program_id(0), S.inner // T.units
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


def aligned(tiles: Tiles, width: int) -> Tiles:
    """The tensor memory accelerator needs rows of whole 16 bytes."""
    return tiles._replace(tma=0) if width % 8 else tiles


def bind_gate_up(tiles: Tiles, x: Tensor, gate_up: Tensor, hidden: Tensor) -> Callable[[], None]:
    """hidden = silu(x gate) * (x up), from packed weights. `hidden` is padded to whole tiles."""
    tiles = aligned(tiles, x.shape[2])
    sizes = lines_of(x, False, x.shape[2], hidden.shape[1], approximate=True)
    programs = len(hidden) // tiles.lines * (sizes.inner // tiles.units)
    tensors = (
        launch.tiled(x.flatten(0, 1), tiles.lines, tiles.step, tiles),
        launch.tiled(gate_up, 2 * tiles.units, tiles.step, tiles),
        launch.tiled(hidden, tiles.lines, tiles.units, tiles),
    )
    constants = {"S": sizes, "T": tiles, "DTYPE": launch.element_type(x)}
    return lambda: launch.launch(_gate_up_product, programs, *tensors, len(x), **constants)


def project(work: Workspace, hidden: Tensor, down: Tensor) -> SubLayer:
    """x = norm(x + hidden down)."""
    rows = work.x.flatten(0, 1)
    hidden, transposed = hidden[: len(rows)], down.T

    def run(ending: Ending | None) -> None:
        rows.addmm_(hidden, transposed)
        finish_rows(work.x, work.eps, ending)

    return run


def _then(first: Callable[[], object], second: SubLayer) -> SubLayer:
    def run(ending: Ending | None) -> None:
        first()
        second(ending)

    return run


def build_down(tiles: Tiles, work: Workspace, gate_up: Tensor, down: Tensor, _: bool) -> SubLayer:
    """Our product for gate and up, with the activation as its epilogue."""
    gate_up, down = pack(gate_up, down, tiles.units)
    hidden = work.buffer("hidden", round_up(work.x.shape[:2].numel(), tiles.lines), down.shape[1])
    return _then(bind_gate_up(tiles, work.x, gate_up, hidden), project(work, hidden, down))


def build(_: Tiles, work: Workspace, gate_up: Tensor, down: Tensor, __: bool) -> SubLayer:
    """Both products by cuBLAS."""
    rows, transposed = work.x.flatten(0, 1), gate_up.T
    both = work.buffer("gate and up", len(rows), len(gate_up))
    hidden = work.buffer("hidden", len(rows), down.shape[1])
    return _then(
        lambda: pointwise.gate(torch.mm(rows, transposed, out=both), hidden),
        project(work, hidden, down),
    )
