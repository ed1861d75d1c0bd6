"""Advancing a batch by one window, and measuring its dynamics on the way."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from imr_fast.core.flags import NON_FINITE
from imr_fast.core.state import by_example, per_example
from imr_fast.engine.output import finite_rows
from imr_fast.engine.trajectory import Trajectory
from imr_fast.evaluation.batch import Batch, MostConfident
from imr_fast.evaluation.job import Job
from imr_fast.evaluation.scoring import Scorer
from imr_fast.evaluation.settling import History, WindowMean
from imr_fast.evaluation.track import RESIDUAL_WINDOW, find_period
from imr_fast.kernels.distances import relative_distances


def advance(job: Job, batch: Batch, steps: int) -> None:
    options = job.options
    batch.begin_window(job)
    trajectory = batch.trajectory
    scorer = Scorer(job, trajectory, batch.answers(job))
    # Only the end of a trajectory is watched step by step, unless it may end anywhere.
    unwatched = options.depth - max(RESIDUAL_WINDOW, options.window) - batch.tracks[0].depth
    unwatched = 0 if options.stops or options.max_confidence else min(steps, max(0, unwatched))
    scores = [scorer.run(unwatched)] if unwatched else []
    watch = _Watch(job, batch, steps - unwatched)
    for step in range(1, steps - unwatched + 1):
        scores.append(scorer.run(1))
        watch.look(step)
    watch.finish()

    flags, measures = (torch.cat(parts) for parts in zip(*scores, strict=True))
    flags[-1] |= NON_FINITE * ~finite_rows(trajectory.mean()[0], trajectory.state)
    found = flags, measures.float(), torch.cat(watch.distances), torch.cat(watch.changes)
    by_track = zip(
        batch.tracks, *(each.cpu().numpy().swapaxes(0, 1) for each in found), strict=True
    )
    tolerance = max(1e-4, 4 * torch.finfo(_watched(trajectory).dtype).eps)
    for track, bits, values, distances, changes in by_track:
        track.record(bits, values, distances[:, 0], changes)
        track.period = find_period(distances[:, 1], tolerance)
        track.backends.add(trajectory.dynamics.backend)


def _watched(trajectory: Trajectory) -> Tensor:
    watched = trajectory.dynamics.watched(trajectory.loop.state)
    return watched.reshape(len(trajectory), -1).contiguous()


class _Watch:
    """What is measured after each of the last `steps` updates of a window."""

    def __init__(self, job: Job, batch: Batch, steps: int) -> None:
        options, trajectory = job.options, batch.trajectory
        self._job, self._batch, self._trajectory, self._steps = job, batch, trajectory, steps
        self.distances = [torch.zeros(0, len(batch), 2, device=batch.target.device)]
        self.changes = [torch.zeros(0, len(batch), device=batch.target.device)]
        if steps:
            self._anchor, self._before = (_watched(trajectory).clone() for _ in range(2))
        self._mean = WindowMean() if options.early_stop and steps == options.window else None
        has_logits = options.restarts > 1 and trajectory.loop.total is not None
        self._logits: Tensor | float = trajectory.last_logits().clone() if has_logits else 0.0

    def look(self, step: int) -> None:
        job, trajectory = self._job, self._trajectory
        pair = self._before, self._anchor
        distances = relative_distances(_watched(trajectory), *pair, trajectory.dynamics.backend)
        self.distances.append(distances[None])
        if self._mean is not None:
            # Weights that fade in and out average an oscillation far better than equal ones.
            share = 2 * math.sin(math.pi * step / (self._steps + 1)) ** 2 / (self._steps + 1)
            self._mean.add(trajectory, share)
        if job.options.restarts > 1:
            logits = trajectory.last_logits().clone()
            change, self._logits = logits - self._logits, logits
            change = change.norm(dim=job.task.class_axis) if change.dim() > 1 else change.abs()
            self.changes.append(by_example(change).mean(1)[None])
        if job.options.max_confidence:
            self._keep_most_confident(job.model.confidence)  # type: ignore[attr-defined]

    def _keep_most_confident(self, confidence_of: Callable[..., Tensor]) -> None:
        logits = self._trajectory.last_logits()
        confidence = confidence_of(logits, self._trajectory.x)
        best = self._batch.most_confident or MostConfident(confidence, logits)
        logits = torch.where(per_example(confidence > best.confidence, logits), logits, best.logits)
        self._batch.most_confident = MostConfident(confidence.maximum(best.confidence), logits)

    def finish(self) -> None:
        batch = self._batch
        if self._job.options.early_stop:
            batch.history = batch.history or History.empty(self._trajectory)
            if self._mean is not None:
                batch.history = batch.history.after(self._mean, self._trajectory)
