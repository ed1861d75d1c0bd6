"""EqR's damped update: which kernels run the steps with gradient, and which the loop."""

import dataclasses

import torch
from torch import Tensor

from imr_fast.kernels.eqr.cpu import CpuLoop
from imr_fast.kernels.eqr.fused import TritonKernels
from imr_fast.kernels.eqr.loops import InPlaceLoop, ReferenceLoop
from imr_fast.kernels.eqr.reference import Kernels, Network, Pair
from imr_fast.kernels.loop import Loop
from imr_fast.kernels.noise import Noise


def build(backend: str, network: Network) -> Kernels:
    return (TritonKernels if backend == "triton" else Kernels)(backend, network)


def loop(backend: str, network: Network, state: Pair, depth: int = 0) -> Loop:
    network = dataclasses.replace(network, injected=network.injected.detach().contiguous())
    if torch.compiler.is_compiling():
        return _OpaqueLoop(network, state, backend)
    if backend == "triton":
        from imr_fast.kernels.triton.eqr_loop import TritonLoop

        return TritonLoop(network, state, depth)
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
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """`steps` updates after `depth` earlier ones: (high, low, the sum of the high states)."""
    network = Network(
        weights, injected, rotation, heads, low_updates, damping, eps, Noise(noise, seeds=seeds)
    )
    with torch.no_grad():
        running = loop(backend, network, (high, low), depth)
        running.advance(steps)
    assert running.total is not None
    return running.state[0], running.state[1], running.total


@advance.register_fake
def _(high: Tensor, low: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    total = high.new_empty(high.shape, dtype=torch.promote_types(high.dtype, torch.float32))
    return high.new_empty(high.shape), low.new_empty(low.shape), total


class _OpaqueLoop(InPlaceLoop):
    """To torch.compile, any number of updates is one operator."""

    def __init__(self, network: Network, state: Pair, backend: str) -> None:
        super().__init__(network, state)
        self._backend = backend

    def run(self, steps: int, total: Tensor | None) -> None:
        net = self.network
        tensors = (
            net.injected,
            [weight.detach() for weight in net.weights],
            net.rotation,
            self.seeds,
        )
        numbers = (net.heads, net.low_updates, net.damping, net.eps, net.noise.scale)
        high, low, added = advance(
            *self.state, *tensors, *numbers, self.depth, steps, self._backend
        )
        self.state = high, low
        if total is not None:
            self.total = total + added
