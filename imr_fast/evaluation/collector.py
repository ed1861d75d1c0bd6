"""The host's side of an evaluation: from windows of scores to finished rows and curves."""

import collections
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np
from torch import Tensor

from imr_fast import tasks
from imr_fast.core.loop import LAST_CHANGED, MEAN_CHANGED, NON_FINITE
from imr_fast.core.task import LabelledBatch, Task
from imr_fast.core.tensors import by_example, join_rows, map_tensors, select_rows, upload
from imr_fast.data.dataset import Part
from imr_fast.evaluation.early_stop import Extrapolation
from imr_fast.evaluation.job import FIRST_METRIC, WRONG, Job, can_rerun, rounds_to_tf32
from imr_fast.evaluation.metrics import (
    CURVES,
    HALTED,
    SETTLED,
    Election,
    Groups,
    Outcomes,
    as_json,
    curve_terms,
    describe,
)
from imr_fast.evaluation.resume import RERUN, Shard, Value
from imr_fast.evaluation.scoring import (
    CONVERGENCE_WINDOW,
    RESIDUAL_WINDOW,
    Answers,
    HeadWindow,
    Readings,
)
from imr_fast.reports.report import Row

MOST_OWN_CURVE_POINTS = 2**23  # examples × depths of a batch, up to which each may have its curve

# Finished examples wait for either, since describing a few costs as much as describing many.
EXAMPLES_IN_A_FLUSH = 1024
SECONDS_BETWEEN_FLUSHES = 0.5


@dataclass(frozen=True)
class Segment:
    """Examples of one part that can share a batch.

    Attributes:
        first: The number of the part's first example in the whole data.
        indices: The examples' places in the part.
        length: What sequences of different lengths are padded to.
    """

    part: Part
    first: int
    indices: np.ndarray
    length: int | None = None

    def unpadded(
        self, task: Task, places: np.ndarray
    ) -> Iterator[tuple[np.ndarray, LabelledBatch]]:
        """Yield some of the examples on the CPU, in batches that need no padding."""
        lengths = np.zeros_like(places)
        if self.part.lengths is not None:
            lengths = self.part.lengths[self.indices[places]]
        for length in np.unique(lengths).tolist():
            some = places[lengths == length]
            yield some, LabelledBatch(task, *self.part.batch(self.indices[some], length))


@dataclass
class _Bucket:
    """Examples in flight that began together and count in the same groups, and so share a curve."""

    groups: dict[str, Value]
    sums: np.ndarray  # as in Results
    places: list[int]


class Collector:
    """Follows one head's trajectories on the host, and hands finished examples to its shard.

    Nothing is kept for each example at each depth: a window's scores go straight into the sums of
    `_Bucket`s. But an example may turn out not to belong in its bucket, because it overflows
    float16, or because its regime is not that of the others. The bucket's examples then run again.
    To spare that, each example gets a bucket of its own while that takes little memory.

    Args:
        need: FIRST_RUN or RERUN. Examples that need anything else of this shard are ignored.
        size: The most trajectories in a batch.
    """

    def __init__(
        self,
        job: Job,
        shard: Shard,
        groups: Groups,
        election: Election | None,
        segment: Segment,
        need: int,
        size: int,
    ) -> None:
        self.job = job
        self._shard = shard
        self._groups = groups
        self._election = election
        self._segment = segment
        self._examples = segment.first + segment.indices
        self._is_rerun = need == RERUN
        self._can_rerun = can_rerun(job.model)
        self._tf32 = rounds_to_tf32(job.model)
        options = job.options
        self._restarts = options.restarts
        may_part = options.stops or options.lyapunov or self._can_rerun
        self.keeps_each_curve = may_part and size * options.depth <= MOST_OWN_CURVE_POINTS

        count = len(self._examples)
        self.ended = (shard.needs[self._examples] != need).repeat(options.restarts)
        self._outcomes = Outcomes(len(self.ended), int(job.is_scored.argmax()))
        self._cells = np.zeros(count, np.int64)
        self._weights = np.zeros(count, np.float32)
        # A bucket goes by the place of its first example.
        self._buckets: dict[int, _Bucket] = {}
        self._bucket_of = np.zeros(count, np.int64)
        self._running_in = np.zeros(count, np.int64)  # by bucket, its trajectories
        self._answers: list[tuple[np.ndarray, Answers]] = []  # of those that wait for their bucket
        self._closed: list[int] = []  # the places whose buckets have no trajectory left
        self._next_flush = 0.0

    def begin(self, places: np.ndarray) -> None:
        """Put examples that are about to start into buckets."""
        places = places[~self.ended[places * self._restarts]]
        shape = len(CURVES) + len(self.job.metrics), 3, self.job.options.depth
        dtype = np.float32 if self.keeps_each_curve else np.float64
        members = collections.defaultdict(list)
        for some, labelled in self._segment.unpadded(self.job.task, places):
            self._cells[some] = by_example(labelled.scored).sum(1).numpy()
            self._weights[some] = labelled.weight.numpy()
            columns = self._groups_of(some, labelled)
            seen = map(self._shard.regimes_seen.get, self._examples[some].tolist())
            apart = some.tolist() if self.keeps_each_curve else seen
            keys = zip(apart, itertools.repeat(tuple(columns)), *columns.values())
            for place, key in zip(some.tolist(), keys, strict=True):
                members[key].append(place)
        for (_, names, *values), own in members.items():
            groups = {name: v for name, v in zip(names, values, strict=True) if v is not None}
            self._buckets[own[0]] = _Bucket(groups, np.zeros(shape, dtype), own)
            self._bucket_of[own] = own[0]
            self._running_in[own[0]] = len(own) * self._restarts

    def _groups_of(self, places: np.ndarray, labelled: LabelledBatch) -> dict[str, list[Value]]:
        """Return the task's groups, overruled by the data's, and those by the user's."""
        part = self._segment.part
        traits = tasks.traits(self.job.task, labelled.x, labelled.target)
        columns = {str(name): as_json(values) for name, values in traits.items()}
        if part.size is not None:
            columns["size"] = [part.size] * len(places)
        if part.puzzles and part.puzzles.sets is not None:
            columns["set"] = as_json(part.puzzles.sets[self._segment.indices[places]])
        return columns | self._groups.of(self._examples[places], labelled.x, labelled.target)

    def take(self, numbers: np.ndarray, window: HeadWindow) -> None:
        """Take in a window of the batch whose rows hold the trajectories `numbers`, or -1."""
        rows = np.flatnonzero((numbers >= 0) & ~self.ended[numbers])
        if len(rows):
            self._follow(numbers[rows], rows, window)
        if len(self._closed) >= EXAMPLES_IN_A_FLUSH or time.monotonic() >= self._next_flush:
            self.flush()

    def _follow(self, numbers: np.ndarray, rows: np.ndarray, window: HeadWindow) -> None:
        """Count the scores of the trajectories in those rows, and end the ones that are done."""
        job, outcomes, readings = self.job, self._outcomes, window.readings
        depth = job.options.depth
        before = outcomes.updates[numbers]
        reached = before + window.steps
        outcomes.updates[numbers] = reached
        if not self._is_rerun:
            self._shard.results.backends.add(window.backend)

        halted_at = np.zeros_like(reached)
        if readings.halted_at is not None:
            halted_at = readings.halted_at[rows].astype(np.int64)
        counted = np.where(halted_at, halted_at - before, window.steps)  # updates of this window
        flags, measures = _scores_of(job, window, rows, int(before[0]), counted)
        self._record(numbers, before, flags, measures)

        finite = flags[-1] & NON_FINITE == 0
        halted = finite & (halted_at > 0)
        settled = np.zeros_like(finite)
        if readings.settled is not None:
            is_between = (job.burn_in < reached) & (reached < depth)
            settled = (readings.settled[rows] > 0) & is_between & finite & ~halted
        ends = ~finite | halted | settled | (reached == depth)
        self._shard.count(len(rows) * window.steps + int((depth - reached[ends]).sum()))
        if not ends.any():
            return

        self.ended[numbers[ends]] = True
        outcomes.finite[numbers] = finite
        outcomes.stopped_by[numbers] = np.select([halted, settled], [HALTED, SETTLED], 0)
        outcomes.stopped_at[numbers] = np.select([halted, settled], [halted_at, reached], 0)
        for row in np.flatnonzero((~finite | halted) & (reached < depth)):
            self._hold(numbers[row], flags[-1, row], measures[-1, row])
        done = ends & finite
        if done.any():
            self._note_dynamics(numbers[done], rows[done], window.steps - counted[done], readings)
            if settled.any():
                last_scores = flags[:, settled], measures[:, settled]
                self._extrapolate(numbers[settled], rows[settled], window, *last_scores)
            self._keep_answers(numbers[done], rows[done], window)
        self._close_buckets(numbers[ends])

    def _record(
        self, numbers: np.ndarray, before: np.ndarray, flags: np.ndarray, measures: np.ndarray
    ) -> None:
        """Count the scores of the depths after `before`. Their axes begin (depths, numbers)."""
        steps = len(flags)
        outcomes = self._outcomes
        outcomes.wrong_cells[numbers] = measures[-1, :, WRONG]
        for readout, bit in enumerate((MEAN_CHANGED, LAST_CHANGED)):
            changed = flags[::-1] & bit > 0
            moved = changed.any(0)
            last_change = before + steps - changed.argmax(0)
            outcomes.settled_at[numbers[moved], readout] = last_change[moved]

        rows = np.flatnonzero(numbers % self._restarts == 0)  # only the first restart has curves
        rows = rows[self._bucket_of[numbers[rows] // self._restarts].argsort(kind="stable")]
        places = numbers[rows] // self._restarts
        finite = flags[:, rows] & NON_FINITE == 0
        terms = curve_terms(measures[:, rows], finite, self._cells[places], self._weights[places])
        firsts, starts = np.unique(self._bucket_of[places], return_index=True)
        if len(firsts) < len(rows):
            terms = np.add.reduceat(terms, starts)
        for first, begin, sums in zip(firsts.tolist(), before[rows[starts]], terms, strict=True):
            self._buckets[first].sums[..., begin : begin + steps] += sums

    def _record_tail(self, number: int, flags: np.ndarray, measures: np.ndarray) -> None:
        """Count one trajectory's scores at the depths that it did not run."""
        numbers = np.array([number])
        self._record(numbers, self._outcomes.updates[numbers], flags[:, None], measures[:, None])

    def _hold(self, number: int, flags: np.ndarray, measures: np.ndarray) -> None:
        """Keep one trajectory's newest scores up to the full depth."""
        left = self.job.options.depth - self._outcomes.updates[number]
        held = np.broadcast_to(measures, (left, *measures.shape))
        self._record_tail(number, np.full(left, flags & NON_FINITE), held)

    def _note_dynamics(
        self, numbers: np.ndarray, rows: np.ndarray, ignored: np.ndarray, readings: Readings
    ) -> None:
        """Note how trajectories moved at their end, which was `ignored` updates ago."""

        def newest(values: np.ndarray, count: int) -> np.ndarray:
            return values[-1 - ignored - np.arange(count)[:, None], rows]

        outcomes = self._outcomes
        outcomes.residual[numbers] = newest(readings.residuals, RESIDUAL_WINDOW).max(0)
        seen = len(readings.returns) - ignored
        is_after_end = np.arange(len(readings.returns))[:, None] >= seen
        returns = (readings.returns[:, rows] > 0) | is_after_end
        period = np.zeros(len(rows), int)
        for length in np.flatnonzero(returns.any(1))[::-1] + 1:  # so that the shortest stays
            period[returns[length - 1 :: length].all(0)] = length
        outcomes.period[numbers] = np.where(period <= seen, period, 0)
        if readings.changes is not None:
            outcomes.logit_change[numbers] = newest(readings.changes, CONVERGENCE_WINDOW).mean(0)
        if readings.lyapunov is not None:
            outcomes.lyapunov[numbers] = readings.lyapunov[rows]
            outcomes.regime[numbers] = readings.regime[rows]

    def _extrapolate(
        self,
        numbers: np.ndarray,
        rows: np.ndarray,
        window: HeadWindow,
        flags: np.ndarray,
        measures: np.ndarray,
    ) -> None:
        """Complete settled trajectories' curves, and put their final answers into the window."""
        answers = cast(Answers, window.answers)
        on_device = upload(rows, self.job.device)
        labelled = window.labelled.select(on_device)
        mean, limit = (answers.logits[name][on_device] for name in ("mean", "limit"))
        rest = Extrapolation(self.job, labelled, self._outcomes.updates[numbers], mean, limit)
        tails = rest.tails(flags, measures, self._outcomes.period[numbers])
        for number, tail in zip(numbers, tails, strict=True):
            self._record_tail(number, *tail)
        logits = rest.final_logits()
        answers.logits["mean"][on_device] = logits
        answers.predictions["mean"][on_device] = labelled.predict(logits)

    def _keep_answers(self, numbers: np.ndarray, rows: np.ndarray, window: HeadWindow) -> None:
        """Copy to the host what `describe` needs of those rows' answers."""
        answers = cast(Answers, window.answers)
        pooled = [self.job.readout] if self._restarts > 1 else []
        answers = Answers(answers.predictions, {name: answers.logits[name] for name in pooled})
        if len(rows) < len(window.labelled.target):
            answers = select_rows(answers, upload(rows, self.job.device))
        self._answers.append((numbers, map_tensors(Tensor.cpu, answers)))

    def _close_buckets(self, ended: np.ndarray) -> None:
        """Note the buckets in which these trajectories were the last to run."""
        firsts = self._bucket_of[ended // self._restarts]
        np.subtract.at(self._running_in, firsts, 1)
        for first in np.unique(firsts[self._running_in[firsts] == 0]).tolist():
            self._closed += self._buckets[first].places

    def flush(self) -> None:
        """Hand the examples of all closed buckets to the shard."""
        self._next_flush = time.monotonic() + SECONDS_BETWEEN_FLUSHES
        if not self._closed:
            return
        places = np.sort(self._closed)
        self._closed = []
        firsts = np.unique(self._bucket_of[places]).tolist()
        buckets = {first: self._buckets.pop(first) for first in firsts}
        places = self._without_spoiled(places)
        answered, answers = self._take_answers()

        rows: dict[int, Row] = {}
        for some, labelled in self._segment.unpadded(self.job.task, places):
            numbers = self._numbers_of(some)
            own = None
            if answers is not None:  # a non-finite trajectory gets another's, which is not used
                own = select_rows(answers, answered.searchsorted(numbers) % len(answered))
                if self._segment.length is not None:
                    own = _without_padding(own, labelled)
            groups = [buckets[first].groups for first in self._bucket_of[some].tolist()]
            new = [
                Row(example, rerun_in_float32=self._is_rerun, groups=dict(its_groups))
                for example, its_groups in zip(self._examples[some].tolist(), groups, strict=True)
            ]
            describe(new, self.job, labelled, self._outcomes[numbers], own, self._election)
            rows.update(zip(some.tolist(), new, strict=True))
        curves = [(rows[first], bucket.sums) for first, bucket in buckets.items() if first in rows]
        self._shard.finish(list(rows.values()), curves, self._tf32)

    def _numbers_of(self, places: np.ndarray) -> np.ndarray:
        """Return (places, restarts): the numbers of those examples' trajectories."""
        return places[:, None] * self._restarts + np.arange(self._restarts)

    def _without_spoiled(self, places: np.ndarray) -> np.ndarray:
        """Send back the examples of each bucket that holds one which does not belong in it."""
        outcomes, firsts = self._outcomes, self._bucket_of[places]
        overflowed = self._can_rerun & ~outcomes.finite[self._numbers_of(places)].all(1)
        regimes = outcomes.regime[places * self._restarts]
        is_stray = overflowed | (regimes != outcomes.regime[firsts * self._restarts])
        is_spoiled = np.isin(firsts, firsts[is_stray])
        self._shard.needs[self._examples[places[overflowed]]] = RERUN
        self._shard.run_again(self._examples[places[is_spoiled]], regimes[is_spoiled])
        return places[~is_spoiled]

    def _take_answers(self) -> tuple[np.ndarray, Answers | None]:
        """Return the waiting answers by rising number, and keep those of open buckets alone."""
        if not self._answers:
            return np.zeros(0, np.int64), None
        numbers = np.concatenate([numbers for numbers, _ in self._answers])
        order = numbers.argsort()
        answers = select_rows(join_rows([answers for _, answers in self._answers]), order)
        numbers = numbers[order]
        is_open = self._running_in[self._bucket_of[numbers // self._restarts]] > 0
        self._answers = [(numbers[is_open], select_rows(answers, is_open))] if is_open.any() else []
        return numbers, answers


def _scores_of(
    job: Job, window: HeadWindow, rows: np.ndarray, before: int, counted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return some rows' flags and measures after each update of a window.

    They are 0 at depths that are not scored. After its `counted` updates, a row keeps its scores.
    """
    readings, steps = window.readings, window.steps
    flags = np.zeros((steps, len(rows)), np.uint8)
    measures = np.zeros((steps, len(rows), FIRST_METRIC + len(job.metrics), 2), np.float32)
    if readings.scored is not None:
        is_scored = job.is_scored[before + 1 : before + 1 + steps]
        flags[is_scored] = readings.scored.flags[:, rows]
        measures[is_scored] = readings.scored.measures[:, rows]
    if readings.finite is not None:
        flags[-1, readings.finite[rows] == 0] |= NON_FINITE
    # Once non-finite, always so: a ReLU or a tanh can hide an overflow again.
    flags |= np.maximum.accumulate(flags & NON_FINITE)
    for row in np.flatnonzero(counted < steps):
        flags[counted[row] :, row] = flags[counted[row] - 1, row] & NON_FINITE
        measures[counted[row] :, row] = measures[counted[row] - 1, row]
    return flags, measures


def _without_padding(answers: Answers, labelled: LabelledBatch) -> Answers:
    """Cut answers that begin with (examples, restarts) to the length of their targets."""
    cells = (slice(None), slice(None), *map(slice, labelled.target.shape[1:]))
    axis = labelled.task.class_axis
    axis += axis >= 0
    return Answers(
        {name: each[cells] for name, each in answers.predictions.items()},
        {name: z.movedim(axis, -1)[cells].movedim(-1, axis) for name, z in answers.logits.items()},
    )
