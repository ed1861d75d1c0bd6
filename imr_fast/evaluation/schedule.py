"""Keeping a batch full: the place of an example that ends goes to the next."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import torch

from imr_fast.core import trees
from imr_fast.core.reasoner import Reasoner, device_of
from imr_fast.data.dataset import Part
from imr_fast.engine.trajectory import Trajectory
from imr_fast.evaluation import lag
from imr_fast.evaluation.batch import Batch
from imr_fast.evaluation.ending import end_tracks
from imr_fast.evaluation.job import Job
from imr_fast.evaluation.track import Track
from imr_fast.evaluation.window import Window, advance
from imr_fast.kernels import cards


def batch_size(sample: Trajectory, kept: int = 0) -> int:
    """How many trajectories like `sample` to run at a time, with `kept` further states each."""
    state = 4 * sum(part.numel() for part in trees.tensors(sample.state))
    device = device_of(sample.model)
    if device.type == "cuda":
        # A state's activations, its copies and its history stay under 40 times its size.
        room = min(torch.cuda.mem_get_info(device)[0] // (40 + kept), 2**29)
        return max(1, min(1024, room // state))
    # More than fills the cache gains nothing on a CPU, and an interruption would lose more.
    threads = torch.get_num_threads()
    fitting = min(256 * threads, min(2**21 * threads, 2**30 // (1 + kept)) // state)
    return fitting // threads * threads or 1


def evened(model: Reasoner, size: int, tracks: int) -> int:
    """On a GPU, equal batches of at most `size`: a small last one would need its own check."""
    if not tracks or cards.card_of(device_of(model)) is None:
        return size
    return math.ceil(tracks / math.ceil(tracks / size))


def backend_for(job: Job, part: Part, size: int) -> str:
    """The backend that a full batch of this part gets."""
    tracks = [Track(index, 0) for index in range(min(size, len(part)))]
    trajectory = Batch.start(job, part, tracks).trajectory
    trajectory.advance(0)
    return trajectory.dynamics.backend


def run_tracks(
    job: Job, part: Part, tracks: Iterable[Track], size: int, report: Callable[[int], None]
) -> Iterator[list[Track]]:
    """Yield the tracks as they end. `report` hears of the updates that are done or saved."""
    options, pending, device = job.options, iter(tracks), device_of(job.model)
    behind: lag.Lag[Track] = lag.Lag(device)

    def read(window: Window) -> list[Track]:
        going, ended = end_tracks(job, window)
        report(going * window.steps + sum(options.depth - track.depth for track in ended))
        return ended

    def run_window(batch: Batch, steps: int) -> list[Track]:
        return behind.put(functools.partial(read, advance(job, batch, steps)))

    active: Batch | None = None
    waiting: Batch | None = None
    while True:
        rows, ready = (batch.going(job) if batch else [] for batch in (active, waiting))
        # Without stopping all tracks are at one depth, and a batch is replaced as a whole.
        room = size - len(rows) if options.stops or not rows else 0
        if room and not ready and (new := list(itertools.islice(pending, size))):
            # The odd updates come first, so that every later window is whole.
            active, waiting = active if rows else None, Batch.start(job, part, new)
            yield run_window(waiting, options.depth % options.window or options.window)
        elif room and waiting and ready and active and rows:
            count = lag.fitting_size(min(size, len(rows) + len(ready)), size, device)
            active = active.select(rows).join(waiting.select(ready[:room], count - len(rows)))
            waiting = waiting.select(ready[room:]) if ready[room:] else None
        elif ready and not rows:
            active, waiting = waiting, None
        elif active and rows:
            if (count := lag.fitting_size(len(rows), size, device)) < len(active):
                active = active.select(rows, count)
            yield run_window(active, options.window)
        else:
            yield behind.catch_up()
            return
