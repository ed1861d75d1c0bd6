"""EqR's attention weights in the layout of the Triton kernels. All of this is differentiable."""

import torch.nn.functional as F
from torch import Tensor

from imr_fast.kernels.eqr.reference import Network


def padded_head_size(size: int) -> int:
    """A power of two, and at least the 16 that a tensor-core product needs."""
    return max(16, 1 << (size - 1).bit_length())


def attention_weights(net: Network, qkv: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
    """Each head padded with zeros. In q and k, the two halves of a RoPE pair become neighbours."""
    width = len(out)
    size = width // net.heads
    extra = padded_head_size(size) - size
    rows = qkv.view(3, net.heads, size, width)
    if net.rotation is not None:
        paired = rows[:2].unflatten(2, (2, size // 2)).transpose(2, 3).flatten(2, 3)
        rows = rows.slice_scatter(paired, end=2)
    columns = out.view(width, net.heads, size)
    return F.pad(rows, (0, 0, 0, extra)).flatten(0, 2), F.pad(columns, (0, extra)).flatten(1)


def padded_rotation(net: Network) -> Tensor | None:
    if net.rotation is None:
        return None
    half = net.rotation.shape[-1]
    return F.pad(net.rotation, (0, padded_head_size(2 * half) // 2 - half)).contiguous()
