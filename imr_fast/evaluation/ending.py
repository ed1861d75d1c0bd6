"""Ending trajectories, and completing the depths that a stopped one did not run."""

import functools

import numpy as np
import torch
from torch import Tensor

from imr_fast.core.flags import LAST_CHANGED, LAST_WRONG, MEAN_CHANGED, MEAN_WRONG, NON_FINITE
from imr_fast.core.state import by_example
from imr_fast.evaluation.batch import Batch
from imr_fast.evaluation.job import WRONG, Job
from imr_fast.evaluation.settling import settled
from imr_fast.evaluation.track import Ending, Track

KNOTS = 16  # depths at which an extrapolated loss or metric is computed, and not interpolated


def end_tracks(job: Job, batch: Batch) -> list[Track]:
    """Complete the tracks that are done, and return them."""
    options, tracks, trajectory = job.options, batch.tracks, batch.trajectory
    if not options.stops and all(track.finite and track.depth < options.depth for track in tracks):
        return []
    mean, halt = trajectory.mean()
    last, answers = trajectory.last_logits(), batch.answers(job)
    halted = (halt > 0).tolist() if options.halt and halt is not None else [False] * len(batch)
    calm = [False] * len(batch)
    if batch.history is not None:
        calm = settled(batch.history, answers, trajectory.depths, options)

    ended = []
    for row, track in enumerate(tracks):
        one = slice(row, row + 1)
        logits, stopped_by = {"mean": mean[one], "last": last[one]}, None
        if track.depth == options.depth:
            pass
        elif not track.finite:
            _hold(track, options.depth)
        elif track.depth <= job.burn_in or not (halted[row] or calm[row]):
            continue
        elif halted[row]:
            stopped_by = "halt"
            _hold(track, options.depth)
        else:
            stopped_by, logits["mean"] = "settled", _extrapolate(job, batch, row, mean[one])
        if batch.most_confident is not None:
            logits["max_confidence"] = batch.most_confident.logits[one]
        own = batch.answers(job, one)
        predictions = {name: own.predict(z).to("cpu", copy=True) for name, z in logits.items()}
        track.ending = Ending(stopped_by, logits["mean"].to("cpu", copy=True), predictions)
        ended.append(track)
    return ended


def _hold(track: Track, depth: int) -> None:
    """Keep the newest answers to the end."""
    kept, rest = track.flags[-1] & (MEAN_WRONG | LAST_WRONG | NON_FINITE), depth - track.depth
    track.extend(np.full(rest, kept), track.measures[-1:].repeat(rest, 0))


def _extrapolate(job: Job, batch: Batch, row: int, mean: Tensor) -> Tensor:
    """Fill in the remaining depths, and return the mean logits at the full depth."""
    assert batch.history is not None
    track, options, readout = batch.tracks[row], job.options, batch.trajectory.readout
    limit, answers = batch.history.logits[0][row : row + 1], batch.answers(job, [row])

    def mean_at(depth: int) -> Tensor:
        return torch.lerp(limit, mean, readout.terms(track.depth) / readout.terms(depth))

    @functools.cache
    def prediction_at(depth: int) -> Tensor:
        return answers.predict(mean_at(depth))

    # The mean moves along a line, and the logits with one prediction form a convex set. So a
    # span with the same prediction at both ends has it throughout, and others are halved.
    spans, changes = [(track.depth, options.depth)], []
    while spans:
        first, end = spans.pop()
        if answers.differences(prediction_at(first), prediction_at(end)):
            if end > first + 1:
                spans += [(first, (first + end) // 2), ((first + end) // 2, end)]
            else:
                changes.append(end)
    knots = np.geomspace(track.depth, options.depth, KNOTS).round().astype(int).tolist()
    knots = sorted({*knots, *changes, *(end - 1 for end in changes)})
    at_knots = []
    for start in range(0, len(knots), KNOTS):
        logits = torch.cat([mean_at(depth) for depth in knots[start : start + KNOTS]])
        at_knots.append(job.measure(batch.answers(job, [row] * len(logits)), logits)[1])
    depths = np.arange(track.depth + 1, options.depth + 1)

    # The last state is taken to repeat its newest whole periods.
    repeated = options.window - options.window % (track.period or 1)
    again = np.arange(len(depths)) % repeated - repeated
    flags, measures = track.flags[again] & (LAST_WRONG | LAST_CHANGED), track.measures[again]
    for place, values in enumerate(by_example(torch.cat(at_knots)).T.cpu().numpy()):
        measures[:, place, 0] = np.interp(depths, knots, values)
    mean_flags = MEAN_WRONG * (measures[:, WRONG, 0] > 0) | MEAN_CHANGED * np.isin(depths, changes)
    track.extend(flags | mean_flags, measures)
    return mean_at(options.depth)
