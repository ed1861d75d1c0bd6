"""Solving puzzles that have no label: the rules say when an answer is right."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from imr_fast.data import rules
from imr_fast.data.dataset import Kind
from imr_fast.data.hashing import seeds_for
from imr_fast.evaluation import precision
from imr_fast.evaluation.batch import device_of

FIRST_CHECK = 8


@dataclass
class Attempt:
    prediction: np.ndarray
    valid: bool
    finite: bool
    depth: int
    rerun: bool = False  # whether float16 overflowed, so that float32 took over


def _attempt(
    model: Any, kind: Kind, inputs: np.ndarray, depth: int, seed: int, backend: str
) -> list[Attempt]:
    """Check the mean readout at growing depths, and let each example go once it is valid."""
    x = torch.from_numpy(inputs).to(device_of(model))
    attempts: dict[int, Attempt] = {}
    rows, reached, state, total = np.arange(len(x)), 0, None, 0.0
    while len(rows) and reached < depth:
        steps = min(depth - reached, max(FIRST_CHECK, reached // 4))
        seeds = seeds_for(seed).expand(len(x))
        out = model(x, depth=steps, state=state, seeds=seeds, backend=backend)
        reached, total = reached + steps, total + steps * out.mean_logits
        predictions = model.predict(total, x).cpu().numpy()
        outcomes = zip(rows.tolist(), predictions, out.finite.tolist(), strict=True)
        for row, prediction, finite in outcomes:
            valid = finite and bool(rules.is_valid(kind, inputs[row], prediction))
            attempts[row] = Attempt(prediction, valid, finite, reached)
        latest = [attempts[row] for row in rows.tolist()]
        going = np.flatnonzero([attempt.finite and not attempt.valid for attempt in latest])
        rows, x, total = rows[going], x[going], total[going]
        state = torch.utils._pytree.tree_map(lambda part, going=going: part[going], out.state)
    return [attempts[row] for row in range(len(inputs))]


def solve_batch(model: Any, kind: Kind, inputs: np.ndarray, depth: int, seed: int) -> list[Attempt]:
    """One attempt for each input. Those that overflow float16 start again in float32."""
    if not precision.can_rerun(model):
        return _attempt(model, kind, inputs, depth, seed, "auto")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*non-finite", RuntimeWarning)
        attempts = _attempt(model, kind, inputs, depth, seed, "auto")
    if rows := [row for row, attempt in enumerate(attempts) if not attempt.finite]:
        with precision.in_float32(model) as wide:
            again = _attempt(wide, kind, inputs[rows], depth, seed, precision.RERUN_BACKEND)
        for row, attempt in zip(rows, again, strict=True):
            attempt.rerun = True
            attempts[row] = attempt
    return attempts


def solve_all(
    model: Any, kind: Kind, inputs: list[np.ndarray], depth: int, restarts: int
) -> Iterator[Attempt]:
    """One attempt for each input, in order. Those that fail get other random starts."""
    first = 0
    while first < len(inputs):
        shape, end = inputs[first].shape, first + 1
        size = max(1, min(64, 2**18 // math.prod(shape)))
        while end < min(len(inputs), first + size) and inputs[end].shape == shape:
            end += 1
        batch = np.stack(inputs[first:end])
        attempts = solve_batch(model, kind, batch, depth, 0)
        for seed in range(1, restarts):
            if failed := [row for row, attempt in enumerate(attempts) if not attempt.valid]:
                for row, attempt in zip(
                    failed, solve_batch(model, kind, batch[failed], depth, seed), strict=True
                ):
                    attempt.rerun |= attempts[row].rerun
                    attempts[row] = attempt
        yield from attempts
        first = end
