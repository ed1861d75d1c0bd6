"""Examples under evaluation, which can be split and joined between windows."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from imr_fast.core import trees
from imr_fast.core.answers import Answers
from imr_fast.core.reasoner import device_of
from imr_fast.data.dataset import Part
from imr_fast.data.hashing import seeds_for
from imr_fast.engine.readout import Readout
from imr_fast.engine.trajectory import Trajectory
from imr_fast.evaluation.job import Job
from imr_fast.evaluation.settling import History
from imr_fast.evaluation.track import Track


@dataclass
class MostConfident:
    confidence: Tensor
    logits: Tensor


def _seeds(job: Job, tracks: list[Track]) -> Tensor:
    numbers = np.array([(track.index, track.restart, track.depth) for track in tracks])
    return seeds_for(job.options.seed, *numbers.T)


@dataclass
class Batch:
    """Each field has a row for each track."""

    tracks: list[Track]
    trajectory: Trajectory
    target: Tensor
    history: History | None = None  # with early stopping
    most_confident: MostConfident | None = None

    @classmethod
    def start(cls, job: Job, part: Part, tracks: list[Track]) -> "Batch":
        examples = part.batch(np.array([track.index for track in tracks]))
        x, target = trees.to(examples, device_of(job.model))
        trajectory = Trajectory(
            job.model,
            x,
            seeds=_seeds(job, tracks),
            noise=job.options.noise,
            backend=job.options.backend,
            readout=Readout(job.burn_in),
        )
        return cls(tracks, trajectory, target)

    def __len__(self) -> int:
        return len(self.tracks)

    def answers(self, job: Job, rows: slice | list[int] = slice(None)) -> Answers:
        return Answers(job.task, *trees.select((self.trajectory.x, self.target), rows))

    def begin_window(self, job: Job) -> None:
        """Each window has its own noise, so it is the same wherever the batch was rearranged."""
        if job.options.noise:
            self.trajectory = self.trajectory.reseed(_seeds(job, self.tracks))

    def _tensors(self) -> tuple[Tensor, History | None, MostConfident | None]:
        return self.target, self.history, self.most_confident

    def select(self, rows: list[int]) -> "Batch":
        tracks = [self.tracks[row] for row in rows]
        return Batch(tracks, self.trajectory.select(rows), *trees.select(self._tensors(), rows))

    def join(self, other: "Batch") -> "Batch":
        trajectory = Trajectory.join([self.trajectory, other.trajectory])
        tensors = trees.join([self._tensors(), other._tensors()])
        return Batch(self.tracks + other.tracks, trajectory, *tensors)
