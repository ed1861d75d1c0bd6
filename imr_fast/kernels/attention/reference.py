"""Attention with RoPE in plain PyTorch."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from imr_fast.core.state import wide
from imr_fast.kernels.attention.buffers import Heads
from imr_fast.kernels.swiglu.reference import norm
from imr_fast.kernels.variants import Tiles


def rotation_table(positions: int, head_size: int, base: float, like: Tensor) -> Tensor:
    """RoPE's cosines and sines, on the device of `like` and in at least float32."""
    dtype, device = wide(like.dtype), like.device
    frequencies = 1 / base ** (
        torch.arange(0, head_size, 2, dtype=dtype, device=device) / head_size
    )
    angles = torch.arange(positions, dtype=dtype, device=device)[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()])


def rotate(h: Tensor, rotation: Tensor | None) -> Tensor:
    """RoPE in its rotate-half form, on (..., positions, head size)."""
    if rotation is None:
        return h
    (cos, sin), (first, second) = rotation, h.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(h.dtype)


def sublayer(
    h: Tensor, qkv: Tensor, out: Tensor, heads: int, rotation: Tensor | None, eps: float
) -> Tensor:
    """norm(h + attention(h))."""
    q, k, v = F.linear(h, qkv.to(h.dtype)).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(rotate(q, rotation), rotate(k, rotation), v)
    return norm(h + F.linear(mixed.transpose(1, 2).flatten(2), out.to(h.dtype)), eps)


def build(_: Tiles, heads: Heads) -> Callable[[], object]:
    (q, k, v), out = heads.qkv.unbind(1), heads.outputs.transpose(1, 2)
    return lambda: out.copy_(F.scaled_dot_product_attention(q, k, v, scale=math.log(2)))
