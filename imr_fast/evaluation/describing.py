"""From an example's finished tracks to its row of examples.csv."""

import collections
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from imr_fast.core import flags, trees
from imr_fast.core.answers import Answers
from imr_fast.core.task import Task
from imr_fast.evaluation.groups import Value, plain
from imr_fast.evaluation.job import WRONG
from imr_fast.evaluation.track import CHAOS_ABOVE, FIXED_BELOW, Ending, Track
from imr_fast.reports.report import READOUTS, REGIMES, SELECTIONS, STABILITY, Row

WRONG_FLAGS = (flags.MEAN_WRONG, flags.LAST_WRONG)
_CHANGED_FLAGS = (flags.MEAN_CHANGED, flags.LAST_CHANGED)


@dataclass(frozen=True)
class Example:
    """With what is cheaper to compute for many at a time."""

    task: Task
    as_batch: tuple[Any, Tensor]  # x and the target, as a batch of one
    x: Any
    target: Tensor
    scored: np.ndarray
    weight: float  # in the loss


def examples_of(answers: Answers) -> Iterator[Example]:
    leaves, rebuild = trees.flatten((answers.x, answers.target))

    def by_row(cut: Callable[[Tensor], Any]) -> Iterator[Any]:
        columns = [cut(leaf) if isinstance(leaf, Tensor) else repeat(leaf) for leaf in leaves]
        return map(rebuild, zip(*columns, strict=False))

    facts = answers.scored.numpy(), answers.weight.tolist()
    rows = zip(by_row(lambda t: t.split(1)), by_row(Tensor.unbind), *facts, strict=True)
    for batch, (x, target), scored, weight in rows:
        yield Example(answers.task, batch, x, target, scored, weight)


def traits(example: Example, size: int | None, own: dict[str, Value]) -> dict[str, Value]:
    """The groups of one example: the task's, then the data's size, then the user's."""
    found = example.task.groups(example.x, example.target)
    found = {str(name): plain(value) for name, value in found.items()}
    return found | ({} if size is None else {"size": size}) | own


def _bytes(example: Example, prediction: Tensor) -> bytes:
    """With the target's own mark on the cells that are not scored."""
    marked = np.where(example.scored, prediction.double().numpy(), example.target.numpy())
    is_real = prediction.is_floating_point() or example.target.is_floating_point()
    return marked.astype("<f8" if is_real else "<i8").tobytes()


def describe(
    number: int, example: Example, tracks: list[Track], groups: dict[str, Value], window: int
) -> Row:
    """The first of its restarts gives the main figures."""
    track, endings = tracks[0], [restart.ending for restart in tracks if restart.ending]
    stops = [(e.stopped_by, t.depth) for t, e in zip(tracks, endings, strict=True) if e.stopped_by]
    first_stop = min(stops, key=lambda stop: stop[1], default=(None, None))
    others = dict(groups)
    usual = others.pop("size", None), others.pop("start_degree", None)
    updates = sum(restart.depth for restart in tracks)
    row = Row(number, *usual, updates, track.finite, *first_stop)
    row.groups = others
    predictions = endings[0].predictions
    if len(tracks) > 1 or len(predictions) > len(READOUTS):
        answers = Answers(example.task, *example.as_batch)
    if len(tracks) > 1:
        finite = [(t, e) for t, e in zip(tracks, endings, strict=True) if t.finite]
        chosen = _selections(example, answers, finite) if finite else {}
        for name in SELECTIONS:
            correct = any(not answers.differences(answer) for answer in chosen.get(name, []))
            setattr(row, f"{name}_correct", correct)
    if "max_confidence" in predictions:
        correct = not answers.differences(predictions["max_confidence"])
        row.max_confidence_correct = track.finite and correct
    if not track.finite:
        return row

    row.residual = float(track.residuals.max())
    row.fixed, row.period = row.residual < FIXED_BELOW, track.period
    if track.lyapunov is not None:
        row.lyapunov, row.regime = track.lyapunov, _regime(row, track.lyapunov)
    for place, name in enumerate(READOUTS):
        correct = not track.flags[-1] & WRONG_FLAGS[place]
        changes = np.flatnonzero(track.flags[1:] & _CHANGED_FLAGS[place])
        settled_at = int(changes[-1]) + 2 if len(changes) else 1
        stable = settled_at <= len(track.flags) - window + 1
        answer = _bytes(example, predictions[name])
        if not (place and torch.equal(*(predictions[each] for each in READOUTS))):
            valid = example.task.is_valid(example.x, predictions[name][0])
        facts = {
            "correct": correct,
            "valid": None if valid is None else bool(valid),
            "stability": STABILITY[(not correct) if stable else 2],
            "settled_at": settled_at,
            # The letter keeps a spreadsheet from reading the digest as a number.
            "answer": "h" + hashlib.sha256(answer).hexdigest()[:15],
            "wrong_cells": int(track.measures[-1, WRONG, place]),
        }
        for key, value in facts.items():
            setattr(row, f"{name}_{key}", value)
    return row


def _regime(row: Row, exponent: float) -> str:
    """A period that was seen outweighs the exponent, which a transient may have raised."""
    fixed_point, cycle, chaos = REGIMES[:3]
    if row.period is not None:
        return fixed_point if row.period == 1 else cycle
    return chaos if exponent > CHAOS_ABOVE else fixed_point if row.fixed else cycle


def _selections(
    example: Example, answers: Answers, restarts: list[tuple[Track, Ending]]
) -> dict[str, list[Tensor]]:
    found = [ending.predictions["mean"] for _, ending in restarts]
    votes = collections.Counter(_bytes(example, prediction) for prediction in found)
    calmest = min(restarts, key=lambda restart: restart[0].logit_changes.mean())[1]
    pooled = torch.stack([cast(Tensor, ending.mean_logits) for _, ending in restarts]).mean(0)
    return {
        "vote": [max(found, key=lambda prediction: votes[_bytes(example, prediction)])],
        "convergence": [calmest.predictions["mean"]],
        "pooled": [answers.predict(pooled)],
        "any": found,
    }
