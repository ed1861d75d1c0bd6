"""Answers for inputs that have no labels: plain predictions, and puzzles that the rules check.

Both are workloads of the evaluation's driver, `loop.drive`.
"""

import dataclasses
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from imr_fast import startup, tasks
from imr_fast.core.model import Reasoner, device_of, evaluating, info_of, provenance_of
from imr_fast.core.noise import seeded, seeds_for
from imr_fast.core.task import Task
from imr_fast.core.tensors import finite_rows, no_host_sync
from imr_fast.data.dataset import DataSet, Part, unlabelled
from imr_fast.engine.trajectory import Trajectory
from imr_fast.errors import InputError
from imr_fast.evaluation import loop, preflight
from imr_fast.evaluation.job import Job, Options, can_rerun, default_depth
from imr_fast.tasks.builtin import RuledTask
from imr_fast.tasks.sources import Inputs, check_unambiguous, read_inputs

FIRST_CHECK = 8  # the depth at which `solve` first checks the rules
ALONE = 32  # the updates for which one start runs by itself, since it is enough for easy puzzles
SIDE_BY_SIDE = 32  # the most restarts of one puzzle at a time


@dataclass
class Attempt:
    """A model's answer to one input.

    Attributes:
        prediction: On the CPU, and in the model's own classes.
        finite: False if the state turned NaN or infinite. The prediction then means nothing.
        depth: The updates that led to it.
        valid: Whether it was checked, and obeys the rules.
        rerun: Whether float16 overflowed, so that it was computed again in float32.
    """

    prediction: Tensor
    finite: bool
    depth: int
    valid: bool = False
    rerun: bool = False


def _logits(trajectory: Trajectory, readout: str) -> Tensor:
    return trajectory.mean()[0] if readout == "mean" else trajectory.last_logits().clone()


def _with_reruns(
    job: Job, run: Callable[[Job, np.ndarray], list[Attempt]], rows: np.ndarray
) -> list[Attempt]:
    """Return `run(job, rows)`, after running the rows that overflow float16 again in float32."""
    attempts = run(job, rows)
    failed = [place for place, attempt in enumerate(attempts) if not attempt.finite]
    if failed and can_rerun(job.model):
        with job.in_float32() as wide:
            for place, attempt in zip(failed, run(wide, rows[failed]), strict=True):
                attempts[place] = dataclasses.replace(attempt, rerun=True)
    return attempts


# Predicting


def predict(
    model: Reasoner,
    inputs: Any,
    *,
    depth: int | None = None,
    readout: Literal["mean", "last"] | None = None,
    burn_in: int | None = None,
    task: tasks.Asked = None,
    split: str = "test",
    limit: int | None = None,
    batch: int | None = None,
    seed: int = 0,
    backend: str = "auto",
) -> Any:
    """Return a model's answer for each input. This is `imr-fast predict` in Python.

    The model runs in eval mode, in batches, on its own device and in its own precision.

    Args:
        model: A loaded or trained model, an `ImR`, or any other `Reasoner`.
        inputs: An array or a tensor with a row for each example, a tree of those, or a list of
            examples. It may also be a path or a built-in source's name. No labels are needed.
        depth: The recurrent updates for each example; by default 512.
        readout: "mean" predicts from the mean over the trajectory, and "last" from its last state.
            By default it is the one that the model was trained on, or else the mean.
        burn_in: The first updates to leave out of the mean; by default as many as in training.
        task: A `Task`, whose `predict` turns logits into answers, or a built-in one's name. By
            default it is the one that the model was trained on.
        split: Which split to read, where the source has several.
        limit: Answer only the first N inputs of each size.
        batch: The number of examples that run at once. By default it suits the device's memory.
        seed: The seed of the random starts, and of any random numbers that the step draws.
        backend: The kernels to run: auto, reference, native or triton.

    Returns:
        The answers in the inputs' order and form: for example, digits for Sudoku given as digits.
        They are a CPU tensor of shape (examples, ...), or a NumPy array if `inputs` is one. Answers
        of different shapes come as a list. If an example's state turns non-finite, there is a
        warning, and its answer is all −1, or NaN for real values.
    """
    if not isinstance(model, Reasoner):
        raise InputError(f"a {type(model).__name__} is not a Reasoner; imr_fast.load opens a file")
    options = Options(
        depth=default_depth(model) if depth is None else depth,
        readout=readout,
        burn_in=burn_in,
        split=split,
        limit=limit,
        batch=batch,
        seed=seed,
        backend=backend,
    )
    predictor = Predictor(model, inputs, task, options)
    attempts = predictor.run()
    for note in (*predictor.inputs.data.assumptions, *non_finite_note(attempts)):
        warnings.warn(note, RuntimeWarning, stacklevel=2)
    answers = predictor.answers(attempts)
    if len({answer.shape for answer in answers}) > 1:
        return [torch.from_numpy(answer) for answer in answers]
    stacked = np.stack(answers)
    return stacked if isinstance(inputs, np.ndarray) else torch.from_numpy(stacked)


def non_finite_note(attempts: Sequence[Attempt]) -> list[str]:
    """Return a sentence on the examples that have no answer, if there are any."""
    lost = sum(not attempt.finite for attempt in attempts)
    if not lost:
        return []
    return [f"The state of {lost:,} examples turned non-finite. They have no answer."]


class Predictor:
    """A model with inputs that have been read, and found to fit it.

    Attributes:
        inputs: The examples, and the way from a prediction back to their form.
        job: The model, its task and the options, with the checkpoint's defaults.
    """

    def __init__(self, model: Reasoner, source: Any, task: tasks.Asked, options: Options) -> None:
        options.check()
        if info_of(model).task == "text":
            raise InputError("this is a language model: `generate` continues a text with it")
        if isinstance(source, str | os.PathLike):
            check_unambiguous(source)
        asked = preflight.task_asked(model, task)
        self.inputs: Inputs = read_inputs(source, model, options.split, options.limit, asked)
        with self._announced(options):
            self._data, self._samples = preflight.try_out(model, self.inputs.data, options.backend)

        trained = tasks.TASKS.get(provenance_of(model).task) if task is None else None
        chosen = asked or self.inputs.task or (trained or Task)()
        with evaluating(model), seeded(0, device_of(model)):
            x = self._samples[0].x
            pixels = x[:, 0].shape if isinstance(chosen, tasks.Pixels) else None
            logits = self._samples[0].last_logits()
            chosen = preflight.with_prediction(chosen, model, logits, x, pixels)
        self.job = Job(model, chosen, options)

    def _announced(self, options: Options) -> AbstractContextManager[None]:
        """Tell the kernels the size of the job, so that a small one waits for no check."""
        return startup.job(examples=len(self.inputs.data), depth=options.depth)

    def run(self, progress: Callable[[int], None] = lambda done: None) -> list[Attempt]:
        """Answer each example, from the random start that an evaluation would give it.

        Args:
            progress: Called after each batch, with the number of examples that are done.
        """
        job = self.job
        attempts = []
        done = 0

        def count(examples: int) -> None:
            nonlocal done
            done += examples
            progress(min(done, len(self._data)))  # reruns would count twice

        with (
            self._announced(job.options),
            evaluating(job.model),
            seeded(job.options.seed, device_of(job.model)),
        ):
            for part, sample in zip(self._data.parts, self._samples, strict=True):
                size = job.options.batch or loop.batch_size(sample)
                attempts += _predict_part(job, part, size, count)
        return attempts

    def answers(self, attempts: Sequence[Attempt]) -> list[np.ndarray]:
        """Put predictions into the inputs' form. One that is not finite is all −1, or NaN."""
        answers = []
        for number, attempt in enumerate(attempts):
            answer = np.asarray(self.inputs.answer(number, attempt.prediction.numpy()))
            if not attempt.finite and answer.dtype.kind in "fc":
                answer = np.full_like(answer, np.nan)
            elif not attempt.finite:
                answer = np.full(answer.shape, -1)
            answers.append(answer)
        return answers


def _predict_part(job: Job, part: Part, size: int, count: Callable[[int], None]) -> list[Attempt]:
    """Answer a part's examples. Sequences share a batch only with those of their own length."""

    def run(job: Job, rows: np.ndarray) -> list[Attempt]:
        found = []
        batch = loop.even_batches(job.model, size, len(rows))
        for some in loop.drive(_Predicting(job, part, rows), batch, device_of(job.model)):
            found += some
            count(len(some))
        return found

    lengths = np.zeros(len(part)) if part.lengths is None else part.lengths
    by_row: dict[int, Attempt] = {}
    for length in np.unique(lengths):
        rows = np.flatnonzero(lengths == length)
        by_row.update(zip(rows.tolist(), _with_reruns(job, run, rows), strict=True))
    return [by_row[row] for row in range(len(part))]


class _Predicting(loop.Workload[list[Attempt]]):
    """Rows of a part that have one length. Each goes to the full depth in a single stretch."""

    def __init__(self, job: Job, part: Part, rows: np.ndarray) -> None:
        super().__init__(len(rows), job.options.depth)
        self._job = job
        self._part = part
        self._rows = rows

    def start(self, numbers: np.ndarray) -> loop.Batch:
        rows = self._rows[numbers]
        lengths = self._part.lengths
        x, _ = self._part.batch(rows, None if lengths is None else int(lengths[rows[0]]))
        return loop.Batch(numbers, loop.start_examples(self._job, x, rows))

    def advance(self, batch: loop.Batch, steps: int) -> Callable[[], list[Attempt]]:
        trajectory = batch.trajectory
        trajectory.advance(steps)
        logits = _logits(trajectory, self._job.readout)
        finite = finite_rows(logits, trajectory.state, trajectory.dynamics.mask)
        predictions = self._job.task.predict(logits, trajectory.x)
        if predictions.dtype == torch.bfloat16:  # which NumPy lacks
            predictions = predictions.float()

        def read() -> list[Attempt]:
            pairs = zip(predictions.cpu(), finite.tolist(), strict=True)
            return [Attempt(prediction, is_finite, self.depth) for prediction, is_finite in pairs]

        return read


# Solving


def solve_all(
    model: Reasoner, task: RuledTask, inputs: Sequence[np.ndarray], options: Options
) -> Iterator[Attempt]:
    """Yield an attempt for each puzzle, in order: a valid answer, if any restart finds one."""
    options.check()
    depth = options.depth
    restarts = options.restarts if info_of(model).starts_at_random else 1
    rounds = [
        (depth, range(first, min(restarts, first + SIDE_BY_SIDE)))
        for first in range(0, restarts, SIDE_BY_SIDE)
    ]
    if restarts > 1 and depth > ALONE:
        rounds.insert(0, (ALONE, range(1)))

    with startup.job(examples=len(inputs) * restarts, depth=depth):
        for shape, alike in itertools.groupby(inputs, key=np.shape):
            size = max(1, min(64, 2**18 // math.prod(shape)))
            x = np.stack(list(alike))
            if not info_of(model).built_in:  # so the readers could not know what it takes
                data = DataSet("the puzzles", None, None, [Part(x, unlabelled(len(x)))])
                preflight.try_out(model, data, options.backend)
            for batch in torch.from_numpy(x).split(size):
                yield from _solve_in_rounds(Job(model, task, options), batch, rounds, 4 * size)


def _solve_in_rounds(
    job: Job, inputs: Tensor, rounds: list[tuple[int, range]], most_rows: int
) -> list[Attempt]:
    """Give the puzzles that are still unsolved each round's depth and seeds, in turn."""
    assert isinstance(job.task, RuledTask)
    attempts: dict[int, Attempt] = {}
    for depth, seeds in rounds:
        unsolved = [n for n in range(len(inputs)) if n not in attempts or not attempts[n].valid]
        at_once = max(1, most_rows // len(seeds))
        for first in range(0, len(unsolved), at_once):
            rows = unsolved[first : first + at_once]
            found = solve_batch(
                job.model, job.task, inputs[rows], depth, seeds, job.readout, job.burn_in
            )
            for row, attempt in zip(rows, found, strict=True):
                attempt.rerun |= row in attempts and attempts[row].rerun
                attempts[row] = attempt
    return list(attempts.values())


def solve_batch(
    model: Reasoner,
    task: RuledTask,
    inputs: Tensor,
    depth: int,
    seeds: range = range(1),
    readout: Any = None,
    burn_in: int | None = None,
) -> list[Attempt]:
    """Run a start for each seed side by side. A puzzle leaves once any of its readouts is valid.

    One that is not solved gets the `readout` of its first start that stayed finite.
    """

    def run(job: Job, rows: np.ndarray) -> list[Attempt]:
        solving = _Solving(job, task, inputs[rows], seeds)
        found: dict[int, Attempt] = {}
        for judged in loop.drive(solving, len(rows) * len(seeds), device_of(job.model)):
            found |= judged
        return [found[puzzle] for puzzle in range(len(rows))]

    job = Job(model, task, Options(depth=depth, readout=readout, burn_in=burn_in))
    with evaluating(model):
        return _with_reruns(job, run, np.arange(len(inputs)))


class _Solving(loop.Workload[dict[int, Attempt]]):
    """Puzzles whose answers are checked at growing depths.

    Trajectory n is start n % len(seeds) of puzzle n // len(seeds).
    """

    def __init__(self, job: Job, task: RuledTask, inputs: Tensor, seeds: range) -> None:
        super().__init__(len(inputs) * len(seeds), job.options.depth)
        self._job = job
        self._task = task
        self._inputs = inputs
        self._seeds = np.array(seeds)

    def start(self, numbers: np.ndarray) -> loop.Batch:
        job = self._job
        puzzles, starts = np.divmod(numbers, len(self._seeds))
        trajectory = loop.start_trajectory(
            job.model,
            self._inputs[puzzles],
            seeds_for(self._seeds[starts]),
            backend=job.options.backend,
            burn_in=job.burn_in,
        )
        return loop.Batch(numbers, trajectory)

    def steps_after(self, reached: int) -> int:
        return min(self.depth - reached, max(FIRST_CHECK, reached // 4))

    def advance(self, batch: loop.Batch, steps: int) -> Callable[[], dict[int, Attempt]]:
        trajectory = batch.trajectory
        with no_host_sync():
            trajectory.advance(steps)
        depth = int(trajectory.depths.max())
        readouts = ("mean", "last") if self._job.readout == "mean" else ("last", "mean")
        logits = [_logits(trajectory, readout) for readout in readouts]
        finite = finite_rows(logits[0], trajectory.state)
        answers = torch.stack([self._task.solution(each, trajectory.x) for each in logits])
        return lambda: self._judge(batch.numbers, answers.cpu(), finite.cpu().numpy(), depth)

    def _judge(
        self, numbers: np.ndarray, answers: Tensor, finite: np.ndarray, depth: int
    ) -> dict[int, Attempt]:
        """Check the answers, (readouts, rows, ...), and return each running puzzle's best."""
        puzzles = numbers // len(self._seeds)
        is_running = (numbers != loop.FILLER) & ~self.ended[numbers]
        judged = {}
        for puzzle in np.unique(puzzles[is_running]).tolist():
            rows = np.flatnonzero(is_running & (puzzles == puzzle))
            if finite[rows].any():
                tried = answers[:, rows[finite[rows]]].flatten(0, 1)
                x = self._inputs[[puzzle] * len(tried)]
                valid = [bool(each) for each in self._task.are_valid(x, tried)]
                attempt = Attempt(tried[np.argmax(valid)], True, depth, valid=any(valid))
            else:
                attempt = Attempt(answers[0, rows[0]], False, depth)
            self.ended[numbers[rows]] = attempt.valid or not attempt.finite
            judged[puzzle] = attempt
        return judged
