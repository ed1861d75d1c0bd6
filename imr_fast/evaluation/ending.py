"""Reading a window's figures, and ending the trajectories that are done."""

import numpy as np

from imr_fast.core import trees
from imr_fast.core.devices import upload
from imr_fast.core.flags import LAST_WRONG, MEAN_WRONG, NON_FINITE
from imr_fast.evaluation.extrapolating import Extrapolation
from imr_fast.evaluation.job import Job
from imr_fast.evaluation.track import Ending, Track
from imr_fast.evaluation.window import Window


def _read(window: Window) -> dict[str, np.ndarray]:
    figures = {name: values.astype(np.float32, "C") for name, values in window.block.read().items()}
    flags = figures["flags"].astype(np.uint8)
    # Once non-finite, always so: a ReLU or a tanh can hide an overflow again.
    return figures | {"flags": flags | np.maximum.accumulate(flags & NON_FINITE, 1)}


def end_tracks(job: Job, window: Window) -> tuple[int, list[Track]]:
    """How many tracks were still going, and those that are complete now."""
    figures, depth, no = _read(window), job.options.depth, np.zeros((len(window.tracks), 1))
    broken = (figures["flags"][:, -1] & NON_FINITE).tolist()
    halted, calm = (figures.get(name, no)[:, 0].tolist() for name in ("halted", "settled"))
    going = [(row, track) for row, track in enumerate(window.tracks) if track.ending is None]
    reasons: dict[int, str | None] = {}  # by row
    burn_in = job.burn_in
    for row, track in going:
        track.record(figures, row, window.steps, window.backend)
        if track.depth == depth or broken[row]:
            reasons[row] = None
        elif track.depth > burn_in and (halted[row] or calm[row]):
            reasons[row] = "halt" if halted[row] else "settled"
    ended = [window.tracks[row] for row in reasons]
    for track, reason in zip(ended, reasons.values(), strict=True):
        track.close(window.returns_within)
        track.ending = Ending(reason, None, {})
        if reason != "settled" and track.depth < depth:
            _hold(track, depth)
    if reasons and window.logits:
        _add_answers(job, window, reasons)
    return len(going), ended


def _hold(track: Track, depth: int) -> None:
    """Keep the newest answers to the end."""
    kept, rest = track.flags[-1] & (MEAN_WRONG | LAST_WRONG | NON_FINITE), depth - track.depth
    track.extend(np.full(rest, kept), track.measures[-1:].repeat(rest, 0))


def _add_answers(job: Job, window: Window, reasons: dict[int, str | None]) -> None:
    device = window.answers.target.device
    rows = upload(np.array(list(reasons)), device)
    answers, logits = window.answers.select(rows), trees.select(window.logits, rows)
    tracks = [window.tracks[row] for row in reasons]
    if calm := [place for place, reason in enumerate(reasons.values()) if reason == "settled"]:
        assert window.limit is not None
        places = upload(np.array(calm), device)
        ends = logits["mean"][places], window.limit[rows[places]]
        rest = Extrapolation(job, [tracks[place] for place in calm], answers.select(places), *ends)
        logits["mean"][places] = rest.complete()
    predictions = {name: answers.predict(z).cpu().split(1) for name, z in logits.items()}
    means = logits["mean"].cpu().split(1) if job.options.restarts > 1 else [None] * len(tracks)
    for place, (track, reason) in enumerate(zip(tracks, reasons.values(), strict=True)):
        own = {name: each[place] for name, each in predictions.items()}
        track.ending = Ending(reason, means[place], own)
