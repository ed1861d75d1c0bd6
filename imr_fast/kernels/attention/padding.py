"""Attention's weights in the layout of the Triton kernels. All of this is differentiable."""

import torch.nn.functional as F
from torch import Tensor

from imr_fast.kernels.workspace import cover


def padded_qkv(qkv: Tensor, heads: int, rope: bool) -> Tensor:
    """Each head padded with zeros. In q and k, the two halves of a RoPE pair become neighbours."""
    width = qkv.shape[1]
    size = width // heads
    rows = qkv.view(3, heads, size, width)
    if rope:
        paired = rows[:2].unflatten(2, (2, size // 2)).transpose(2, 3).flatten(2, 3)
        rows = rows.slice_scatter(paired, end=2)
    return F.pad(rows, (0, 0, 0, cover(size) - size)).flatten(0, 2)


def padded_output(out: Tensor, heads: int) -> Tensor:
    size = len(out) // heads
    return F.pad(out.view(len(out), heads, size), (0, cover(size) - size)).flatten(1)


def padded_rotation(rotation: Tensor | None) -> Tensor | None:
    if rotation is None:
        return None
    half = rotation.shape[-1]
    return F.pad(rotation, (0, cover(2 * half) // 2 - half)).contiguous()
