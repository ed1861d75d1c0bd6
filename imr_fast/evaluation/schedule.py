"""Keeping a batch full: the place of an example that ends goes to the next."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch.utils._pytree import tree_leaves

from imr_fast.data.dataset import DataSet, Part
from imr_fast.engine.reasoner import Reasoner
from imr_fast.errors import InputError
from imr_fast.evaluation.batch import Batch, device_of
from imr_fast.evaluation.ending import end_tracks
from imr_fast.evaluation.options import Options
from imr_fast.evaluation.track import Track
from imr_fast.evaluation.window import advance
from imr_fast.kernels import cards


def class_axis(data: DataSet) -> int:
    return 1 if data.kind == "image" else -1


def try_out(model: Reasoner, data: DataSet, part: Part, options: Options) -> Batch:
    """Run one example for one update, and refuse a model that does not fit the data."""
    if options.backend == "auto":  # it would check the kernels for a batch of one, for seconds
        options = dataclasses.replace(options, backend="reference")
    batch = Batch.start(model, options, part, [Track(0, 0)])
    x, target = batch.carried["x"], batch.carried["target"]
    try:
        with torch.no_grad():
            batch.begin_window()
            batch.loop.advance(1)
            logits = batch.last_logits()
            halt = batch.read_mean()[1]
        if data.classes not in (None, classes := logits.shape[class_axis(data)]):
            raise InputError(f"the model has {classes} classes, and the data {data.classes}")
        if (shape := model.predict(logits, x).shape) != target.shape:
            raise InputError(
                f"it predicts {tuple(shape[1:])}, and labels are {tuple(target.shape[1:])}"
            )
    except InputError as error:
        if str(error).startswith("backend"):
            raise
        raise InputError(
            f"{data.name}: the model does not fit this {data.kind} data: {error}"
        ) from error
    if options.halt and halt is None:
        raise InputError("halt needs a model with a halting head, such as EqR")
    if options.max_confidence and not hasattr(model, "confidence"):
        raise InputError("max_confidence needs a Deep Thinking model")
    return batch


def batch_size(sample: Batch) -> int:
    """How many trajectories like `sample` to run at a time."""
    state = 4 * sum(part.numel() for part in tree_leaves(sample.loop.state))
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


def backend_for(model: Reasoner, part: Part, options: Options, size: int) -> str:
    """The backend that a full batch of this part gets."""
    tracks = [Track(index, 0) for index in range(min(size, len(part)))]
    batch = Batch.start(model, options, part, tracks)
    batch.begin_window()
    return batch.dynamics.backend


def run_tracks(
    model: Reasoner,
    part: Part,
    tracks: Iterable[Track],
    options: Options,
    size: int,
    axis: int,
    report: Callable[[int], None],
) -> Iterator[Track]:
    """Yield each track as it ends. `report` hears of updates that are done or skipped."""
    pending = iter(tracks)

    def run_window(batch: Batch, steps: int) -> Iterator[Track]:
        advance(batch, steps, axis)
        report(steps * len(batch))
        for row in end_tracks(batch):
            report(options.depth - batch.tracks[row].depth)
            yield batch.tracks[row]

    def survivors(batch: Batch) -> Batch | None:
        rows = [row for row, track in enumerate(batch.tracks) if not track.answers]
        return batch if len(rows) == len(batch) else batch.select(rows) if rows else None

    active: Batch | None = None
    waiting: Batch | None = None
    while True:
        # Without stopping all tracks are at one depth, and a batch is replaced as a whole.
        room = size if active is None else size - len(active) if options.stops else 0
        if room and waiting is None and (new := list(itertools.islice(pending, size))):
            # The odd updates come first, so that every later window is whole.
            waiting = Batch.start(model, options, part, new)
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
