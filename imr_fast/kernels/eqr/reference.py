"""TEMPORARY."""

# ruff: noqa
# type: ignore
import torch
from imr_fast.core.tensors import accumulate_dtype as wide
from imr_fast.kernels.common import normal
from imr_fast.kernels.eqr import ops, loops
from imr_fast.kernels.eqr.ops import Pair
from imr_fast.kernels.registry import KernelPlan


def Network(weights, *rest):
    return ops.Network(
        [ops.LayerWeights(*weights[at : at + 4]) for at in range(0, len(weights), 4)], *rest
    )


def layer(h, weights, heads, rotation, eps):
    mix_in, mix_out, gate_up, down = weights
    if heads:
        h = ops.plain_attention(h, mix_in, mix_out, heads, rotation, eps)
    else:
        h = ops.plain_swiglu(h, mix_in, mix_out, eps, across=True)
    return ops.plain_swiglu(h, gate_up, down, eps, across=False)


class build:
    def __init__(self, plan, network):
        self.plan = KernelPlan.parse(str(plan))
        self.network = network
        self.fused = loops.fused_steps(self.plan, network)

    def update(self, h, other, injected, index):
        net = self.network
        new = h + (other if injected is None else other + injected)
        for n in net.stack(of_high=injected is None):
            new = (
                self.fused.layers[n](new)
                if self.fused
                else layer(new, net.layers[n], net.heads, net.rotation, net.eps)
            )
        if self.fused:
            return self.fused.damp(h, new, index)
        mixed = torch.lerp(h.to(wide(h.dtype)), new.to(wide(h.dtype)), net.damping)
        return net.noise.add_to(mixed, index, self.plan.backend, normal=normal).to(h.dtype)

    def substep(self, state, index):
        high, low = state
        if (index + 1) % (self.network.low_updates + 1):
            return high, self.update(low, high, self.network.injected, index)
        return self.update(high, low, None, index), low
