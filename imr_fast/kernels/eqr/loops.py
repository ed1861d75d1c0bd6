"""EqR's steps without gradient: what all backends share, and the reference."""

import abc
import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from imr_fast.core.loop import Head, Loop, Scores
from imr_fast.core.noise import START_STREAMS
from imr_fast.core.state import wide
from imr_fast.core.watch import Watch
from imr_fast.kernels.eqr.reference import Kernels, Network, Pair
from imr_fast.kernels.scoring import MOST_CLASSES, Tally
from imr_fast.kernels.variants import Choice


class InPlaceLoop(Loop):
    """`depth` counts the updates before this loop's first."""

    observes_state = True

    def __init__(self, network: Network, state: Pair, depth: int = 0) -> None:
        self.network, self.depth = network, depth
        self.state = tuple(p.detach().clone(memory_format=torch.contiguous_format) for p in state)
        self.seeds = network.noise.seeds(network.injected) if network.noise.scale else None

    @abc.abstractmethod
    def run(self, steps: int, total: Tensor | None) -> None:
        """Take `steps` updates in place, adding each high state to `total`."""

    def first_stream(self, depth: int) -> int:
        return START_STREAMS + depth * (self.network.low_updates + 1)

    def _sum(self) -> Tensor:
        if self.total is None:
            self.total = torch.zeros_like(self.state[0], dtype=wide(self.state[0].dtype))
        return self.total

    def advance(self, steps: int, *, average: bool = True) -> None:
        if not steps:
            return
        self.run(steps, self._sum() if average else None)
        self.depth += steps
        if average:
            self.last = self.state[0]


class ScoringLoop(InPlaceLoop):
    """It can also apply heads after each update, and score both readouts."""

    _tallies: Sequence[Tally] = ()  # one for each head
    _scored_to = -1  # the depth of their predictions

    def take_head(self, head: Tensor, choose: Callable[[], Choice]) -> None:
        """`choose` picks the scoring's variant, which is checked only if it is needed."""
        self._heads, self._choose = [head.detach()], choose
        self.rule = "classes" if len(head) <= MOST_CLASSES else None

    def add_heads(self, heads: Sequence[Head]) -> None:
        self._heads += [weight.detach() for (weight,) in heads]

    @abc.abstractmethod
    def run_scored(self, steps: int, tallies: Sequence[Tally], watch: Watch | None) -> None:
        """Take `steps` updates in place, for the rows from 0 of each tally's scores."""

    def _new_tallies(self, rows: int, target: Tensor, terms: Tensor) -> list[Tally]:
        """They share all that does not depend on the head."""
        high, total, row = self.state[0], self._sum(), terms.new_zeros(1)
        known, ahead = (terms.new_empty(each.shape) for each in (target, terms))
        return [
            Tally(
                high,
                total,
                head.to(total.dtype).contiguous(),
                known,
                target.new_full((*target.shape, 2), -1, dtype=torch.int32),
                ahead,
                row,
                Scores.zeros(high, rows, len(high)),
            )
            for head in self._heads
        ]

    def score(self, steps: int, target: Tensor, terms: Tensor) -> Scores:
        return self.score_watched(steps, target, terms, None)

    def score_watched(
        self, steps: int, target: Tensor, terms: Tensor, watch: Watch | None
    ) -> Scores:
        high, has_started = self.state[0], self.total is not None
        # A graph needs all of it in one place.
        if not self._tallies or len(self._tallies[0].scores.flags) < steps:
            self._scored_to, self._tallies = -1, self._new_tallies(max(64, steps), target, terms)
        tallies, shared = self._tallies, self._tallies[0]
        if has_started and self._scored_to != self.depth:
            both = torch.stack([shared.total, high.to(shared.total.dtype)], 2)[
                :, -target.shape[1] :
            ]
            with torch.autocast(high.device.type, enabled=False):
                for tally in tallies:
                    tally.predictions.copy_((both @ tally.head.T).argmax(-1))
        shared.target.copy_(target)
        shared.terms.copy_(terms)
        torch._foreach_zero_([shared.row, *(values for t in tallies for values in t.scores)])
        self.run_scored(steps, tallies, watch)
        self._scored_to = self.depth = self.depth + steps
        self.last = high
        return Scores.of_heads([Scores(*(rows[:steps] for rows in t.scores)) for t in tallies])


class ReferenceLoop(InPlaceLoop):
    def run(self, steps: int, total: Tensor | None) -> None:
        net, substeps = self.network, self.network.low_updates + 1
        weights = [weight.to(net.injected.dtype) for weight in net.weights]
        kernels = Kernels("reference", dataclasses.replace(net, weights=weights))
        for index in range(self.depth * substeps, (self.depth + steps) * substeps):
            self.state = kernels.substep(self.state, index)
            if total is not None and (index + 1) % substeps == 0:
                total.add_(self.state[0])
