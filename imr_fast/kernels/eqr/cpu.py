"""EqR's steps without gradient on the kernels of csrc/cpu."""

from collections.abc import Sequence

import torch
from torch import Tensor

from imr_fast.core.watch import Watch
from imr_fast.kernels import native
from imr_fast.kernels.eqr.loops import ScoringLoop
from imr_fast.kernels.eqr.reference import Network, Pair
from imr_fast.kernels.scoring import Tally


class CpuLoop(ScoringLoop):
    def __init__(self, network: Network, state: Pair, depth: int = 0) -> None:
        super().__init__(network, state, depth)
        self._build = native.cpu_build()[1]
        weights = [weight.detach().float().contiguous() for weight in network.weights]
        batch, positions, width = network.injected.shape
        inner = (0 if network.heads else weights[1].shape[1], weights[3].shape[1])
        self._sizes = (positions, width, len(network.layers), network.heads, *inner)
        self._packed = weights[0].new_empty(self._build.eqr_floats(self._sizes))
        self._build.pack_eqr(self._sizes, weights, self._packed, torch.get_num_threads())
        per_position = self._packed.numel() + 2 * positions * width * len(network.layers)
        self._flops = 2 * batch * positions * (network.low_updates + 1) * per_position

    def run(self, steps: int, total: Tensor | None) -> None:
        self._run(steps, total, [], None)

    def run_scored(self, steps: int, tallies: Sequence[Tally], watch: Watch | None) -> None:
        first = tallies[0]
        sizes = len(first.head), first.high.shape[1] - first.target.shape[1]
        scorings = [(t.head, t.target, t.predictions, t.terms, *t.scores, *sizes) for t in tallies]
        self._run(steps, first.total, scorings, watch)
        if watch is not None:
            watch.row += steps

    def _run(
        self,
        steps: int,
        total: Tensor | None,
        scorings: Sequence[tuple[object, ...]],
        watch: Watch | None,
    ) -> None:
        """Each scoring is EqrScoring of csrc/cpu/api.h, without its last field."""
        net = self.network
        for part in native.split_steps(steps, self._flops):
            self._build.run_eqr(
                self._sizes,
                self._packed,
                net.rotation,
                net.injected,
                *self.state,
                total,
                self.seeds,
                len(net.injected),
                net.low_updates,
                len(part),
                self.first_stream(self.depth + part.start),
                net.high_layers,
                net.damping,
                net.eps,
                net.noise.scale,
                [(*scoring, part.start) for scoring in scorings],
                native.watching(watch, part.start),
                torch.get_num_threads(),
            )
