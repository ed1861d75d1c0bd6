"""The one driver of evaluating, predicting and solving, and the evaluation that runs on it.

`drive` keeps a batch of trajectories full, and reads results while the device works on. A
`Workload` says how to start and advance them. That of an evaluation has a `BatchScorer` compute
each window, and hands it to a `Collector` for each head.
"""

import abc
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from imr_fast.core.model import Reasoner, device_of
from imr_fast.core.noise import host_seeds, reseed
from imr_fast.core.tensors import (
    join_rows,
    record_event,
    select_rows,
    tensors_in,
    to_device,
    upload,
)
from imr_fast.engine.trajectory import Trajectory
from imr_fast.errors import naming
from imr_fast.evaluation.collector import Collector, Segment
from imr_fast.evaluation.job import Job
from imr_fast.evaluation.preflight import check_values
from imr_fast.evaluation.scoring import BatchScorer, Carried, Window
from imr_fast.kernels import registry

T = TypeVar("T")
FILLER = -1  # the number of a row that only fills a batch's shape

# glibc keeps up to twice as much free memory as the largest block that was freed, of at most 32 MB.
# After one such block, a batch that needs under 64 MB reuses the pages of the batch before.
LARGEST_HEAP_BLOCK = 2**25 - 2**16
MOST_SHALLOW_BYTES = 10 * 2**20  # of a batch's state, which is a fifth of its memory


@dataclass
class Batch:
    """Trajectories in flight.

    Attributes:
        numbers: Each row's number among the workload's trajectories, or FILLER.
        carried: Any tree of tensors with a row for each, which is rearranged with them.
    """

    numbers: np.ndarray
    trajectory: Trajectory
    carried: Any = None

    def __len__(self) -> int:
        return len(self.numbers)

    def select(self, rows: np.ndarray, size: int = 0) -> "Batch":
        """Return the batch of those rows, filled up to `size`."""
        fillers = max(0, size - len(rows))
        if not fillers and len(rows) == len(self):
            return self
        numbers = np.pad(self.numbers[rows], (0, fillers), constant_values=FILLER)
        rows = np.pad(rows, (0, fillers), mode="edge")
        on_device = upload(rows, tensors_in(self.trajectory.x)[0].device)
        return Batch(numbers, self.trajectory.select(rows), select_rows(self.carried, on_device))

    def join(self, other: "Batch") -> "Batch":
        """Return this batch's rows followed by the other's."""
        return Batch(
            np.concatenate([self.numbers, other.numbers]),
            Trajectory.join([self.trajectory, other.trajectory]),
            join_rows([self.carried, other.carried]),
        )


class Workload(abc.ABC, Generic[T]):
    """Trajectories, numbered from 0, that `drive` takes to a depth or until they end.

    Attributes:
        ended: For each trajectory, whether it needs no more updates. A reader sets it.
        shrinks: Whether the rows that have ended may be dropped from a batch.
        refills: Whether their places go to new trajectories. Rows then differ in depth, so all
            stretches after the first must be equal, and must end exactly at the full depth.
    """

    shrinks = True
    refills = False

    def __init__(self, count: int, depth: int) -> None:
        self.depth = depth
        self.ended = np.zeros(count, bool)

    @abc.abstractmethod
    def start(self, numbers: np.ndarray) -> Batch:
        """Return those trajectories at depth 0."""

    def steps_after(self, reached: int) -> int:
        """Return the length of the stretch that begins at a depth: by default, all that is left."""
        return self.depth - reached

    @abc.abstractmethod
    def advance(self, batch: Batch, steps: int) -> Callable[[], T]:
        """Queue the updates, and return a reader of their results.

        On a GPU it is called after the next stretch has been queued, so it may use only tensors
        that no later work writes to.
        """

    def running(self, batch: Batch | None) -> np.ndarray:
        """Return the rows that need more updates, as far as the host knows."""
        if batch is None:
            return np.zeros(0, np.int64)
        has_ended = (batch.numbers == FILLER) | self.ended[batch.numbers]
        return np.flatnonzero(~has_ended & (batch.trajectory.depths < self.depth))


def drive(workload: Workload[T], size: int, device: torch.device) -> Iterator[T]:
    """Run all of a workload in batches of at most `size`, and yield what its readers return."""
    # Results are read one stretch late, so that a GPU has the next one to work on meanwhile.
    unread: list[tuple[Callable[[], T], torch.cuda.Event | None]] = []
    lag = 1 if runs_ahead(device) else 0
    count = len(workload.ended)
    if device.type == "cpu" and count > 8 * size:
        torch.empty(LARGEST_HEAP_BLOCK, dtype=torch.uint8)  # never touched, and freed at once
    started = 0
    active: Batch | None = None
    waiting: Batch | None = None  # new trajectories after their first stretch
    while True:
        if len(unread) > lag:
            yield _read_after(*unread.pop(0), device)
        rows = workload.running(active)
        ready = workload.running(waiting)
        if not len(rows):
            active = None
        if not len(ready):
            waiting = None
        # Random updates follow from one depth for all rows of a batch.
        takes_more = active is None or (workload.refills and not active.trajectory.draws)
        room = size - len(rows) if takes_more else 0

        if room and waiting is None and started < count:
            waiting = workload.start(np.arange(started, min(count, started + size)))
            started += size
            steps = workload.steps_after(0)
            unread.append((workload.advance(waiting, steps), record_event(device)))
        elif active is None and waiting is None:
            break
        elif active is None:
            active, waiting = waiting, None
        elif room and waiting is not None:
            total = shrunk_size(min(size, len(rows) + len(ready)), size, device)
            active = active.select(rows).join(waiting.select(ready[:room], total - len(rows)))
            waiting = waiting.select(ready[room:]) if len(ready) > room else None
        else:
            smaller = shrunk_size(len(rows), size, device)
            if workload.shrinks and smaller < len(active):
                active = active.select(rows, smaller)
            steps = workload.steps_after(int(active.trajectory.depths.max()))
            unread.append((workload.advance(active, steps), record_event(device)))
    for read, event in unread:
        yield _read_after(read, event, device)


def runs_ahead(device: torch.device) -> bool:
    """Tell whether the device works on while the host reads. Tests put a stand-in here."""
    return device.type == "cuda"


def shrunk_size(rows: int, full: int, device: torch.device) -> int:
    """Size a batch for `rows`. A GPU's shrinks by halves, since each shape costs its own graphs."""
    if not runs_ahead(device):
        return rows
    while full > 1 and math.ceil(full / 2) >= rows:
        full = math.ceil(full / 2)
    return full


@functools.cache
def _reading_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def _read_after(read: Callable[[], T], event: torch.cuda.Event | None, device: torch.device) -> T:
    """Call a reader, which waits for the work up to `event`, and for none that was queued later."""
    if event is None:
        return read()
    stream = _reading_stream(device)
    stream.wait_event(event)
    try:
        with torch.cuda.stream(stream):
            return read()
    finally:
        stream.synchronize()  # before the other stream gets the results' memory back


def batch_size(
    sample: Trajectory, extra_states: int = 0, *, depth: int = 512, whole_logits: bool = True
) -> int:
    """Choose how many trajectories to run at once.

    Args:
        sample: One example after an update.
        extra_states: What each trajectory keeps beyond the usual, in multiples of its state.
        depth: The updates that each will take.
        whole_logits: False if logits are made in pieces, so that their size does not matter.
    """
    values = sum(part.numel() for part in tensors_in(sample.state))
    if whole_logits:
        values = max(values, sample.last_logits().numel())
    each = 4 * values
    device = device_of(sample.model)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # or what training left in it would pass for a full card
        # A state's activations, its copies and its history stay under 40 times its size.
        room = min(torch.cuda.mem_get_info(device)[0] // (40 + extra_states), 2**29)
        return max(1, min(1024, room // each))
    # More than fills the cache gains nothing on a CPU, and an interruption would lose more.
    threads = torch.get_num_threads()
    size = min(256 * threads, 2**21 * threads // each)
    # But a batch's start and end cost the host milliseconds, which a few updates would not hide.
    size = max(size, min(1024 * threads // depth, MOST_SHALLOW_BYTES // each))
    size = min(size, 2**30 // (1 + extra_states) // each)
    return max(1, size // threads * threads)


def even_batches(model: Reasoner, size: int, count: int) -> int:
    """On a GPU, lower `size` until all batches are equal: a small one would need its own check."""
    if not count or registry.gpu_of(device_of(model)) is None:
        return size
    return math.ceil(count / math.ceil(count / size))


def start_trajectory(
    model: Reasoner, x: Any, seeds: Tensor, *, backend: str, burn_in: int = 0, noise: float = 0.0
) -> Trajectory:
    """Check inputs that are still on the host, and return their trajectory on the device."""
    with naming("the data"):
        check_values(model, x)
    x, seeds = to_device((x, seeds), device_of(model))
    return Trajectory(model, x, seeds=seeds, backend=backend, burn_in=burn_in, noise=noise)


def start_examples(job: Job, x: Any, indices: Any, restarts: Any = 0) -> Trajectory:
    """Start a part's examples, whose seeds follow from their indices and restarts alone.

    Call it within `seeded`: it also sets the global streams, for what a step draws by itself.
    """
    options = job.options
    seeds = host_seeds(options.seed, indices, restarts, 0)
    reseed(int(seeds[0]), job.device)
    return start_trajectory(
        job.model,
        x,
        torch.from_numpy(seeds),
        backend=options.backend,
        burn_in=job.burn_in,
        noise=options.noise,
    )


class EvaluationWorkload(Workload[None]):
    """The evaluation of a segment, for one head or for many on one trajectory.

    Trajectory n is restart n % restarts of the segment's example n // restarts.
    """

    def __init__(self, collectors: Sequence[Collector], segment: Segment) -> None:
        self._collectors = collectors
        self._jobs = [collector.job for collector in collectors]
        self._segment = segment
        self._scorer: BatchScorer | None = None
        options = self._options = self._jobs[0].options
        super().__init__(len(segment.indices) * options.restarts, options.depth)
        # These keep something for each row that `Carried` does not hold.
        keeps_rows = options.lyapunov or options.max_confidence or len(options.score_depths)
        self.shrinks = len(collectors) == 1 and not keeps_rows
        # A curve that examples share takes one depth at a time.
        self.refills = options.stops and collectors[0].keeps_each_curve

    def start(self, numbers: np.ndarray) -> Batch:
        self._scorer = None
        places, restarts = np.divmod(numbers, self._options.restarts)
        for collector in self._collectors:
            collector.begin(places[restarts == 0])
        indices = self._segment.indices[places]
        x, target = self._segment.part.batch(indices, self._segment.length)
        trajectory = start_examples(self._jobs[0], x, indices, restarts)
        return Batch(numbers, trajectory, Carried(upload(target, self._jobs[0].device)))

    def steps_after(self, reached: int) -> int:
        """The odd updates come first, so that the last window is whole."""
        window = self._options.window
        return (self.depth - reached) % window or window

    def advance(self, batch: Batch, steps: int) -> Callable[[], None]:
        if self._scorer is None or self._scorer.trajectory is not batch.trajectory:
            self._scorer = None  # to free the earlier batch first
            self._scorer = BatchScorer(self._jobs, batch.trajectory, batch.carried)
        return functools.partial(self._read, batch.numbers, self._scorer.advance(steps))

    def _read(self, numbers: np.ndarray, window: Window) -> None:
        for collector, of_head in zip(self._collectors, window.read(), strict=True):
            collector.take(numbers, of_head)
        numbers = numbers[numbers != FILLER]
        self.ended[numbers] = np.all([each.ended[numbers] for each in self._collectors], axis=0)
