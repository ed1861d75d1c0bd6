"""Examples in flight. Rollouts, evaluation, solving and training's slots all run on this."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from imr_fast.core import trees
from imr_fast.core.devices import upload
from imr_fast.core.dynamics import Dynamics
from imr_fast.core.loop import Loop, Scores
from imr_fast.core.noise import Noise
from imr_fast.core.reasoner import Reasoner
from imr_fast.core.state import State, copy_state, per_example
from imr_fast.core.watch import Watch
from imr_fast.engine.guard import Guard
from imr_fast.engine.output import Output, finite_rows
from imr_fast.engine.readout import Readout
from imr_fast.engine.unroll import Plan, unroll


@dataclass
class _Examples:
    """All that moves with an example. Each tensor has a row for each."""

    x: Any
    seeds: Tensor | None
    state: State | None = None  # None until it has started
    total: Tensor | None = None
    last: Tensor | None = None


class Trajectory:
    """Inputs, states and running sums, with each row's depth and seed.

    The model is bound at first need, and again after the rows have changed. A new binding begins
    the noise's streams anew, so a noisy trajectory needs `reseed` with it. Rows where `fresh` is
    true ignore `state`, and take the model's own start. `is_seeded` says that the caller
    has seeded the global random streams.
    """

    def __init__(
        self,
        model: Reasoner,
        x: Any,
        *,
        state: State | None = None,
        fresh: Tensor | None = None,
        seeds: Tensor | None = None,
        generator: torch.Generator | None = None,
        noise: float = 0.0,
        backend: str = "auto",
        readout: Readout | None = None,
        is_seeded: bool = False,
    ) -> None:
        self.model, self.noise, self.backend = model, noise, backend
        self.readout = Readout() if readout is None else readout
        self._examples, self._generator = _Examples(x, seeds, state), generator
        self._dynamics: Dynamics | None = None
        self._loop: Loop | None = None
        self._steps = 0  # taken by all rows, on top of `_ahead`
        self._ahead: np.ndarray | None = None
        self._ahead_on_device: Tensor | None = None
        self._fresh, self._is_seeded = fresh, is_seeded

    def __len__(self) -> int:
        return len(trees.tensors(self.x)[0])

    @property
    def x(self) -> Any:
        return self._examples.x

    @property
    def state(self) -> State | None:
        """None before the start. The next update may overwrite it."""
        return self._examples.state if self._loop is None else self._loop.state

    @property
    def depths(self) -> np.ndarray:
        return self._steps + (np.zeros(len(self), np.int64) if self._ahead is None else self._ahead)

    @property
    def dynamics(self) -> Dynamics:
        if self._dynamics is None:
            noise = Noise(self.noise, self._generator, self._examples.seeds)
            noise.covers_own_draws &= not self._is_seeded
            self._dynamics = self.model.bind(self.x, noise, self.backend)
        return self._dynamics

    @property
    def loop(self) -> Loop:
        if self._loop is None:
            self._loop = self.dynamics.loop(self._start())
            self._loop.resume(self._examples.total, self._examples.last)
            self._examples.state, self._fresh = None, None  # the loop has its own copy
        return self._loop

    def _start(self) -> State:
        dynamics, state, fresh = self.dynamics, self._examples.state, self._fresh
        if state is None or fresh is None:
            return dynamics.start(state)

        def pick(own: Tensor, carried: Tensor) -> Tensor:
            return torch.where(per_example(fresh, own), own.to(carried), carried)

        return dynamics.start(trees.map_tensors(pick, dynamics.start(None), state))

    def _depth(self) -> int | Tensor:
        if self._ahead is None:
            return self._steps
        if self._ahead_on_device is None:
            device = trees.tensors(self.x)[0].device
            self._ahead_on_device = upload(self._ahead, device)
        return self._ahead_on_device + self._steps

    def _terms(self, like: Tensor) -> Tensor:
        """(batch,): each row's depth less the burn-in."""
        terms = self._depth() - self.readout.burn_in
        if isinstance(terms, Tensor):
            return terms
        return torch.full((len(like),), terms, device=like.device)

    def advance(self, steps: int) -> None:
        """Take updates without gradient, and add them to the sums."""
        loop, least = self.loop, self._steps + (0 if self._ahead is None else self._ahead.min())
        early = int(min(steps, max(0, self.readout.burn_in + 1 - least)))
        for _ in range(early):
            if (total := loop.total) is not None:
                total.masked_fill_(per_example(self._terms(total) <= 0, total), 0)
            loop.advance(1)
            self._steps += 1
        loop.advance(steps - early)
        self._steps += steps - early

    def skip(self, steps: int) -> None:
        """Take updates without gradient, for their states alone."""
        self.loop.advance(steps, average=False)
        self._steps += steps

    @property
    def since_binding(self) -> int:
        """The depth by which the next update picks its noise."""
        return self._steps

    def differentiable(self) -> Dynamics:
        """The same map on the reference backend: autograd cannot go twice through a fused one."""
        noise = Noise(self.noise, self._generator, self._examples.seeds)
        dynamics = self.model.bind(self.x, noise, "reference")
        dynamics.start(self.loop.state)
        return dynamics

    def score(self, steps: int, target: Tensor, watch: Watch | None = None) -> Scores:
        """`advance` with the scoring of a loop that has a rule."""
        loop, terms = self.loop, self._terms(target)
        self._steps += steps
        if watch is None:
            return cast(Scores, loop.score(steps, target, terms))
        return loop.score_watched(steps, target, terms, watch)

    def mean(self) -> tuple[Tensor, Tensor | None]:
        """The logits and the halting logit of the mean so far."""
        assert self.loop.total is not None
        return self.readout.mean(self.dynamics, self.loop.total, self._depth())

    def last_logits(self) -> Tensor:
        """They may share the loop's buffer: clone them to keep them past the next update."""
        assert self.loop.last is not None and self.loop.total is not None
        return self.dynamics.readout(self.loop.last.to(self.loop.total.dtype))[0]

    def read_by(self, model: Reasoner, head: int) -> tuple[Tensor, Tensor]:
        """The mean's and the last state's logits under a head that was added to the loop."""
        total, last = self.loop.sums(head)
        assert total is not None and last is not None
        dynamics = model.bind(self.x, Noise(0.0), "reference")
        mean, _ = self.readout.mean(dynamics, total, self._depth())
        return mean, dynamics.readout(last.to(total.dtype, copy=True))[0]

    def unroll(self, plan: Plan) -> Output:
        """One inner loop of Algorithm 1, with a mean of its own. It uses the trajectory up."""
        dynamics = self.dynamics
        start = self._start()
        guard = self._guard(start, plan)
        state, total, last = unroll(dynamics, start, plan, guard)
        guard.end_forward()
        assert total is not None and last is not None  # burn_in < depth
        mean_logits, halt_logit = Readout(plan.burn_in).mean(dynamics, total, plan.depth)
        last_logits, _ = dynamics.readout(last.to(total.dtype, copy=True))
        finite = finite_rows(mean_logits, state)
        state = copy_state(state) if plan.detach else trees.map_tensors(Tensor.clone, state)
        out = Output(mean_logits, last_logits, halt_logit, state, dynamics.backend, finite)
        if plan.recorder is not None:
            out.means, out.series = plan.recorder.means(), plan.recorder.series
        return out

    def _guard(self, start: State, plan: Plan) -> Guard:
        modules, reads = self.dynamics.modules, self.dynamics.reads or self.dynamics._reads
        if plan.grad_steps is None or not plan.lean:
            return Guard(None, (), start)
        own = [self.model] if isinstance(self.model, torch.nn.Module) else []
        if reads is None:
            reads = [*(w for model in own for w in model.parameters()), *trees.tensors(self.x)]
        return Guard(None if modules is None else [*own, *modules], reads, start)

    def _now(self) -> _Examples:
        if (loop := self._loop) is None:
            return self._examples
        return _Examples(self.x, self._examples.seeds, loop.state, loop.total, loop.last)

    def _with(self, examples: _Examples, depths: np.ndarray) -> "Trajectory":
        other = Trajectory(
            self.model, None, noise=self.noise, backend=self.backend, readout=self.readout
        )
        other._examples, other._ahead = examples, depths
        return other

    def select(self, rows: np.ndarray) -> "Trajectory":
        on_device = upload(rows, trees.tensors(self.x)[0].device)
        return self._with(trees.select(self._now(), on_device), self.depths[rows])

    @staticmethod
    def join(parts: Sequence["Trajectory"]) -> "Trajectory":
        examples = trees.join([part._now() for part in parts])
        return parts[0]._with(examples, np.concatenate([part.depths for part in parts]))

    def reseed(self, seeds: Tensor) -> "Trajectory":
        return self._with(replace(self._now(), seeds=seeds), self.depths)
