"""TEMPORARY."""

# ruff: noqa
# type: ignore
import torch
from torch import Tensor
from imr_fast.core.tensors import accumulate_dtype as wide


def rotation_table(positions: int, head_size: int, base: float, like: Tensor) -> Tensor:
    """RoPE's cosines and sines, on the device of `like` and in at least float32."""
    dtype = wide(like.dtype)
    device = like.device
    frequencies = 1 / base ** (
        torch.arange(0, head_size, 2, dtype=dtype, device=device) / head_size
    )
    angles = torch.arange(positions, dtype=dtype, device=device)[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()])
