"""EqR's steps with gradient, from the chosen variant of each operation."""

from collections.abc import Callable

from torch import Tensor

from imr_fast.kernels.attention_gradient import ATTENTION_GRADIENT
from imr_fast.kernels.damping import DAMPING
from imr_fast.kernels.eqr.reference import Kernels, Network
from imr_fast.kernels.plan import choice
from imr_fast.kernels.swiglu_gradient import MIXING_GRADIENT, SWIGLU_GRADIENT


class ChosenKernels(Kernels):
    """Weights are packed here, once, and never within a recomputation."""

    def __init__(self, plan: str, network: Network) -> None:
        self.network = net = network
        self.damp = choice(plan, DAMPING).build(net.damping, net.noise)
        self._layers: list[list[Callable[[Tensor], Tensor]]] = []
        dtype = net.injected.dtype
        for mix_in, mix_out, gate_up, down in net.layers:
            if net.heads:
                attention = choice(plan, ATTENTION_GRADIENT)
                mixing = attention.build(mix_in, mix_out, net.heads, net.rotation, net.eps)
            else:
                mixing = choice(plan, MIXING_GRADIENT).build(mix_in, mix_out, True, net.eps, dtype)
            swiglu = choice(plan, SWIGLU_GRADIENT).build(gate_up, down, False, net.eps, dtype)
            self._layers.append([mixing, swiglu])

    def layer(self, h: Tensor, number: int) -> Tensor:
        mixing, swiglu = self._layers[number]
        return swiglu(mixing(h))
