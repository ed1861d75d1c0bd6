"""EqR's recurrent block (eqs. 16 and 17) in plain PyTorch."""

from dataclasses import dataclass

from torch import Tensor

from imr_fast.core.noise import Noise
from imr_fast.kernels import damping
from imr_fast.kernels.attention import reference as attention
from imr_fast.kernels.swiglu import reference as swiglu
from imr_fast.kernels.workspace import Sizes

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
    high_layers: int = 0  # the last layers, if the high state has a network of its own, as in HRM

    def stack(self, of_high: bool) -> range:
        """The layers that update one of the two states."""
        count = len(self.weights) // 4
        shared = range(count - self.high_layers)
        return range(len(shared), count) if of_high and self.high_layers else shared

    @property
    def layers(self) -> list[list[Tensor]]:
        return [self.weights[at : at + 4] for at in range(0, len(self.weights), 4)]

    @property
    def sizes(self) -> Sizes:
        _, positions, width = self.injected.shape
        inner = self.weights[1].shape[1], self.weights[3].shape[1]
        rope = self.rotation is not None
        return Sizes(positions, width, len(self.weights) // 4, self.heads, *inner, rope)


def layer(
    h: Tensor, weights: list[Tensor], heads: int, rotation: Tensor | None, eps: float
) -> Tensor:
    mix_in, mix_out, gate_up, down = weights
    if heads:
        h = attention.sublayer(h, mix_in, mix_out, heads, rotation, eps)
    else:
        h = swiglu.sublayer(h, mix_in, mix_out, True, eps)
    return swiglu.sublayer(h, gate_up, down, False, eps)


class Kernels:
    def __init__(self, backend: str, network: Network) -> None:
        self.network = network
        self.damp = damping.plain(network.damping, network.noise, backend)

    def layer(self, h: Tensor, number: int) -> Tensor:
        net = self.network
        return layer(h, net.layers[number], net.heads, net.rotation, net.eps)

    def update(self, h: Tensor, other: Tensor, injected: Tensor | None, index: int) -> Tensor:
        """F(h, other + injected) of eq. 16, plus the noise of internal update `index`."""
        new = h + (other if injected is None else other + injected)
        for number in self.network.stack(of_high=injected is None):
            new = self.layer(new, number)
        return self.damp(h, new, index)

    def substep(self, state: Pair, index: int) -> Pair:
        """Internal update `index` of the rollout: J of the low state, then one of the high."""
        high, low = state
        if (index + 1) % (self.network.low_updates + 1):
            return high, self.update(low, high, self.network.injected, index)
        return self.update(high, low, None, index), low
