"""Several heads on one trajectory: within its fused loop where that can score, or on a tape."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from imr_fast.core.devices import unread
from imr_fast.core.reasoner import Reasoner, device_of
from imr_fast.data.dataset import Part
from imr_fast.evaluation import lag
from imr_fast.evaluation.batch import Batch
from imr_fast.evaluation.ending import end_tracks
from imr_fast.evaluation.job import Job
from imr_fast.evaluation.tape import on_tape
from imr_fast.evaluation.track import Track
from imr_fast.evaluation.window import Window, advance_heads


def _advancing(jobs: Sequence[Job], batch: Batch) -> Callable[[int], list[Window]]:
    """From a number of updates to each job's next window."""
    options = jobs[0].options
    with unread():
        is_fused = batch.rule(jobs[0]) is not None
    # These look at the state, or at each head's logits, between two updates.
    if not is_fused or options.lyapunov or options.max_confidence or options.restarts > 1:
        return on_tape(jobs, batch)
    batch.heads = [job.model._head_weights() for job in jobs[1:]]  # type: ignore[attr-defined]
    tracks = [[Track(track.index, track.restart) for track in batch.tracks] for _ in jobs]
    return lambda steps: advance_heads(jobs, batch, steps, tracks)


def run_together(
    jobs: Sequence[Job],
    part: Part,
    tracks: Iterable[Track],
    size: int,
    reports: Sequence[Callable[[int], None]],
) -> Iterator[list[tuple[int, Track]]]:
    """As `run_tracks`, with the number of each track's job. None of the jobs stops early."""
    options, pending = jobs[0].options, iter(tracks)
    behind: lag.Lag[tuple[int, Track]] = lag.Lag(device_of(jobs[0].model))

    def read(windows: list[Window]) -> list[tuple[int, Track]]:
        found = []
        for number, window in enumerate(windows):
            going, ended = end_tracks(jobs[number], window)
            reports[number](going * window.steps + sum(options.depth - t.depth for t in ended))
            found += [(number, track) for track in ended]
        return found

    whole, odd = divmod(options.depth, options.window)
    while new := list(itertools.islice(pending, size)):
        advance_all = _advancing(jobs, Batch.start(jobs[0], part, new))
        for steps in [odd] * bool(odd) + [options.window] * whole:
            yield behind.put(functools.partial(read, advance_all(steps)))
    yield behind.catch_up()


def same_trajectory(model: Reasoner, other: Reasoner) -> bool:
    """Whether two models are known to differ in nothing but a head that the state never meets."""
    if type(model) is not type(other) or not hasattr(model, "_beside_head"):
        return False
    (facts, weights), (theirs, others) = model._beside_head(), other._beside_head()  # type: ignore[attr-defined]
    return (
        facts == theirs
        and weights.keys() == others.keys()
        and all(torch.equal(weight, others[name]) for name, weight in weights.items())
    )
