"""Scoring both readouts at every depth: in the loop's own kernels, or many depths at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from imr_fast.core import flags, trees
from imr_fast.core.answers import Answers
from imr_fast.core.loop import Head, Rule
from imr_fast.core.state import State, by_example
from imr_fast.core.watch import Watch
from imr_fast.engine.output import sound_rows
from imr_fast.engine.trajectory import Trajectory
from imr_fast.evaluation.job import WRONG, Job
from imr_fast.kernels import backends

# Of logits and inputs, for the depths that are scored together. A CPU's should stay in its cache.
VALUES = {True: 2**17, False: 2**23}


class Scored(NamedTuple):
    flags: Tensor  # (steps, batch)
    measures: Tensor  # (steps, batch, measures, 2)


class Scorer:
    """Advances a trajectory. Given its own `rule`, the loop scores by itself, and `heads` too."""

    def __init__(
        self,
        job: Job,
        trajectory: Trajectory,
        answers: Answers,
        rule: Rule | None,
        heads: Sequence[Head] = (),
    ) -> None:
        self.answers, self._job, self._trajectory = answers, job, trajectory
        self.is_fused = rule is not None
        if heads:
            trajectory.loop.add_heads(heads)
        self._cells: Tensor | int = 1
        if rule == "classes":  # a kernel sums the loss, and every example counts alike
            cells = by_example(answers.scored).sum(1, True).clamp(min=1)
            self._cells = cells.repeat(1 + len(heads), 1)
        self._predictions: Tensor | None = None  # (2, batch, ...)
        self._repeated: dict[int, Answers] = {}

    @functools.cached_property
    def watch(self) -> Watch:
        dynamics, state, rows = (
            self._trajectory.dynamics,
            self._trajectory.state,
            len(self._trajectory),
        )

        def watched(state: State) -> Tensor:
            values = dynamics.watched(state).reshape(rows, -1)
            return values if values.is_floating_point() else values.float()

        options = self._job.options
        measure = backends.choose_one("distances", dynamics.backend, watched(state)).build()
        return Watch(watched, measure, state, options.window, options.early_stop)

    def run(
        self, steps: int, watch: Watch | None = None, look: Callable[[], None] | None = None
    ) -> list[Scored]:
        """`look` is called after each update."""
        if not steps:
            return []
        if not self.is_fused:
            return self._in_bulk(steps, watch, look)
        found = []
        for count in [steps] if look is None else [1] * steps:
            scores = self._trajectory.score(count, self.answers.target, watch)
            found.append(
                Scored(scores.flags, torch.stack([scores.wrong, scores.loss / self._cells], 2))
            )
            if look is not None:
                look()
        return found

    def _logits(self) -> list[Tensor]:
        return [self._trajectory.mean()[0], self._trajectory.last_logits().clone()]

    def _answers_for(self, copies: int) -> Answers:
        if copies not in self._repeated:
            examples = trees.join([(self.answers.x, self.answers.target)] * copies)
            self._repeated[copies] = Answers(self._job.task, *examples)
        return self._repeated[copies]

    def _in_bulk(
        self, steps: int, watch: Watch | None, look: Callable[[], None] | None
    ) -> list[Scored]:
        trajectory, found, kept = self._trajectory, [], []
        if self._predictions is None and trajectory.loop.total is not None:
            self._predictions = torch.stack([self.answers.predict(z) for z in self._logits()])
        inputs = sum(part.numel() for part in trees.tensors(self.answers.x))
        for step in range(1, steps + 1):
            trajectory.advance(1)
            kept += self._logits()
            if watch is not None:
                watch.look(trajectory.loop)
            if look is not None:
                look()
            if step == steps or len(kept) * (kept[0].numel() + inputs) >= VALUES[kept[0].is_cpu]:
                found.append(self._judge(kept))
                kept = []
        return found

    def _judge(self, kept: list[Tensor]) -> Scored:
        """As one large batch: both readouts of each depth, one after the other."""
        answers, logits, shape = (
            self._answers_for(len(kept)),
            torch.cat(kept),
            (-1, 2, len(kept[0])),
        )
        prediction, measures = self._job.measure(answers, logits)
        now, measures = prediction.unflatten(0, shape), measures.unflatten(0, shape).movedim(1, -1)
        before = now[0] if self._predictions is None else self._predictions
        before, self._predictions = torch.cat([before[None], now[:-1]]).flatten(0, 2), now[-1]
        changed = answers.differences(prediction, before).unflatten(0, shape).movedim(1, -1) > 0
        finite = sound_rows(logits).unflatten(0, shape)[:, 0]
        return Scored(flags.of(measures[:, :, WRONG] > 0, changed, finite), measures)
