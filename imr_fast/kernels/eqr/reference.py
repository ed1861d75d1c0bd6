"""EqR's recurrent block (eqs. 16 and 17) in plain PyTorch."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from imr_fast.kernels.loop import wide
from imr_fast.kernels.noise import Noise

Pair = tuple[Tensor, Tensor]  # (high, low), each (batch, positions, width)


@dataclass
class Network:
    """All that the recurrent block needs for one batch."""

    weights: list[Tensor]  # for each layer: the mixing's two matrices, then the swiglu's two
    injected: Tensor  # (batch, positions, width), in the dtype of the arithmetic
    rotation: Tensor | None  # RoPE's cosines and sines: (2, positions, head size / 2)
    heads: int  # 0 for the mixer
    low_updates: int
    damping: float
    eps: float
    noise: Noise

    @property
    def layers(self) -> list[list[Tensor]]:
        return [self.weights[at : at + 4] for at in range(0, len(self.weights), 4)]


def rotation_table(positions: int, head_size: int, base: float, like: Tensor) -> Tensor:
    """RoPE's cosines and sines, on the device of `like` and in at least float32."""
    dtype, device = wide(like.dtype), like.device
    frequencies = 1 / base ** (
        torch.arange(0, head_size, 2, dtype=dtype, device=device) / head_size
    )
    angles = torch.arange(positions, dtype=dtype, device=device)[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()])


def norm(h: Tensor, eps: float) -> Tensor:
    return F.rms_norm(h.to(wide(h.dtype)), h.shape[-1:], eps=eps).to(h.dtype)


def swiglu(h: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gate, up = F.linear(h, gate_up.to(h.dtype)).chunk(2, -1)
    return F.linear(F.silu(gate) * up, down.to(h.dtype))


def rotate(h: Tensor, rotation: Tensor | None) -> Tensor:
    """RoPE in its rotate-half form, on (..., positions, head size)."""
    if rotation is None:
        return h
    (cos, sin), (first, second) = rotation, h.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(h.dtype)


def attention(h: Tensor, qkv: Tensor, out: Tensor, heads: int, rotation: Tensor | None) -> Tensor:
    q, k, v = F.linear(h, qkv.to(h.dtype)).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(rotate(q, rotation), rotate(k, rotation), v)
    return F.linear(mixed.transpose(1, 2).flatten(2), out.to(h.dtype))


class Kernels:
    def __init__(self, backend: str, network: Network) -> None:
        self.backend, self.network = backend, network

    def block(self, h: Tensor) -> Tensor:
        """The shared network B."""
        net = self.network
        for mix_in, mix_out, gate_up, down in net.layers:
            if net.heads:
                h = norm(h + attention(h, mix_in, mix_out, net.heads, net.rotation), net.eps)
            else:
                h = h.mT.contiguous()
                h = norm(h + swiglu(h, mix_in, mix_out), net.eps).mT.contiguous()
            h = norm(h + swiglu(h, gate_up, down), net.eps)
        return h

    def update(self, h: Tensor, other: Tensor, injected: Tensor | None, index: int) -> Tensor:
        """F(h, other + injected) of eq. 16, plus the noise of internal update `index`."""
        out = self.block(h + (other if injected is None else other + injected))
        mixed = torch.lerp(h.to(wide(h.dtype)), out.to(wide(h.dtype)), self.network.damping)
        return self.network.noise.add_to(mixed, index, self.backend).to(h.dtype)

    def substep(self, state: Pair, index: int) -> Pair:
        """Internal update `index` of the rollout: J of the low state, then one of the high."""
        high, low = state
        if (index + 1) % (self.network.low_updates + 1):
            return high, self.update(low, high, self.network.injected, index)
        return self.update(high, low, None, index), low
