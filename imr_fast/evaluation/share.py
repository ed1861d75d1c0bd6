"""One process's share of the examples: running them, counting them and saving them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from imr_fast import distributed
from imr_fast.core.answers import Answers
from imr_fast.data.dataset import DataSet, Part
from imr_fast.evaluation import precision
from imr_fast.evaluation.describing import describe, examples_of, traits
from imr_fast.evaluation.groups import Groups
from imr_fast.evaluation.job import Job
from imr_fast.evaluation.progress import Progress
from imr_fast.evaluation.results import Results
from imr_fast.evaluation.schedule import evened, run_tracks
from imr_fast.evaluation.together import run_together
from imr_fast.evaluation.track import Track

Finished = list[list[Track]]  # for each example, its restarts


class Share:
    """Takes over what `store` holds, and its turn of the examples that are not yet done."""

    def __init__(
        self,
        job: Job,
        data: DataSet,
        left_out: set[int],
        groups: Groups,
        store: Progress | None,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        self.job, self._groups, options = job, groups, job.options
        self._store, self._progress = store, progress
        earlier = distributed.on_first(lambda: store.take_over(options) if store else Results())
        self.results = earlier if distributed.rank() == 0 else Results()
        remaining = sorted(set(range(len(data))) - left_out - {row.example for row in earlier.rows})
        self.mine = set(remaining[distributed.rank() :: distributed.world_size()])
        self._each = options.depth * options.restarts
        self._done = len(self.results.rows) * self._each
        self._total = self._done + len(self.mine) * self._each

    @property
    def progress(self) -> tuple[int, int]:
        return self._done, self._total

    def count(self, updates: int) -> None:
        self._done = min(self._total, self._done + updates)
        if self._progress:
            self._progress(self._done, self._total)

    def save(self) -> None:
        if self._store:
            self._store.save(self.results)

    def take(self, part: Part, first: int, finished: Finished) -> list[int]:
        """Returns the examples that overflowed. They have no row until float32 has had them."""
        can_rerun, kept, overflowed = precision.can_rerun(self.job.model), [], []
        for restarts in (each for each in finished if first + each[0].index in self.mine):
            self.results.backends.update(*(track.backends for track in restarts))
            if can_rerun and not all(track.finite for track in restarts):
                overflowed.append(restarts[0].index)
                self._total += self._each
            else:
                kept.append(restarts)
        self._keep(part, first, kept, self.job, rerun=False)
        return overflowed

    def rerun(self, part: Part, first: int, indices: list[int], size: int) -> None:
        options = dataclasses.replace(self.job.options, backend=precision.RERUN_BACKEND)
        with precision.in_float32(self.job.model) as wide:
            job = dataclasses.replace(self.job, model=wide, options=options)
            for (finished,) in _finish([job], part, indices, size, [self.count]):
                self._keep(part, first, finished, job, rerun=True)

    def _keep(self, part: Part, first: int, finished: Finished, job: Job, rerun: bool) -> None:
        if not finished:
            return
        indices = np.array([restarts[0].index for restarts in finished])
        examples = examples_of(Answers(job.task, *part.batch(indices)))
        tf32 = precision.rounds_to_tf32(job.model)
        for number, example, tracks in zip(
            (first + indices).tolist(), examples, finished, strict=True
        ):
            own = self._groups.of(number, *example.as_batch)
            if part.puzzles and part.puzzles.sets is not None:
                own = {"set": part.puzzles.sets[number - first]} | own
            groups = traits(example, part.size, own)
            row = describe(number, example, tracks, groups, job.stability_window)
            if job.election and tracks[0].ending:
                job.election.mark(row, example.x, tracks[0].ending.predictions)
            row.rerun_in_float32 = rerun
            self.results.add(row, tracks[0], example, tf32)
        if self._store:
            self._store.save_if_due(self.results)


def run_shares(shares: Sequence[Share], data: DataSet, sizes: list[int]) -> None:
    """Their models have one trajectory. `sizes` are the largest batches, for each part."""
    first = 0
    with contextlib.ExitStack() as stack:
        for share in shares:
            stack.callback(share.save)
        for part, size in zip(data.parts, sizes, strict=True):
            _run_part(shares, part, first, size)
            first += len(part)


def _run_part(shares: Sequence[Share], part: Part, first: int, size: int) -> None:
    jobs, counts = [share.job for share in shares], [share.count for share in shares]
    indices = [n for n in range(len(part)) if any(first + n in share.mine for share in shares)]
    if jobs[0].options.batch is None:
        size = evened(jobs[0].model, size, len(indices) * jobs[0].options.restarts)
    overflowed: list[list[int]] = [[] for _ in shares]
    for by_share in _finish(jobs, part, indices, size, counts):
        for share, again, finished in zip(shares, overflowed, by_share, strict=True):
            again += share.take(part, first, finished)
    for share, again in zip(shares, overflowed, strict=True):
        if again:
            share.rerun(part, first, sorted(again), max(1, size // 2))  # twice the bytes each


def _finish(
    jobs: list[Job],
    part: Part,
    indices: list[int],
    size: int,
    counts: Sequence[Callable[[int], None]],
) -> Iterator[list[Finished]]:
    """Yield each job's examples once all their restarts have ended."""
    restarts = jobs[0].options.restarts
    tracks = (Track(index, restart) for index in indices for restart in range(restarts))
    if jobs[1:] or jobs[0].options.lyapunov:
        running = run_together(jobs, part, tracks, size, counts)
    else:
        alone = run_tracks(jobs[0], part, tracks, size, counts[0])
        running = ([(0, track) for track in some] for some in alone)
    ended: dict[tuple[int, int], list[Track]] = {}
    for some in running:
        finished: list[Finished] = [[] for _ in jobs]
        for number, track in some:
            ended.setdefault(key := (number, track.index), []).append(track)
            if len(ended[key]) == restarts:
                finished[number].append(sorted(ended.pop(key), key=lambda track: track.restart))
        yield finished
