"""Ending trajectories, and completing the depths that a stopped one did not run."""

import numpy as np
import torch
from torch import Tensor

from imr_fast.evaluation.batch import Batch
from imr_fast.evaluation.settling import settled
from imr_fast.evaluation.track import Track
from imr_fast.kernels.flags import LAST_CHANGED, LAST_WRONG, MEAN_CHANGED, MEAN_WRONG, NON_FINITE


def end_tracks(batch: Batch) -> list[int]:
    """Complete the tracks that are done, and return their rows."""
    options, tracks = batch.options, batch.tracks
    if not options.stops and all(track.finite and track.depth < options.depth for track in tracks):
        return []
    mean, halt = batch.read_mean()
    last = batch.last_logits()
    halted = (halt > 0).tolist() if options.halt and halt is not None else [False] * len(batch)
    calm = settled(batch) if options.early_stop else [False] * len(batch)

    ended = []
    for row, track in enumerate(tracks):
        one = slice(row, row + 1)
        logits = {"mean": mean[one], "last": last[one]}
        if track.depth == options.depth:
            pass
        elif not track.finite:
            _hold(track, options.depth)
        elif halted[row]:
            track.stopped_by = "halt"
            _hold(track, options.depth)
        elif calm[row]:
            track.stopped_by = "settled"
            logits["mean"] = _extrapolate(batch, row, mean[one])
        else:
            continue
        if options.max_confidence:
            logits["max_confidence"] = batch.carried["confident_logits"][one]
        track.mean_logits = logits["mean"].to("cpu", copy=True)
        track.answers = {name: batch.predict(z, one)[0].cpu().numpy() for name, z in logits.items()}
        ended.append(row)
    return ended


def _hold(track: Track, depth: int) -> None:
    """Keep the newest answers to the end."""
    kept = track.flags[-1] & (MEAN_WRONG | LAST_WRONG | NON_FINITE)
    track.flags = np.append(track.flags, np.full(depth - track.depth, kept))


def _extrapolate(batch: Batch, row: int, mean: Tensor) -> Tensor:
    """Fill in the remaining flags, and return the mean logits at the full depth."""
    track, options, one = batch.tracks[row], batch.options, slice(row, row + 1)
    limit = batch.carried["logit_means"][0][one]

    def mean_at(depth: int) -> Tensor:
        return torch.lerp(limit, mean, track.depth / depth)

    # The last state is taken to repeat its newest whole periods.
    repeated = options.window - options.window % (track.period or 1)
    pattern = track.flags[-repeated:] & (LAST_WRONG | LAST_CHANGED)
    flags = np.append(track.flags, np.resize(pattern, options.depth - track.depth))

    # The mean moves along a line, and the logits with one prediction form a convex set. So a
    # span with the same prediction at both ends has it throughout, and others are halved.
    spans = [(track.depth, options.depth)]
    while spans:
        first, end = spans.pop()
        before, after = (batch.predict(mean_at(depth), one) for depth in (first, end))
        changed = not torch.equal(before, after)
        if changed and end > first + 1:
            spans += [(first, (first + end) // 2), ((first + end) // 2, end)]
        else:
            wrong = not torch.equal(after, batch.carried["target"][one])
            flags[first:end] |= MEAN_WRONG * wrong | MEAN_CHANGED * changed
    track.flags = flags
    return mean_at(options.depth)
