"""EqR's steps without gradient, from the chosen variant of each operation."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise

import torch
from torch import Tensor

from imr_fast.core.watch import Watch
from imr_fast.kernels.attention import ATTENTION
from imr_fast.kernels.attention.buffers import Heads
from imr_fast.kernels.attention.padding import padded_output, padded_qkv, padded_rotation
from imr_fast.kernels.between import BETWEEN
from imr_fast.kernels.between.reference import Between, Weights
from imr_fast.kernels.eqr.loops import ScoringLoop
from imr_fast.kernels.eqr.reference import Network, Pair
from imr_fast.kernels.graphs import Replayed
from imr_fast.kernels.plan import choice
from imr_fast.kernels.scoring import Tally
from imr_fast.kernels.swiglu import MIXING, SWIGLU
from imr_fast.kernels.workspace import Ending, SubLayer, Workspace

# From a layer and the one that runs after it, to its launches.
Layers = Callable[[int, int], list[SubLayer]]


class FusedLoop(ScoringLoop):
    """Weights are packed and buffers allocated once. After that a step only launches."""

    def __init__(self, plan: str, network: Network, state: Pair, depth: int = 0) -> None:
        super().__init__(network, state, depth)
        high, low = self.state
        # Each update leaves the next one's input in the workspace.
        work = Workspace(low + (high + network.injected), network.eps)
        layers = [[weight.detach().to(high.dtype) for weight in layer] for layer in network.layers]
        launches = (self._attention if network.heads else self._mixer)(plan, work, layers)
        last, self._updates = network.low_updates, list[list[SubLayer]]()
        for j in range(last + 1):
            order = [*network.stack(j == last), network.stack(j + 1 == last)[0]]
            self._updates.append([each for pair in pairwise(order) for each in launches(*pair)])
        # A row of four for each internal update keeps every pointer aligned alike.
        self._streams = torch.full(
            (network.low_updates + 1, 4), self.first_stream(depth), device=high.device
        )
        self._no_total = high.new_empty(1, dtype=torch.float32)
        self._graphs = {average: Replayed(high) for average in (False, True)}
        self._scored: tuple[Sequence[Tally], Watch | None, Replayed] | None = None

    def _mixer(self, plan: str, work: Workspace, layers: list[list[Tensor]]) -> Layers:
        built = [
            [
                choice(plan, MIXING).build(work, mix_in, mix_out, True),
                choice(plan, SWIGLU).build(work, gate_up, down, False),
            ]
            for mix_in, mix_out, gate_up, down in layers
        ]
        return lambda number, _: built[number]

    def _attention(self, plan: str, work: Workspace, layers: list[list[Tensor]]) -> Layers:
        count, rotation = self.network.heads, padded_rotation(self.network.rotation)
        heads = Heads(work.x, count)
        attend = choice(plan, ATTENTION).build(heads)

        @cache
        def between(number: int, following: int) -> Between:
            _, output, gate_up, down = layers[number]
            next_qkv = padded_qkv(layers[following][0], count, rotation is not None)
            weights = Weights(padded_output(output, count), gate_up, down, next_qkv, rotation)
            return choice(plan, BETWEEN).build(work, heads, weights)

        between(len(layers) - 1, 0).project()  # the first layer's qkv
        return lambda number, following: [lambda _: attend(), between(number, following).run]

    def run(self, steps: int, total: Tensor | None) -> None:
        self._graphs[total is not None].run(partial(self.step, total), steps)

    def run_scored(self, steps: int, tallies: Sequence[Tally], watch: Watch | None) -> None:
        if self._scored is None or self._scored[0] is not tallies or self._scored[1] is not watch:
            self._scored = tallies, watch, Replayed(self.state[0])
            self._scorers = [*map(self._choose().build, tallies)]

        def scored_step() -> None:
            self.step(tallies[0].total)
            for score in self._scorers:
                score()
            tallies[0].row.add_(1)
            if watch is not None:
                watch.look(self)

        self._scored[2].run(scored_step, steps)

    def step(self, total: Tensor | None) -> None:
        """One recurrent update. Nothing that it passes to a kernel changes with depth."""
        net, (high, low) = self.network, self.state
        last = net.low_updates
        for j, sublayers in enumerate(self._updates):
            ending = Ending(
                h=high if j == last else low,
                other=low if j == last else high,
                injected=net.injected,
                total=self._no_total if total is None else total,
                seeds=self._streams if self.seeds is None else self.seeds,
                stream=self._streams[j],
                next_stream=self._streams[(j + 1) % (last + 1)],
                damping=float(net.damping),
                noise=float(net.noise.scale),
                injects=float(j + 1 != last),  # for the update that follows
                sums=float(j == last and total is not None),
            )
            for sublayer in sublayers[:-1]:
                sublayer(None)
            sublayers[-1](ending)
