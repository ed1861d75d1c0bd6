"""Early stopping: telling that a measure has settled, and completing the depths that are left.

docs/evaluation.md explains the rule.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from imr_fast.core.loop import LAST_CHANGED, MEAN_CHANGED, StateDistances
from imr_fast.core.task import LabelledBatch
from imr_fast.core.tensors import by_example, measured_parts, per_example, upload
from imr_fast.engine.trajectory import Trajectory
from imr_fast.evaluation.job import Job, Options
from imr_fast.kernels.common import largest

TOLERANCE = 0.05  # of the state's window mean, in the relative L∞ norm
MARGIN = 4  # each cell's margin, in units of its movement between windows
HISTORY = 4  # window means that are kept
KNOTS = 16  # depths at which an extrapolated loss or metric is computed, and not interpolated
LOGITS_AT_ONCE = 2**22


@dataclass
class History:
    """Each example's window means, newest first."""

    logits: list[Tensor]
    states: list[Tensor]
    windows: Tensor  # how many of them are real

    @classmethod
    def empty(cls, trajectory: Trajectory) -> "History":
        """Return zeros of the full shape, so that a new batch can join an old one."""
        logits = trajectory.last_logits()
        size = sum(part[0].numel() for part in measured_parts(trajectory.state))
        return cls(
            logits=[torch.zeros_like(logits)] * HISTORY,
            states=[logits.new_zeros(len(logits), size)] * HISTORY,
            windows=logits.new_zeros(len(logits)),
        )

    def after(self, watch: StateDistances, trajectory: Trajectory) -> "History":
        """Return the history with the means of the window that `watch` has just seen."""
        observed = watch.sums[0] if watch.observed is None else watch.observed
        logits = trajectory.dynamics.readout(observed)[0].clone()
        state = torch.cat([by_example(part) for part in watch.sums], 1)
        return History([logits, *self.logits[:-1]], [state, *self.states[:-1]], self.windows + 1)


def shift_of(logits: Tensor, earlier: Tensor | float) -> Tensor:
    """Subtract the earlier logits. A class that is masked with −∞ in both has not moved."""
    return (logits - earlier).where(logits != earlier, 0)


def has_settled(
    history: History, labelled: LabelledBatch, reached: np.ndarray, options: Options
) -> Tensor:
    """Return (batch,): whether each example may stop at the depth that it has `reached`."""
    logits, states, windows = history.logits, history.states, history.windows
    remaining = upload(options.depth - reached, windows.device)
    prediction = labelled.predict(logits[0])

    def survives(shift: Tensor) -> Tensor:
        return labelled.differences(labelled.predict(logits[0] + shift), prediction) == 0

    scale = largest(states[0]) + 1e-8
    moved = {lag: largest(states[0] - states[lag]) / scale for lag in range(1, HISTORY)}
    shifts = {lag: shift_of(logits[0], logits[lag]) for lag in range(1, HISTORY)}
    calm = (windows >= 3) & (moved[1] < TOLERANCE)
    for lag in (1, 2):
        calm &= survives(MARGIN * shifts[lag]) & survives(-MARGIN * shifts[lag])

    # What movement is left could be a slow drift. It is none if it turns instead of going on the
    # same way, unless it is shrinking so fast that a drift could lie hidden beneath it.
    new = states[0] - states[1]
    old = states[1] - states[2]
    new_size = new.norm(dim=1)
    old_size = old.norm(dim=1)
    turns = torch.linalg.vecdot(new, old) < 0.5 * new_size * old_size
    jitters = turns & (4 * new_size > old_size)

    # A drift has the same rate over every lag, so the lag with the least is a bound on it.
    harmless = torch.zeros_like(calm)
    for lag in range(1, HISTORY):
        ahead = remaining / (options.window * lag)
        state_stays = jitters | (ahead * moved[lag] < TOLERANCE)
        answer_stays = survives(per_example(ahead.to(logits[0]), logits[0]) * shifts[lag])
        harmless |= (windows > lag) & state_stays & answer_stays
    return calm & harmless


class Extrapolation:
    """The depths that settled trajectories did not run.

    Each row's mean logits move from `mean`, at the depth that it has `reached`, towards `limit`,
    the logits of its last window's mean.
    """

    def __init__(
        self, job: Job, labelled: LabelledBatch, reached: np.ndarray, mean: Tensor, limit: Tensor
    ) -> None:
        self._job = job
        self._labelled = labelled
        self._reached = reached
        self._mean = mean
        self._limit = limit

    def final_logits(self) -> Tensor:
        """Return the mean logits at the full depth."""
        rows = np.arange(len(self._reached))
        return self._mean_at(rows, np.full_like(rows, self._job.options.depth))

    def tails(
        self, flags: np.ndarray, measures: np.ndarray, periods: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each row's flags and measures at the depths that are left.

        Args:
            flags: (window, rows), of the last window that ran.
            measures: (window, rows, measures, readouts), of the same.
            periods: (rows,), with 0 for none.
        """
        options = self._job.options
        changes = self._changes()
        for row, (knots, at_knots) in enumerate(self._measures_at_knots(changes)):
            depths = np.arange(self._reached[row] + 1, options.depth + 1)
            # The last state is taken to repeat its newest whole periods.
            repeated = options.window - options.window % max(1, periods[row])
            steps = np.arange(len(depths)) % repeated - repeated
            tail_flags = flags[steps, row] & LAST_CHANGED
            tail_flags[np.array(changes[row], int) - depths[0]] |= MEAN_CHANGED
            tail_measures = measures[steps, row]
            for place, values in enumerate(at_knots.T):
                tail_measures[:, place, 0] = np.interp(depths, knots, values)
            yield tail_flags, tail_measures

    def _measures_at_knots(
        self, changes: list[list[int]]
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Measure each row's mean at a few depths, and on both sides of each change."""
        spread = np.geomspace(self._reached, self._job.options.depth, KNOTS, axis=1)
        knots = [
            sorted({*usual, *changed, *(depth - 1 for depth in changed)})
            for usual, changed in zip(spread.round().astype(int).tolist(), changes, strict=True)
        ]
        counts = [len(depths) for depths in knots]
        points = np.stack([np.arange(len(knots)).repeat(counts), np.concatenate(knots)], 1)
        values = self._apply(lambda labelled, z: self._job.measure(labelled, z)[1], points)
        return zip(knots, np.split(values, np.cumsum(counts)[:-1]), strict=True)

    def _changes(self) -> list[list[int]]:
        """Find for each row the depths at which the mean's prediction changes.

        The mean moves along a line, and the logits with one prediction form a convex set. So a
        span with the same prediction at both ends has it throughout, and others are halved.
        """

        def differ(labelled: LabelledBatch, first: Tensor, end: Tensor) -> Tensor:
            return labelled.differences(labelled.predict(first), labelled.predict(end)) > 0

        changes: list[list[int]] = [[] for _ in self._reached]
        spans = [(row, first, self._job.options.depth) for row, first in enumerate(self._reached)]
        while spans:
            points = np.array(spans)
            spans = []
            for row, first, end in points[self._apply(differ, points)].tolist():
                middle = (first + end) // 2
                if middle > first:
                    spans += [(row, first, middle), (row, middle, end)]
                else:
                    changes[row].append(end)
        return changes

    def _apply(self, function: Callable[..., Tensor], points: np.ndarray) -> np.ndarray:
        """Call function(labelled, logits at each depth) for lines of a row and its depths."""
        size = max(1, LOGITS_AT_ONCE // self._mean[0].numel())
        found = []
        for first in range(0, len(points), size):
            rows, *depths = points[first : first + size].T.copy()
            labelled = self._labelled.select(upload(rows, self._mean.device))
            found.append(function(labelled, *(self._mean_at(rows, each) for each in depths)))
        return torch.cat(found).cpu().numpy()

    def _mean_at(self, rows: np.ndarray, depths: np.ndarray) -> Tensor:
        burn_in = self._job.burn_in
        device = self._mean.device
        shares = upload((self._reached[rows] - burn_in) / (depths - burn_in), device)
        on_device = upload(rows, device)
        mean = self._mean[on_device]
        limit = self._limit[on_device]
        moved = torch.lerp(limit, mean, per_example(shares.to(mean.dtype), mean))
        return moved.where(~moved.isnan(), mean.minimum(limit))  # a masked class stays −∞
