"""Launching a kernel."""

import contextlib
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from imr_fast.kernels import cards
from imr_fast.kernels.variants import Tiles

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
VALUES = 1024  # for each program of a kernel that has no product, and so no tiles


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Run `programs` instances on the current stream of the tensors' device.

    By custom the constant S is a record of sizes, and T the tiles.
    """
    if tiles := constants.get("T"):
        constants |= {"num_warps": tiles.warps, "num_stages": tiles.stages}
    if not INTERPRETED:  # Triton 3.6 takes a record's fields for constants only if each says so
        for name, value in constants.items():
            if isinstance(value, tuple):
                constants[name] = type(value)(*map(tl.constexpr, value))
    start(kernel, programs, arguments, constants)


def start(kernel: Any, programs: int, arguments: tuple[Any, ...], constants: Any) -> None:
    first = arguments[0].base if isinstance(arguments[0], TensorDescriptor) else arguments[0]
    with torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext():
        kernel[(programs,)](*arguments, **constants)


def tiled(matrix: Tensor, rows: int, columns: int, tiles: Tiles) -> Any:
    """`matrix` as lines.block and lines.put take it."""
    return TensorDescriptor.from_tensor(matrix, [rows, columns]) if tiles.tma else matrix


def element_type(tensor: Tensor) -> Any:
    return getattr(tl, str(tensor.dtype).removeprefix("torch."))


def precision(dtype: torch.dtype) -> str:
    """float32 products use TF32 only where the user has asked torch for it."""
    if torch.version.hip:  # AMD's Triton knows no TF32
        return "ieee"
    return "tf32" if dtype != torch.float32 or cards.uses_tf32("matmul") else "ieee"
