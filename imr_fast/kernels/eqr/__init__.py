"""EqR's damped update, put together from the variants that a plan names."""

import dataclasses

import torch
from torch import Tensor

from imr_fast.core.loop import Loop
from imr_fast.core.noise import Noise
from imr_fast.kernels import plan as plans
from imr_fast.kernels.attention import ATTENTION
from imr_fast.kernels.attention_gradient import ATTENTION_GRADIENT
from imr_fast.kernels.between import BETWEEN
from imr_fast.kernels.damping import DAMPING
from imr_fast.kernels.eqr.cpu import CpuLoop
from imr_fast.kernels.eqr.fused_loop import FusedLoop
from imr_fast.kernels.eqr.loops import InPlaceLoop, ReferenceLoop
from imr_fast.kernels.eqr.reference import Kernels, Network, Pair
from imr_fast.kernels.eqr.steps import ChosenKernels
from imr_fast.kernels.swiglu import MIXING, SWIGLU
from imr_fast.kernels.swiglu_gradient import MIXING_GRADIENT, SWIGLU_GRADIENT
from imr_fast.kernels.variants import Operation
from imr_fast.kernels.workspace import Sizes


def operations(sizes: Sizes, gradient: bool) -> list[Operation]:
    """Those of the steps without gradient, or those of the steps with it."""
    if gradient:
        return [ATTENTION_GRADIENT if sizes.heads else MIXING_GRADIENT, SWIGLU_GRADIENT, DAMPING]
    return [ATTENTION, BETWEEN] if sizes.heads else [MIXING, SWIGLU]


def build(plan: str, network: Network) -> Kernels:
    if plans.named(plan, DAMPING) is None:
        return Kernels(plans.backend_of(plan), network)
    return ChosenKernels(plan, network)


def loop(plan: str, network: Network, state: Pair, depth: int = 0) -> Loop:
    network = dataclasses.replace(network, injected=network.injected.detach().contiguous())
    if torch.compiler.is_compiling():
        return _OpaqueLoop(network, state, plan)
    if (backend := plans.backend_of(plan)) == "triton":
        return FusedLoop(plan, network, state, depth)
    return (CpuLoop if backend == "native" else ReferenceLoop)(network, state, depth)


@torch.library.custom_op("imr_fast::eqr_advance", mutates_args=())
def advance(
    high: Tensor,
    low: Tensor,
    injected: Tensor,
    weights: list[Tensor],
    rotation: Tensor | None,
    seeds: Tensor | None,
    heads: int,
    low_updates: int,
    damping: float,
    eps: float,
    noise: float,
    depth: int,
    steps: int,
    plan: str,
    high_layers: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """`steps` updates after `depth` earlier ones: (high, low, the sum of the high states)."""
    draws = Noise(noise, seeds=seeds)
    network = Network(
        weights, injected, rotation, heads, low_updates, damping, eps, draws, high_layers
    )
    with torch.no_grad():
        running = loop(plan, network, (high, low), depth)
        running.advance(steps)
    assert running.total is not None
    return running.state[0], running.state[1], running.total


@advance.register_fake
def _(high: Tensor, low: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    total = high.new_empty(high.shape, dtype=torch.promote_types(high.dtype, torch.float32))
    return high.new_empty(high.shape), low.new_empty(low.shape), total


class _OpaqueLoop(InPlaceLoop):
    """To torch.compile, any number of updates is one operator."""

    def __init__(self, network: Network, state: Pair, plan: str) -> None:
        super().__init__(network, state)
        self._plan = plan

    def run(self, steps: int, total: Tensor | None) -> None:
        net = self.network
        tensors = (
            net.injected,
            [weight.detach() for weight in net.weights],
            net.rotation,
            self.seeds,
        )
        numbers = (net.heads, net.low_updates, net.damping, net.eps, net.noise.scale)
        what = self.depth, steps, self._plan, net.high_layers
        high, low, added = advance(*self.state, *tensors, *numbers, *what)
        self.state = high, low
        if total is not None:
            self.total = total + added
