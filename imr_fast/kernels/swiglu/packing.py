"""The interleaved layout of a swiglu's weights. Packing is differentiable."""

import torch
from torch import Tensor

from imr_fast.kernels.workspace import NARROW, cover, pad, round_up


def pack(gate_up: Tensor, down: Tensor, units: int) -> tuple[Tensor, Tensor]:
    """Gate and up alternate in eights, so that one product gives a thread both.

    The gate is halved, for silu(2h) = h + h tanh(h). Hidden units are padded to a multiple of
    `units`, and a narrow line to a power of two.
    """
    size, inner = down.shape
    size, inner = cover(size) if size <= NARROW else size, round_up(inner, units)
    gate, up = (pad(half, inner, size).view(-1, 8, size) for half in gate_up.chunk(2))
    return torch.stack([gate / 2, up], 1).flatten(0, 2), pad(down, size, inner)
