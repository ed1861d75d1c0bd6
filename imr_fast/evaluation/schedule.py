"""Keeping a batch full: the place of an example that ends goes to the next."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import torch

from imr_fast.core import trees
from imr_fast.core.reasoner import Reasoner, device_of
from imr_fast.data.dataset import Part
from imr_fast.engine.trajectory import Trajectory
from imr_fast.evaluation.batch import Batch
from imr_fast.evaluation.ending import end_tracks
from imr_fast.evaluation.job import Job
from imr_fast.evaluation.track import Track
from imr_fast.evaluation.window import advance
from imr_fast.kernels import cards


def batch_size(sample: Trajectory) -> int:
    """How many trajectories like `sample` to run at a time."""
    state = 4 * sum(part.numel() for part in trees.tensors(sample.state))
    device = device_of(sample.model)
    if device.type == "cuda":
        # A state's activations, its copies and its history stay under 40 times its size.
        room = min(torch.cuda.mem_get_info(device)[0] // 40, 2**29)
        return max(1, min(1024, room // state))
    # More than fills the cache gains nothing on a CPU, and an interruption would lose more.
    threads = torch.get_num_threads()
    fitting = min(256 * threads, 2**21 * threads // state)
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
) -> Iterator[Track]:
    """Yield each track when it has ended. `report` hears of the updates that are done or saved."""
    options, pending = job.options, iter(tracks)

    def run_window(batch: Batch, steps: int) -> Iterator[Track]:
        advance(job, batch, steps)
        report(steps * len(batch))
        for track in end_tracks(job, batch):
            report(options.depth - track.depth)
            yield track

    def survivors(batch: Batch) -> Batch | None:
        rows = [row for row, track in enumerate(batch.tracks) if track.ending is None]
        return batch if len(rows) == len(batch) else batch.select(rows) if rows else None

    active: Batch | None = None
    waiting: Batch | None = None
    while True:
        # Without stopping all tracks are at one depth, and a batch is replaced as a whole.
        room = size if active is None else size - len(active) if options.stops else 0
        if room and waiting is None and (new := list(itertools.islice(pending, size))):
            # The odd updates come first, so that every later window is whole.
            waiting = Batch.start(job, part, new)
            yield from run_window(waiting, options.depth % options.window or options.window)
            waiting = survivors(waiting)
        elif room and waiting is not None:
            rows = list(range(len(waiting)))
            entering = waiting.select(rows[:room]) if rows[room:] else waiting
            active = entering if active is None else active.join(entering)
            waiting = waiting.select(rows[room:]) if rows[room:] else None
        elif active is not None:
            yield from run_window(active, options.window)
            active = survivors(active)
        else:
            return
