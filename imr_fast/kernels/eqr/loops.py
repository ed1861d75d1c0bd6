"""EqR's whole update, put together from the variants that a plan names.

The modules of the single operations import Triton, so they are imported here only at need.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from imr_fast.core import torch_compat
from imr_fast.core.loop import Head, Loop, Scores, StateDistances
from imr_fast.core.noise import START_STREAMS, Noise
from imr_fast.core.tensors import accumulate_dtype
from imr_fast.kernels import native
from imr_fast.kernels.check import Scratch, Trial
from imr_fast.kernels.eqr import ops
from imr_fast.kernels.eqr.ops import (
    AttentionBuffers,
    Epilogue,
    LayerWeights,
    Network,
    Pair,
    ScoringBuffers,
    SubLayer,
    Workspace,
)
from imr_fast.kernels.graphs import Replayed
from imr_fast.kernels.registry import Choice, KernelPlan, Operation, Tiles, Variant


def operations(sizes: ops.Sizes, *, gradient: bool) -> list[Operation]:
    """List the operations of the steps without gradient, or of those with it."""
    from imr_fast.kernels.eqr.attention import ATTENTION
    from imr_fast.kernels.eqr.attention_backward import ATTENTION_GRADIENT
    from imr_fast.kernels.eqr.damping import DAMPING
    from imr_fast.kernels.eqr.post_attention import POST_ATTENTION
    from imr_fast.kernels.eqr.swiglu import MIXING, SWIGLU
    from imr_fast.kernels.eqr.swiglu_backward import MIXING_GRADIENT, SWIGLU_GRADIENT

    if gradient:
        return [ATTENTION_GRADIENT if sizes.heads else MIXING_GRADIENT, SWIGLU_GRADIENT, DAMPING]
    return [ATTENTION, POST_ATTENTION] if sizes.heads else [MIXING, SWIGLU]


def scoring_operations(sizes: ops.ScoringSizes, *, gradient: bool) -> list[Operation]:
    from imr_fast.kernels.eqr.scoring import SCORING

    return [] if gradient else [SCORING]


class FusedSteps(NamedTuple):
    """The pieces of an internal update with gradient."""

    layers: list[Callable[[Tensor], Tensor]]
    damp: Callable[[Tensor, Tensor, int], Tensor]  # of (h, the layers' output, the update's index)


def fused_steps(plan: KernelPlan, network: Network) -> FusedSteps | None:
    """Build the steps with gradient, or return None if the plan leaves them to plain PyTorch.

    Weights are packed here, once, and never within a recomputation.
    """
    if plan.entry("damping") is None or not plan.is_fused:
        return None
    mixing, swiglu, damping = [plan.choice(op) for op in operations(network.sizes, gradient=True)]
    eps = network.eps
    dtype = network.injected.dtype

    def layer(weights: LayerWeights) -> Callable[[Tensor], Tensor]:
        mix_in, mix_out, gate_up, down = weights
        if network.heads:
            first = mixing.build(mix_in, mix_out, network.heads, network.rotation, eps)
        else:
            first = mixing.build(mix_in, mix_out, eps, dtype, across=True)
        second = swiglu.build(gate_up, down, eps, dtype, across=False)
        return lambda h: second(first(h))

    damp = damping.build(network.damping, network.noise)
    return FusedSteps([layer(weights) for weights in network.layers], damp)


def loop(plan: KernelPlan, network: Network, state: Pair) -> Loop:
    """Start the steps without gradient from a copy of `state`."""
    network = dataclasses.replace(network, injected=network.injected.detach().contiguous())
    if torch.compiler.is_compiling():
        return _OpaqueLoop(plan, network, state)
    if plan.backend == "triton":
        return FusedLoop(plan, network, state)
    if plan.backend == "native":
        return CpuLoop(network, state)
    return ReferenceLoop(network, state)


class InPlaceLoop(Loop):
    """A loop that sums the high state."""

    observes_state = True

    def __init__(self, network: Network, state: Pair) -> None:
        self.network = network
        self.state = tuple(p.detach().clone(memory_format=torch.contiguous_format) for p in state)
        self.seeds = network.noise.seeds(network.injected) if network.noise.scale else None

    @abc.abstractmethod
    def run(self, steps: int, total: Tensor | None) -> None:
        """Take `steps` updates in place, and add each high state to `total`."""

    def first_stream(self, depth: int) -> int:
        """Return the noise stream of the first internal update after `depth` updates."""
        return START_STREAMS + depth * (self.network.low_updates + 1)

    def _sum(self) -> Tensor:
        if self.total is None:
            high = self.state[0]
            self.total = torch.zeros_like(high, dtype=accumulate_dtype(high.dtype))
        return self.total

    def advance(self, steps: int, *, average: bool = True) -> None:
        if not steps:
            return
        self.run(steps, self._sum() if average else None)
        self.depth += steps
        if average:
            self.last = self.state[0]


class ReferenceLoop(InPlaceLoop):
    """The operations' references in turn. It judges the C++ loop, and serves compiled graphs."""

    def run(self, steps: int, total: Tensor | None) -> None:
        net = self.network
        high, low = self.state
        layers = [layer.converted(net.injected.dtype) for layer in net.layers]

        def update(h: Tensor, other: Tensor, index: int, *, of_high: bool) -> Tensor:
            out = h + other
            for number in net.stack(of_high=of_high):
                mix_in, mix_out, gate_up, down = layers[number]
                if net.heads:
                    out = ops.plain_attention(
                        out, mix_in, mix_out, net.heads, net.rotation, net.eps
                    )
                else:
                    out = ops.plain_swiglu(out, mix_in, mix_out, net.eps, across=True)
                out = ops.plain_swiglu(out, gate_up, down, net.eps, across=False)
            return ops.plain_damping(h, out, index, net.damping, net.noise)

        for depth in range(self.depth, self.depth + steps):
            first = depth * (net.low_updates + 1)
            for j in range(net.low_updates):
                low = update(low, high + net.injected, first + j, of_high=False)
                self.state = high, low
            high = update(high, low, first + net.low_updates, of_high=True)
            self.state = high, low
            if total is not None:
                total.add_(high)


class ScoringLoop(InPlaceLoop):
    """A loop that can also apply heads after each update, and score both readouts."""

    _scorings: Sequence[ScoringBuffers] = ()  # one for each head
    _scored_to = -1  # the depth of their predictions

    def take_head(self, head: Tensor, choose: Callable[[], Choice]) -> None:
        """Take the model's head. `choose` picks the scoring's variant, only if that is needed."""
        self._heads = [head.detach()]
        self._choose = choose
        self.rule = "classes" if len(head) <= ops.MOST_CLASSES else None

    def add_heads(self, heads: Sequence[Head]) -> None:
        self._heads += [weight.detach() for (weight,) in heads]

    def predictions(self, head: int) -> Tensor | None:
        if self._scored_to != self.depth:
            return None
        kept = self._scorings[head].predictions.movedim(-1, 0)
        return kept.to(torch.int64, memory_format=torch.contiguous_format)

    @abc.abstractmethod
    def run_scored(
        self, steps: int, scorings: Sequence[ScoringBuffers], watch: StateDistances | None
    ) -> None:
        """Take `steps` updates in place, and fill each head's scores from row 0."""

    def _new_scorings(self, rows: int, target: Tensor, terms: Tensor) -> list[ScoringBuffers]:
        """Allocate each head's buffers. They share all that does not depend on the head."""
        high = self.state[0]
        total = self._sum()
        row = terms.new_zeros(1)
        shared_target = terms.new_empty(target.shape)
        shared_terms = terms.new_empty(terms.shape)
        return [
            ScoringBuffers(
                high=high,
                total=total,
                head=head.to(total.dtype).contiguous(),
                target=shared_target,
                predictions=target.new_full((*target.shape, 2), -1, dtype=torch.int32),
                terms=shared_terms,
                row=row,
                scores=Scores.zeros(high, rows, len(high)),
            )
            for head in self._heads
        ]

    def score(self, steps: int, target: Tensor, terms: Tensor) -> Scores:
        return self.score_watched(steps, target, terms, None)

    def score_watched(
        self, steps: int, target: Tensor, terms: Tensor, watch: StateDistances | None
    ) -> Scores:
        high = self.state[0]
        has_started = self.total is not None
        # The buffers stay in place from call to call, for the sake of a graph.
        if not self._scorings or len(self._scorings[0].scores.flags) < steps:
            self._scored_to = -1
            self._scorings = self._new_scorings(max(64, steps), target, terms)
        scorings = self._scorings
        shared = self._scorings[0]
        if has_started and self._scored_to != self.depth:
            both = torch.stack([shared.total, high.to(shared.total.dtype)], 2)
            cells = both[:, -target.shape[1] :]
            with torch.autocast(high.device.type, enabled=False):
                for scoring in scorings:
                    scoring.predictions.copy_((cells @ scoring.head.T).argmax(-1))
        shared.target.copy_(target)
        shared.terms.copy_(terms)
        torch_compat.foreach_zero_([shared.row, *(rows for s in scorings for rows in s.scores)])
        self.run_scored(steps, scorings, watch)
        self.depth += steps
        self._scored_to = self.depth
        self.last = high
        return Scores.of_heads([Scores(*(rows[:steps] for rows in s.scores)) for s in scorings])


class CpuLoop(ScoringLoop):
    """The C++ loop of csrc/cpu/eqr.h, which runs whole updates."""

    def __init__(self, network: Network, state: Pair) -> None:
        super().__init__(network, state)
        self._build = native.cpu_build()[1]
        weights = [weight.detach().float().contiguous() for weight in network.weights]
        positions, width, layers, heads, mixing_inner, inner, _ = network.sizes
        self._sizes = (positions, width, layers, heads, 0 if heads else mixing_inner, inner)
        self._packed = weights[0].new_empty(self._build.eqr_floats(self._sizes))
        self._build.pack_eqr(self._sizes, weights, self._packed, torch.get_num_threads())
        per_position = self._packed.numel() + 2 * positions * width * layers
        rows = len(network.injected) * positions
        self._flops = 2 * rows * (network.low_updates + 1) * per_position

    def run(self, steps: int, total: Tensor | None) -> None:
        self._run(steps, total, [], None)

    def run_scored(
        self, steps: int, scorings: Sequence[ScoringBuffers], watch: StateDistances | None
    ) -> None:
        first = scorings[0]
        sizes = len(first.head), first.high.shape[1] - first.target.shape[1]
        structs = [(s.head, s.target, s.predictions, s.terms, *s.scores, *sizes) for s in scorings]
        self._run(steps, first.total, structs, watch)
        if watch is not None:
            watch.row += steps

    def _run(
        self,
        steps: int,
        total: Tensor | None,
        scorings: Sequence[tuple[object, ...]],
        watch: StateDistances | None,
    ) -> None:
        """Call the kernel. Each scoring is EqrScoring of csrc/cpu/api.h, less its last field."""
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
                native.distance_arguments(watch, part.start),
                torch.get_num_threads(),
            )


# Takes the numbers of a layer and of the one that runs after it, and returns its launches.
_LayerLaunches = Callable[[int, int], list[SubLayer]]


def _mixer_launches(plan: KernelPlan, network: Network, work: Workspace) -> _LayerLaunches:
    mixing, swiglu = map(plan.choice, operations(network.sizes, gradient=False))
    built = []
    for layer in network.layers:
        mix_in, mix_out, gate_up, down = layer.converted(work.x.dtype)
        first = mixing.build(work, mix_in, mix_out, across=True)
        built.append([first, swiglu.build(work, gate_up, down, across=False)])
    return lambda number, _: built[number]


def _attention_launches(plan: KernelPlan, network: Network, work: Workspace) -> _LayerLaunches:
    from imr_fast.kernels.eqr.post_attention import PostAttention, padded_weights

    attention, post_attention = map(plan.choice, operations(network.sizes, gradient=False))
    layers = [layer.converted(work.x.dtype) for layer in network.layers]
    buffers = AttentionBuffers(work.x, network.heads)
    attend = attention.build(buffers)

    @cache
    def rest(number: int, following: int) -> PostAttention:
        next_qkv = layers[following].mix_in
        weights = padded_weights(layers[number], next_qkv, network.heads, network.rotation)
        return post_attention.build(work, buffers, weights)

    rest(len(layers) - 1, 0).project()  # the first layer's qkv
    return lambda number, following: [lambda _: attend(), rest(number, following).run]


class FusedLoop(ScoringLoop):
    """The Triton loop. It packs weights and allocates once; after that a step only launches."""

    def __init__(self, plan: KernelPlan, network: Network, state: Pair) -> None:
        super().__init__(network, state)
        high, low = self.state
        # Each update leaves the next one's input in the workspace.
        work = Workspace(low + (high + network.injected), network.eps)
        build = _attention_launches if network.heads else _mixer_launches
        launches = build(plan, network, work)
        last = network.low_updates
        self._updates: list[list[SubLayer]] = []
        for j in range(last + 1):
            order = [*network.stack(of_high=j == last), network.stack(of_high=j + 1 == last)[0]]
            self._updates.append([each for pair in pairwise(order) for each in launches(*pair)])
        # A row of four for each internal update keeps every pointer aligned alike.
        self._streams = torch.full((last + 1, 4), self.first_stream(0), device=high.device)
        self._no_total = high.new_empty(1, dtype=torch.float32)
        self._graphs = {average: Replayed(high) for average in (False, True)}
        self._scored: tuple[Sequence[ScoringBuffers], StateDistances | None, Replayed] | None = None

    def resume(self, total: Tensor | None, last: Tensor | None, depth: int = 0) -> None:
        if self.seeds is not None and depth != self.depth:
            self._streams.fill_(self.first_stream(depth))
        super().resume(total, last, depth)

    def run(self, steps: int, total: Tensor | None) -> None:
        self._graphs[total is not None].run(partial(self.step, total), steps)

    def run_scored(
        self, steps: int, scorings: Sequence[ScoringBuffers], watch: StateDistances | None
    ) -> None:
        if self._scored is None or self._scored[0] is not scorings or self._scored[1] is not watch:
            self._scored = scorings, watch, Replayed(self.state[0])
            self._scorers = list(map(self._choose().build, scorings))

        def scored_step() -> None:
            self.step(scorings[0].total)
            for score in self._scorers:
                score()
            scorings[0].row.add_(1)
            if watch is not None:
                watch.look(self)

        self._scored[2].run(scored_step, steps)

    def step(self, total: Tensor | None) -> None:
        """Launch one recurrent update. Nothing that it passes to a kernel changes with depth."""
        net = self.network
        high, low = self.state
        last = net.low_updates
        for j, sublayers in enumerate(self._updates):
            epilogue = Epilogue(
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
            sublayers[-1](epilogue)


# To torch.compile, any number of updates is one operator. Operators take plans as text.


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
    """Take `steps` updates after `depth` earlier ones. Returns high, low and the sum of high."""
    layers = [LayerWeights(*weights[at : at + 4]) for at in range(0, len(weights), 4)]
    draws = Noise(noise, seeds=seeds)
    network = Network(
        layers, injected, rotation, heads, low_updates, damping, eps, draws, high_layers
    )
    with torch.no_grad():
        running = loop(KernelPlan.parse(plan), network, (high, low))
        running.resume(None, None, depth)
        running.advance(steps)
    assert running.total is not None
    return running.state[0], running.state[1], running.total


@advance.register_fake
def _(high: Tensor, low: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    total = high.new_empty(high.shape, dtype=accumulate_dtype(high.dtype))
    return high.new_empty(high.shape), low.new_empty(low.shape), total


class _OpaqueLoop(InPlaceLoop):
    def __init__(self, plan: KernelPlan, network: Network, state: Pair) -> None:
        super().__init__(network, state)
        self._plan = str(plan)

    def run(self, steps: int, total: Tensor | None) -> None:
        net = self.network
        weights = [weight.detach() for weight in net.weights]
        tensors = (*self.state, net.injected, weights, net.rotation, self.seeds)
        numbers = (net.heads, net.low_updates, net.damping, net.eps, net.noise.scale)
        high, low, added = advance(
            *tensors, *numbers, self.depth, steps, self._plan, net.high_layers
        )
        self.state = high, low
        if total is not None:
            self.total = total + added


# The whole update as one operation, by which `imr-fast doctor` checks the C++ loop.


def _native(_: Tiles, network: Network, state: Pair) -> Loop:
    return CpuLoop(network, state)


def _reference(_: Tiles, network: Network, state: Pair) -> Loop:
    return ReferenceLoop(network, state)


def _trial(choice: Choice, scratch: Scratch) -> Trial:
    high, low, injected = (scratch.states() for _ in range(3))
    sizes = scratch.sizes
    rotation = None
    layers = []
    for _ in range(sizes.layers):
        if sizes.heads:
            mix_in, mix_out, rotation = ops.trial_attention_weights(scratch)
        else:
            mix_in, mix_out = ops.trial_swiglu_weights(scratch, across=True)
        gate_up, down = ops.trial_swiglu_weights(scratch, across=False)
        layers.append(LayerWeights(mix_in, mix_out, gate_up, down))

    def started(noise: Noise) -> Loop:
        network = Network(layers, injected, rotation, sizes.heads, 1, 0.95, 1e-5, noise)
        return choice.build(network, (high, low))

    def results() -> list[Tensor]:
        noisy = started(Noise(0.25, seeds=scratch.seeds()))
        noisy.advance(1)
        assert noisy.total is not None
        return [*noisy.state, noisy.total]

    quiet = started(Noise(0.0))
    return Trial(lambda: quiet.advance(1), results)


UPDATE = Operation(
    "update",
    (Variant("native", "native", _native), Variant("reference", "reference", _reference)),
    _trial,
)
