"""Launching a kernel."""

import contextlib
from typing import Any

import torch
import triton
from torch import Tensor


def launch(kernel: Any, programs: int, first: Tensor, *arguments: Any, **constants: Any) -> None:
    """Run `programs` instances on the current stream of the first tensor's device."""
    with torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext():
        kernel[(programs,)](first, *arguments, **constants)


def precision(dtype: torch.dtype) -> str:
    """float32 products use TF32 only where the user has asked torch for it."""
    wanted = dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if wanted else "ieee"


def block_size(size: int, most: int) -> int:
    """The power of two that covers `size`, from the 16 that a product needs up to `most`."""
    return min(most, max(16, triton.next_power_of_2(size)))
