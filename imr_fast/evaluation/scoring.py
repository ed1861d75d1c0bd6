"""Scoring both readouts at every depth."""

import torch
from torch import Tensor

from imr_fast.core import flags
from imr_fast.core.answers import Answers
from imr_fast.core.state import by_example
from imr_fast.engine.trajectory import Trajectory
from imr_fast.evaluation.job import WRONG, Job


class Scorer:
    """Advances a trajectory. It gives (steps, batch) flags and (steps, batch, measures, 2)."""

    def __init__(self, job: Job, trajectory: Trajectory, answers: Answers) -> None:
        self._job, self._trajectory, self._answers = job, trajectory, answers
        self._predictions: list[Tensor] | None = None
        target = answers.target
        self._fused = job.task._fused and not job.metrics
        self._fused = self._fused and bool(((target == 0) | (target == 1)).all())

    def run(self, steps: int) -> tuple[Tensor, Tensor]:
        if self._fused and (scores := self._trajectory.score(steps, self._answers.target)):
            return scores.flags, torch.stack([scores.wrong.double(), scores.loss], 2)
        bits, measures = zip(*(self._step() for _ in range(steps)), strict=True)
        return torch.stack(bits), torch.stack(measures)

    def _logits(self) -> list[Tensor]:
        return [self._trajectory.mean()[0], self._trajectory.last_logits()]

    def _step(self) -> tuple[Tensor, Tensor]:
        answers, before = self._answers, self._predictions
        if before is None and self._trajectory.loop.total is not None:
            before = [answers.predict(logits) for logits in self._logits()]
        self._trajectory.advance(1)
        logits = self._logits()
        (mean, of_mean), (last, of_last) = (self._job.measure(answers, z) for z in logits)
        self._predictions = [mean, last]
        before = before or self._predictions
        bits = (
            flags.MEAN_WRONG * (of_mean[:, WRONG] > 0)
            + flags.LAST_WRONG * (of_last[:, WRONG] > 0)
            + flags.MEAN_CHANGED * (answers.differences(mean, before[0]) > 0)
            + flags.LAST_CHANGED * (answers.differences(last, before[1]) > 0)
            + flags.NON_FINITE * ~by_example(logits[0]).sum(1).isfinite()
        )
        return bits.int(), torch.stack([of_mean, of_last], 2)
