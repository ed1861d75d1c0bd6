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


@dataclass
class Attempt:
    prediction: Tensor
    finite: bool
    depth: int
    valid: bool = False
    rerun: bool = False  # whether float16 overflowed, so that float32 took over


def _attempts(
    trajectory: Trajectory, predict: Callable[..., Tensor]
) -> Callable[[], list[Attempt]]:
    """As they are now. The result reads them, which may be after further updates."""
    logits, depths = trajectory.mean()[0], trajectory.depths.tolist()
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
            return _attempts(trajectory, task.predict)()

        for first in range(0, len(part), size):
            rows = np.arange(first, min(len(part), first + size))
            yield from _with_reruns(model, run, rows, backend)

    for part, sample in zip(data.parts, samples, strict=True):
        yield from batches(part, evened(model, batch_size(sample), len(part)))


def solve_batch(
    model: Reasoner, task: RuledTask, inputs: Tensor, depth: int, seed: int
) -> list[Attempt]:
    """Check the mean readout at growing depths, and let each example go once it is valid."""

    def run(model: Reasoner, rows: np.ndarray, backend: str) -> list[Attempt]:
        device, found = device_of(model), dict[int, Attempt]()
        x, seeds = trees.to((inputs[rows], seeds_for(seed).expand(len(rows))), device)
        trajectory = Trajectory(model, x, seeds=seeds, backend=backend)

        def goes_on(row: int) -> bool:
            return row not in found or (found[row].finite and not found[row].valid)

        def judge(held: np.ndarray, attempts: Callable[[], list[Attempt]]) -> list[None]:
            for row, attempt in zip(held.tolist(), attempts(), strict=True):
                if goes_on(row):
                    valid = attempt.finite and task.is_valid(inputs[row], attempt.prediction)
                    attempt.valid, found[row] = bool(valid), attempt
            return []

        with naming("a puzzle"):
            check_values(model, inputs[rows])
        behind, held, reached = lag.Lag[None](device), rows, 0
        while reached < depth and (going := np.array([goes_on(row) for row in held])).any():
            if (count := lag.fitting_size(going.sum(), len(rows), device)) < len(held):
                kept = np.argsort(~going, kind="stable")[:count]
                held, trajectory = held[kept], trajectory.select(kept)
            steps = min(depth - reached, max(FIRST_CHECK, reached // 4))
            with unread():
                trajectory.advance(steps)
            reached += steps
            behind.put(functools.partial(judge, held, _attempts(trajectory, task.solution)))
        behind.catch_up()
        return [found[row] for row in rows]

    return _with_reruns(model, run, np.arange(len(inputs)), "auto")


def solve_all(
    model: Reasoner, task: RuledTask, inputs: list[np.ndarray], depth: int, restarts: int
) -> Iterator[Attempt]:
    """One attempt for each input, in order. Those that fail get other random starts."""
    first = 0
    while first < len(inputs):
        shape, end = inputs[first].shape, first + 1
        size = max(1, min(64, 2**18 // math.prod(shape)))
        while end < min(len(inputs), first + size) and inputs[end].shape == shape:
            end += 1
        batch = torch.from_numpy(np.stack(inputs[first:end]))
        attempts = solve_batch(model, task, batch, depth, 0)
        for seed in range(1, restarts):
            if failed := [row for row, attempt in enumerate(attempts) if not attempt.valid]:
                for row, attempt in zip(
                    failed, solve_batch(model, task, batch[failed], depth, seed), strict=True
                ):
                    attempt.rerun |= attempts[row].rerun
                    attempts[row] = attempt
        yield from attempts
        first = end
