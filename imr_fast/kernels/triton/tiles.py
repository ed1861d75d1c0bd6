"""Tile sizes. They fit the registers and shared memory of every target, and are not yet tuned."""

from typing import Any

import torch
from torch import Tensor

from imr_fast.kernels.triton import launch

MANY_LINES = 128 * 64  # with fewer, large tiles would leave most of a GPU idle
ROOMY = 160 * 1024  # bytes of shared memory that the largest tiles need

# For each tier: (lines, step through the sum, warps, pipeline stages).
_NARROW = {
    "fp32": (32, 16, 8, 2),
    "few": (16, 64, 4, 2),
    "tight": (128, 32, 8, 2),
    "roomy": (128, 32, 8, 3),
}
_PRODUCT = {
    "fp32": (32, 16, 8, 2),
    "few": (16, 64, 4, 3),
    "tight": (128, 32, 8, 3),
    "roomy": (128, 64, 8, 3),
}


def tier_on_gpu(dtype: torch.dtype, lines: int, shared_memory: int) -> str:
    if dtype == torch.float32:
        return "fp32"
    return "few" if lines < MANY_LINES else "roomy" if shared_memory >= ROOMY else "tight"


def tier(like: Tensor, lines: int) -> str:
    if not like.is_cuda:
        return "roomy"  # the interpreter's time goes by the number of tiles
    properties = torch.cuda.get_device_properties(like.device)
    return tier_on_gpu(like.dtype, lines, getattr(properties, "shared_memory_per_block_optin", 0))


def _constants(like: Tensor, lines: int, step: int, warps: int, stages: int) -> dict[str, Any]:
    precision = launch.precision(like.dtype)
    return {
        "LINES": lines,
        "STEP": step,
        "num_warps": warps,
        "num_stages": stages,
        "PRECISION": precision,
    }


def narrow(like: Tensor, lines: int) -> dict[str, Any]:
    return _constants(like, *_NARROW[tier(like, lines)])


def product(like: Tensor, lines: int, columns: int) -> dict[str, Any]:
    """For a product with `columns` outputs."""
    name = tier(like, lines)
    columns = launch.block_size(columns, 64 if name == "fp32" else 128)
    return {**_constants(like, *_PRODUCT[name]), "COLUMNS": columns}


def attention(like: Tensor, lines: int, head: int) -> dict[str, Any]:
    if head > (32 if tier(like, lines) == "fp32" else 64):
        return _constants(like, 32, 16, 8, 1)
    return _constants(like, *((32, 32, 4, 2) if tier(like, lines) == "fp32" else (64, 64, 4, 3)))
