"""EqR's steps without gradient: what all backends share, and the reference."""

import abc
import dataclasses

import torch
from torch import Tensor

from imr_fast.core.loop import Loop
from imr_fast.core.noise import START_STREAMS
from imr_fast.core.state import wide
from imr_fast.kernels.eqr.reference import Kernels, Network, Pair


class InPlaceLoop(Loop):
    """`depth` counts the updates before this loop's first."""

    def __init__(self, network: Network, state: Pair, depth: int = 0) -> None:
        self.network, self.depth = network, depth
        self.state = tuple(p.detach().clone(memory_format=torch.contiguous_format) for p in state)
        self.seeds = network.noise.seeds(network.injected) if network.noise.scale else None

    @abc.abstractmethod
    def run(self, steps: int, total: Tensor | None) -> None:
        """Take `steps` updates in place, adding each high state to `total`."""

    def first_stream(self, depth: int) -> int:
        return START_STREAMS + depth * (self.network.low_updates + 1)

    def advance(self, steps: int, *, average: bool = True) -> None:
        if not steps:
            return
        if average and self.total is None:
            self.total = torch.zeros_like(self.state[0], dtype=wide(self.state[0].dtype))
        self.run(steps, self.total if average else None)
        self.depth += steps
        if average:
            self.last = self.state[0]


class ReferenceLoop(InPlaceLoop):
    def run(self, steps: int, total: Tensor | None) -> None:
        net, substeps = self.network, self.network.low_updates + 1
        weights = [weight.to(net.injected.dtype) for weight in net.weights]
        kernels = Kernels("reference", dataclasses.replace(net, weights=weights))
        for index in range(self.depth * substeps, (self.depth + steps) * substeps):
            self.state = kernels.substep(self.state, index)
            if total is not None and (index + 1) % substeps == 0:
                total.add_(self.state[0])
