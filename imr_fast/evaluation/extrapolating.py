"""Completing the depths that settled trajectories did not run, for many of them at a time."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from imr_fast.core.answers import Answers
from imr_fast.core.devices import upload
from imr_fast.core.flags import LAST_CHANGED, LAST_WRONG, MEAN_CHANGED, MEAN_WRONG
from imr_fast.core.state import per_example
from imr_fast.evaluation.job import WRONG, Job
from imr_fast.evaluation.track import Track

KNOTS = 16  # depths at which an extrapolated loss or metric is computed, and not interpolated
VALUES = 2**22  # of logits at a time


class Extrapolation:
    """Each track's mean logits move from `mean` towards `limit`, those of its last window."""

    def __init__(
        self, job: Job, tracks: list[Track], answers: Answers, mean: Tensor, limit: Tensor
    ) -> None:
        self._job, self._tracks, self._answers = job, tracks, answers
        self._mean, self._limit = mean, limit
        self._reached = np.array([track.depth for track in tracks])

    def complete(self) -> Tensor:
        """Fill in the remaining depths, and return the mean logits at the full depth."""
        depth, everyone = self._job.options.depth, np.arange(len(self._tracks))
        changes = self._changes()
        usual = np.geomspace(self._reached, depth, KNOTS, axis=1).round().astype(int).tolist()
        knots = [
            sorted({*own, *changed, *(end - 1 for end in changed)})
            for own, changed in zip(usual, changes, strict=True)
        ]
        counts = [len(own) for own in knots]
        points = np.stack([everyone.repeat(counts), np.concatenate(knots)], 1)
        values = self._for_each(points, lambda answers, z: self._job.measure(answers, z)[1])
        by_track = np.split(values, np.cumsum(counts)[:-1])
        for facts in zip(self._tracks, changes, knots, by_track, strict=True):
            self._extend(*facts)
        return self._mean_at(everyone, np.full_like(everyone, depth))

    def _mean_at(self, rows: np.ndarray, depths: np.ndarray) -> Tensor:
        burn_in, device = self._job.burn_in, self._mean.device
        shares = upload((self._reached[rows] - burn_in) / (depths - burn_in), device)
        mean, limit = (ends[upload(rows, device)] for ends in (self._mean, self._limit))
        moved = torch.lerp(limit, mean, per_example(shares.to(mean.dtype), mean))
        return moved.where(~moved.isnan(), mean.minimum(limit))  # a masked class stays −∞

    def _for_each(self, points: np.ndarray, function: Callable[..., Tensor]) -> np.ndarray:
        """function(answers, the logits at each depth), for lines of a track's place and depths."""
        found, size = [], max(1, VALUES // self._mean[0].numel())
        for first in range(0, len(points), size):
            rows, *depths = points[first : first + size].T.copy()
            answers = self._answers.select(upload(rows, self._mean.device))
            found.append(function(answers, *(self._mean_at(rows, each) for each in depths)))
        return torch.cat(found).cpu().numpy()

    def _changes(self) -> list[list[int]]:
        """For each track, the depths at which the mean's prediction changes.

        The mean moves along a line, and the logits with one prediction form a convex set. So a
        span with the same prediction at both ends has it throughout, and others are halved.
        """

        def differ(answers: Answers, first: Tensor, end: Tensor) -> Tensor:
            return answers.differences(answers.predict(first), answers.predict(end)) > 0

        changes: list[list[int]] = [[] for _ in self._tracks]
        spans = [(row, first, self._job.options.depth) for row, first in enumerate(self._reached)]
        while spans:
            lines, spans = np.array(spans), []
            for row, first, end in lines[self._for_each(lines, differ)].tolist():
                if end > first + 1:
                    spans += [(row, first, (first + end) // 2), (row, (first + end) // 2, end)]
                else:
                    changes[row].append(end)
        return changes

    def _extend(
        self, track: Track, changes: list[int], knots: list[int], at_knots: np.ndarray
    ) -> None:
        options = self._job.options
        depths = np.arange(track.depth + 1, options.depth + 1)
        # The last state is taken to repeat its newest whole periods.
        repeated = options.window - options.window % (track.period or 1)
        again = np.arange(len(depths)) % repeated + (track.depth - repeated)
        flags = track.flags.take(again) & (LAST_WRONG | LAST_CHANGED)
        measures = track.measures.take(again, 0)
        for place, values in enumerate(at_knots.T):
            measures[:, place, 0] = np.interp(depths, knots, values)
        flags[np.array(changes, int) - depths[0]] |= MEAN_CHANGED
        track.extend(flags | MEAN_WRONG * (measures[:, WRONG, 0] > 0), measures)
