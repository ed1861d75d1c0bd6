"""Examples under evaluation, which can be split and joined between windows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from imr_fast.core import trees
from imr_fast.core.answers import Answers
from imr_fast.core.devices import upload
from imr_fast.core.loop import Head, Rule
from imr_fast.core.reasoner import device_of
from imr_fast.data.dataset import Part
from imr_fast.data.hashing import seeds_for
from imr_fast.engine.readout import Readout
from imr_fast.engine.trajectory import Trajectory
from imr_fast.errors import naming
from imr_fast.evaluation.fitting import check_values
from imr_fast.evaluation.job import Job
from imr_fast.evaluation.scoring import Scorer
from imr_fast.evaluation.settling import History
from imr_fast.evaluation.track import Track


@dataclass
class MostConfident:
    confidence: Tensor
    logits: Tensor


def _seeds(job: Job, tracks: list[Track], depths: np.ndarray | int) -> Tensor:
    numbers = np.array([(track.index, track.restart) for track in tracks])
    return upload(seeds_for(job.options.seed, *numbers.T, depths), device_of(job.model))


@dataclass
class Batch:
    """Each field has a row for each track. Rows whose track has ended only fill the shape."""

    tracks: list[Track]
    trajectory: Trajectory
    target: Tensor
    is_binary: bool  # whether every target is 0 or 1
    history: History | None = None  # with early stopping
    most_confident: MostConfident | None = None
    heads: Sequence[Head] = ()  # others that its loop scores. Such a batch stays whole
    _scorer: Scorer | None = None

    @classmethod
    def start(cls, job: Job, part: Part, tracks: list[Track]) -> "Batch":
        examples = part.batch(np.array([track.index for track in tracks]))
        with naming("the data"):
            check_values(job.model, examples[0])
        is_binary = job.rule == "pixels" and bool(((examples[1] == 0) | (examples[1] == 1)).all())
        x, target = trees.to(examples, device_of(job.model))
        trajectory = Trajectory(
            job.model,
            x,
            seeds=_seeds(job, tracks, 0),
            noise=job.options.noise,
            backend=job.options.backend,
            readout=Readout(job.burn_in),
        )
        return cls(tracks, trajectory, target, is_binary)

    def __len__(self) -> int:
        return len(self.tracks)

    def answers(self, job: Job) -> Answers:
        return Answers(job.task, self.trajectory.x, self.target)

    def rule(self, job: Job) -> Rule | None:
        """By which its loop scores, if that means the same as the job's `measure`."""
        rule = job.rule if job.rule != "pixels" or self.is_binary else None
        return rule if rule == self.trajectory.loop.rule else None

    def scorer(self, job: Job) -> Scorer:
        if self._scorer is None:
            answers, rule = self.answers(job), self.rule(job)
            self._scorer = Scorer(job, self.trajectory, answers, rule, self.heads)
        return self._scorer

    def begin_window(self, job: Job) -> None:
        """Each window has its own noise, so it is the same wherever the batch was rearranged."""
        if job.options.noise:
            seeds = _seeds(job, self.tracks, self.trajectory.depths)
            self.trajectory, self._scorer = self.trajectory.reseed(seeds), None

    def going(self, job: Job) -> list[int]:
        """The rows that need another window, as far as the host knows."""
        short = np.flatnonzero(self.trajectory.depths < job.options.depth).tolist()
        return [row for row in short if self.tracks[row].ending is None]

    def _tensors(self) -> tuple[Tensor, History | None, MostConfident | None]:
        return self.target, self.history, self.most_confident

    def select(self, rows: list[int], size: int = 0) -> "Batch":
        """Those rows, filled up to `size`."""
        fillers = max(0, size - len(rows))
        if not fillers and rows == list(range(len(self))):
            return self
        tracks = [self.tracks[row] for row in rows] + [Track.filler()] * fillers
        chosen = np.array(rows + rows[:1] * fillers)
        target, history, best = trees.select(self._tensors(), upload(chosen, self.target.device))
        return Batch(tracks, self.trajectory.select(chosen), target, self.is_binary, history, best)

    def join(self, other: "Batch") -> "Batch":
        trajectory = Trajectory.join([self.trajectory, other.trajectory])
        target, history, best = trees.join([self._tensors(), other._tensors()])
        is_binary = self.is_binary and other.is_binary
        return Batch(self.tracks + other.tracks, trajectory, target, is_binary, history, best)
