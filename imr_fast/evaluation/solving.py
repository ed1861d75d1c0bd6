"""Answers for inputs that have no label: plain predictions, and puzzles that the rules check."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from imr_fast.core import trees
from imr_fast.core.devices import unread
from imr_fast.core.reasoner import Reasoner, device_of
from imr_fast.core.task import Task
from imr_fast.data.dataset import DataSet, Part
from imr_fast.data.hashing import seeds_for
from imr_fast.engine.output import finite_rows
from imr_fast.engine.readout import Readout
from imr_fast.engine.trajectory import Trajectory
from imr_fast.errors import naming
from imr_fast.evaluation import lag, precision
from imr_fast.evaluation.fitting import check_values, try_out, with_prediction
from imr_fast.evaluation.schedule import batch_size, evened
from imr_fast.tasks.builtin import RuledTask

FIRST_CHECK = 8
ALONE = 32  # the updates for which one start runs by itself, since it is enough for easy puzzles
SIDE_BY_SIDE = 32  # the most restarts of one puzzle at a time


@dataclass
class Attempt:
    prediction: Tensor
    finite: bool
    depth: int
    valid: bool = False
    rerun: bool = False  # whether float16 overflowed, so that float32 took over


def _attempts(
    trajectory: Trajectory, logits: Tensor, predict: Callable[..., Tensor]
) -> Callable[[], list[Attempt]]:
    """As they are now. The result reads them, which may be after further updates."""
    depths = trajectory.depths.tolist()
    finite, predictions = finite_rows(logits, trajectory.state), predict(logits, trajectory.x)
    return lambda: list(map(Attempt, predictions.cpu(), finite.tolist(), depths))


def _with_reruns(
    model: Reasoner,
    run: Callable[[Reasoner, np.ndarray, str], list[Attempt]],
    rows: np.ndarray,
    backend: str,
) -> list[Attempt]:
    """run(model, rows, backend). Rows that overflow float16 start again in float32."""
    with torch.no_grad():
        attempts = run(model, rows, backend)
        failed = [place for place, attempt in enumerate(attempts) if not attempt.finite]
        if failed and precision.can_rerun(model):
            with precision.in_float32(model) as wide:
                again = run(wide, rows[failed], precision.RERUN_BACKEND)
            for place, attempt in zip(failed, again, strict=True):
                attempt.rerun, attempts[place] = True, attempt
    return attempts


def predict_all(
    model: Reasoner,
    task: Task,
    data: DataSet,
    depth: int,
    readout: Readout,
    seed: int,
    backend: str,
) -> Iterator[Attempt]:
    """Each example in order, from the random start that an evaluation gives it."""
    data, samples = try_out(model, data, backend)
    with torch.no_grad():
        logits, x = samples[0].last_logits(), samples[0].x
    task = with_prediction(task, model, logits, x, x[:, 0].shape if task._fused else None)

    def batches(part: Part, size: int) -> Iterator[Attempt]:
        def run(model: Reasoner, rows: np.ndarray, backend: str) -> list[Attempt]:
            x, seeds = trees.to(part.batch(rows)[0], device_of(model)), seeds_for(seed, rows, 0, 0)
            trajectory = Trajectory(model, x, seeds=seeds, backend=backend, readout=readout)
            trajectory.advance(depth)
            return _attempts(trajectory, trajectory.mean()[0], task.predict)()

        for first in range(0, len(part), size):
            rows = np.arange(first, min(len(part), first + size))
            yield from _with_reruns(model, run, rows, backend)

    for part, sample in zip(data.parts, samples, strict=True):
        yield from batches(part, evened(model, batch_size(sample), len(part)))


def solve_batch(
    model: Reasoner, task: RuledTask, inputs: Tensor, depth: int, seeds: range = range(1)
) -> list[Attempt]:
    """A start for each seed, side by side. A puzzle leaves once any of its readouts is valid.

    One that is not solved gets the mean readout of its first start that stayed finite.
    """

    def run(model: Reasoner, rows: np.ndarray, backend: str) -> list[Attempt]:
        device, found = device_of(model), dict[int, Attempt]()
        held, starts = rows.repeat(len(seeds)), seeds_for(np.tile(seeds, len(rows)))
        x, starts = trees.to((inputs[held], starts), device)
        trajectory, full = Trajectory(model, x, seeds=starts, backend=backend), len(held)

        def goes_on(row: int) -> bool:
            return row not in found or (found[row].finite and not found[row].valid)

        def judge(held: np.ndarray, readouts: list[Callable[[], list[Attempt]]]) -> list[None]:
            means, lasts = (read() for read in readouts)
            for row in filter(goes_on, dict.fromkeys(held.tolist())):
                places = [place for place in np.flatnonzero(held == row) if means[place].finite]
                tried = [each[place] for each in (means, lasts) for place in places]
                valid = (each for each in tried if task.is_valid(inputs[row], each.prediction))
                found[row] = next(iter(tried), means[np.argmax(held == row)])
                if (solution := next(valid, None)) is not None:
                    solution.valid, found[row] = True, solution
            return []

        with naming("a puzzle"):
            check_values(model, inputs[rows])
        behind, reached = lag.Lag[None](device), 0
        while reached < depth and (going := np.array([goes_on(row) for row in held])).any():
            if (count := lag.fitting_size(going.sum(), full, device)) < len(held):
                kept = np.argsort(~going, kind="stable")[:count]
                held, trajectory = held[kept], trajectory.select(kept)
            steps = min(depth - reached, max(FIRST_CHECK, reached // 4))
            with unread():
                trajectory.advance(steps)
            reached += steps
            logits = trajectory.mean()[0], trajectory.last_logits()
            readouts = [_attempts(trajectory, each, task.solution) for each in logits]
            behind.put(functools.partial(judge, held, readouts))
        behind.catch_up()
        return [found[row] for row in rows]

    return _with_reruns(model, run, np.arange(len(inputs)), "auto")


def _rounds(depth: int, restarts: int) -> list[tuple[int, range]]:
    """The depth and the seeds of each."""
    firsts = range(0, restarts, SIDE_BY_SIDE)
    together = [(depth, range(first, min(restarts, first + SIDE_BY_SIDE))) for first in firsts]
    return [(ALONE, range(1)), *together] if restarts > 1 and depth > ALONE else together


def solve_all(
    model: Reasoner, task: RuledTask, inputs: list[np.ndarray], depth: int, restarts: int
) -> Iterator[Attempt]:
    """One attempt for each input, in order."""
    first = 0
    while first < len(inputs):
        shape, end = inputs[first].shape, first + 1
        size = max(1, min(64, 2**18 // math.prod(shape)))
        while end < min(len(inputs), first + size) and inputs[end].shape == shape:
            end += 1
        batch, attempts = torch.from_numpy(np.stack(inputs[first:end])), dict[int, Attempt]()
        for steps, seeds in _rounds(depth, restarts):
            failed = [n for n in range(len(batch)) if n not in attempts or not attempts[n].valid]
            most = max(1, 4 * size // len(seeds))
            for rows in (failed[place : place + most] for place in range(0, len(failed), most)):
                found = solve_batch(model, task, batch[rows], steps, seeds)
                for row, attempt in zip(rows, found, strict=True):
                    attempt.rerun |= row in attempts and attempts[row].rerun
                    attempts[row] = attempt
        yield from attempts.values()
        first = end
