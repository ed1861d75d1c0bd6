"""One process's share of the examples: running them, counting them and saving them."""

import dataclasses
from collections.abc import Callable, Iterator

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
        self._job, self._data, self._groups, options = job, data, groups, job.options
        self._store, self._progress = store, progress
        earlier = distributed.on_first(lambda: store.take_over(options) if store else Results())
        self._results = earlier if distributed.rank() == 0 else Results()
        remaining = sorted(set(range(len(data))) - left_out - {row.example for row in earlier.rows})
        self._mine = remaining[distributed.rank() :: distributed.world_size()]
        self._each = options.depth * options.restarts
        self._done = len(self._results.rows) * self._each
        self._total = self._done + len(self._mine) * self._each

    def run(self, sizes: list[int]) -> Results:
        """`sizes` are the largest batches, for each part of the data."""
        first = 0
        try:
            for part, size in zip(self._data.parts, sizes, strict=True):
                self._run_part(part, first, size)
                first += len(part)
        finally:
            if self._store:
                self._store.save(self._results)
        return self._results

    def _run_part(self, part: Part, first: int, size: int) -> None:
        model, options, overflowed = self._job.model, self._job.options, []
        indices = [example - first for example in self._mine if 0 <= example - first < len(part)]
        if options.batch is None:
            size = evened(model, size, len(indices) * options.restarts)
        can_rerun, tf32 = precision.can_rerun(model), precision.rounds_to_tf32(model)
        for examples in self._finish(self._job, part, indices, size):
            kept = []
            for restarts in examples:
                self._results.backends.update(*(track.backends for track in restarts))
                if can_rerun and not all(track.finite for track in restarts):
                    # No row until float32 has had it, so a resumed evaluation runs it again.
                    overflowed.append(restarts[0].index)
                    self._total += self._each
                else:
                    kept.append(restarts)
            self._keep(part, first, kept, tf32=tf32, rerun=False)
        if not overflowed:
            return
        options = dataclasses.replace(options, backend=precision.RERUN_BACKEND)
        with precision.in_float32(model) as wide:
            tf32, size = precision.rounds_to_tf32(wide), max(1, size // 2)  # twice the bytes each
            job = dataclasses.replace(self._job, model=wide, options=options)
            for examples in self._finish(job, part, sorted(overflowed), size):
                self._keep(part, first, examples, tf32=tf32, rerun=True)

    def _finish(self, job: Job, part: Part, indices: list[int], size: int) -> Iterator[Finished]:
        """Yield the examples once all their restarts have ended."""
        options = job.options
        tracks = (Track(index, restart) for index in indices for restart in range(options.restarts))
        ended: dict[int, list[Track]] = {}
        for some in run_tracks(job, part, tracks, size, self._count):
            for track in some:
                ended.setdefault(track.index, []).append(track)
            whole = [index for index, own in ended.items() if len(own) == options.restarts]
            yield [sorted(ended.pop(index), key=lambda track: track.restart) for index in whole]

    def _count(self, updates: int) -> None:
        self._done += updates
        if self._progress:
            self._progress(self._done, self._total)

    def _keep(self, part: Part, first: int, finished: Finished, tf32: bool, rerun: bool) -> None:
        if not finished:
            return
        indices = np.array([restarts[0].index for restarts in finished])
        examples = examples_of(Answers(self._job.task, *part.batch(indices)))
        for number, example, tracks in zip(
            (first + indices).tolist(), examples, finished, strict=True
        ):
            groups = traits(example, part.size, self._groups.of(number, *example.as_batch))
            row = describe(number, example, tracks, groups, self._job.stability_window)
            row.rerun_in_float32 = rerun
            self._results.add(row, tracks[0], example, tf32)
        if self._store:
            self._store.save_if_due(self._results)
