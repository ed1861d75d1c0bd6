"""Advancing a batch by one window, and measuring its dynamics on the way."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast.engine.output import finite_rows
from imr_fast.evaluation.batch import Batch, per_example
from imr_fast.evaluation.settling import WindowMean, reserve_history
from imr_fast.evaluation.track import RESIDUAL_WINDOW, find_period
from imr_fast.kernels.distances import relative_distances
from imr_fast.kernels.flags import NON_FINITE


def advance(batch: Batch, steps: int, class_axis: int) -> None:
    options = batch.options
    batch.begin_window()
    # Only the end of a trajectory is watched step by step, unless it may end anywhere.
    unwatched = options.depth - max(RESIDUAL_WINDOW, options.window) - batch.tracks[0].depth
    unwatched = 0 if options.stops or options.max_confidence else min(steps, max(0, unwatched))
    scores = [batch.score(unwatched)] if unwatched else []
    distances, changes = np.zeros((0, len(batch), 2)), np.zeros((0, len(batch)))
    if unwatched < steps:
        watched_scores, distances, changes = _watch(batch, steps - unwatched, class_axis)
        scores += watched_scores
    if options.early_stop:
        reserve_history(batch)
    batch.end_window()

    flags = torch.cat(scores)
    flags[-1] |= NON_FINITE * ~finite_rows(batch.read_mean()[0], batch.loop.state)
    tolerance = max(1e-4, 4 * torch.finfo(_watched(batch).dtype).eps)
    for row, (track, column) in enumerate(zip(batch.tracks, flags.T.cpu().numpy(), strict=True)):
        track.record(column, distances[:, row, 0], changes[:, row])
        track.period = find_period(distances[:, row, 1], tolerance)
        track.backends.add(batch.dynamics.backend)


def _watched(batch: Batch) -> Tensor:
    watched = batch.dynamics.watched(batch.loop.state)
    return watched.reshape(len(batch), -1).contiguous()


def _watch(
    batch: Batch, steps: int, class_axis: int
) -> tuple[list[Tensor], np.ndarray, np.ndarray]:
    options = batch.options
    anchor, before = _watched(batch).clone(), _watched(batch).clone()
    mean = WindowMean(batch) if options.early_stop and steps == options.window else None
    logits = (
        batch.last_logits().clone()
        if options.restarts > 1 and batch.loop.total is not None
        else None
    )
    scores, distances, changes = [], [], []
    for step in range(1, steps + 1):
        scores.append(batch.score(1))
        distances.append(
            relative_distances(_watched(batch), before, anchor, batch.dynamics.backend)
        )
        if mean is not None:
            # Weights that fade in and out average an oscillation far better than equal ones.
            mean.add(2 * math.sin(math.pi * step / (steps + 1)) ** 2 / (steps + 1))
        if options.restarts > 1:
            logits, earlier = batch.last_logits().clone(), logits
            change = (logits - (0 if earlier is None else earlier)).norm(dim=class_axis)
            changes.append(change.reshape(len(batch), -1).mean(1))
        if options.max_confidence:
            _keep_most_confident(batch)
    if mean is not None:
        mean.commit()
    changed = torch.stack(changes) if changes else torch.zeros(0, len(batch))
    return scores, torch.stack(distances).cpu().numpy(), changed.cpu().numpy()


def _keep_most_confident(batch: Batch) -> None:
    model: Any = batch.model
    logits, carried = batch.last_logits(), batch.carried
    confidence = model.confidence(logits, carried["x"])
    best = carried.get("confidence", confidence)
    better = per_example(confidence > best, logits).bool()
    carried["confident_logits"] = torch.where(
        better, logits, carried.get("confident_logits", logits)
    )
    carried["confidence"] = torch.maximum(confidence, best)
