"""One row for each example, and the counts behind the accuracy curves."""

import collections
import dataclasses
import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from imr_fast.data import rules
from imr_fast.data.dataset import DataSet, Part
from imr_fast.engine.reasoner import Reasoner
from imr_fast.evaluation.track import FIXED_BELOW, Track
from imr_fast.kernels import flags

READOUTS = {
    "mean": (flags.MEAN_WRONG, flags.MEAN_CHANGED),
    "last": (flags.LAST_WRONG, flags.LAST_CHANGED),
}
STABILITY = ("stable_correct", "stable_incorrect", "unstable")
SELECTIONS = ("vote", "convergence", "pooled", "any")


@dataclass(slots=True)
class Row:
    """One line of examples.csv. docs/formats.md describes the columns."""

    example: int
    size: int | None
    start_degree: int | None
    updates: int
    finite: bool
    stopped_by: str | None
    stopped_at: int | None
    mean_correct: bool = False
    last_correct: bool = False
    mean_valid: bool | None = None
    last_valid: bool | None = None
    mean_stability: str = "non_finite"
    last_stability: str = "non_finite"
    mean_settled_at: int | None = None
    last_settled_at: int | None = None
    mean_answer: str | None = None
    last_answer: str | None = None
    residual: float | None = None
    fixed: bool | None = None
    period: int | None = None
    max_confidence_correct: bool | None = None
    vote_correct: bool | None = None
    convergence_correct: bool | None = None
    pooled_correct: bool | None = None
    any_correct: bool | None = None
    rerun_in_float32: bool = False


def describe(
    model: Reasoner, data: DataSet, part: Part, example: int, tracks: list[Track], window: int
) -> Row:
    """The row of one example. The first of its restarts, `tracks`, gives the main figures."""
    track = tracks[0]
    x, target = part.batch(slice(track.index, track.index + 1))
    degree = rules.start_degree(data.kind, x[0].numpy())
    updates = sum(restart.depth for restart in tracks)
    stops = [(restart.stopped_by, restart.depth) for restart in tracks if restart.stopped_by]
    first_stop = min(stops, key=lambda stop: stop[1], default=(None, None))
    row = Row(example, part.size, degree, updates, track.finite, *first_stop)
    if len(tracks) > 1:
        _select_among_restarts(row, model, x, target[0].numpy(), tracks)
    if "max_confidence" in track.answers:
        correct = np.array_equal(track.answers["max_confidence"], target[0])
        row.max_confidence_correct = track.finite and correct
    if not track.finite:
        return row

    row.residual = float(track.residuals.max())
    row.fixed, row.period = row.residual < FIXED_BELOW, track.period
    for name, (wrong, changed) in READOUTS.items():
        answer = track.answers[name]
        correct = not track.flags[-1] & wrong
        changes = np.flatnonzero(track.flags[1:] & changed)
        settled_at = int(changes[-1]) + 2 if len(changes) else 1
        stable = settled_at <= len(track.flags) - window + 1
        facts = {
            "correct": correct,
            "valid": rules.is_valid(data.kind, x[0].numpy(), answer),
            "stability": STABILITY[(not correct) if stable else 2],
            "settled_at": settled_at,
            # The letter keeps a spreadsheet from reading the digest as a number.
            "answer": "h" + hashlib.sha256(answer.astype("<i8").tobytes()).hexdigest()[:15],
        }
        for key, value in facts.items():
            setattr(row, f"{name}_{key}", value)
    return row


def _select_among_restarts(
    row: Row, model: Reasoner, x: torch.Tensor, target: np.ndarray, tracks: list[Track]
) -> None:
    finite = [track for track in tracks if track.finite]
    chosen = {}
    if finite:
        answers = [track.answers["mean"] for track in finite]
        votes = collections.Counter(answer.tobytes() for answer in answers)
        logits = [track.mean_logits for track in finite if track.mean_logits is not None]
        pooled = model.predict(torch.stack(logits).mean(0), x)[0].numpy()
        chosen = {
            "vote": [max(answers, key=lambda answer: votes[answer.tobytes()])],
            "convergence": [min(finite, key=lambda t: t.logit_changes.mean()).answers["mean"]],
            "pooled": [np.where(target < 0, target, pooled)],
            "any": answers,
        }
    for name in SELECTIONS:
        correct = any(np.array_equal(answer, target) for answer in chosen.get(name, []))
        setattr(row, f"{name}_correct", correct)


@dataclass
class Results:
    rows: list[Row] = field(default_factory=list)
    # By (size, start degree): how many examples each readout has right at each depth.
    correct: dict[tuple[int | None, int | None], np.ndarray] = field(default_factory=dict)
    backends: set[str] = field(default_factory=set)
    tf32: bool | None = False  # whether any row was computed in TF32; None where that is not known

    def add(self, row: Row, track: Track, tf32: bool) -> None:
        right = [track.flags & (wrong | flags.NON_FINITE) == 0 for wrong, _ in READOUTS.values()]
        correct = {(row.size, row.start_degree): np.array(right, np.int64)}
        self.merge(Results([row], correct, tf32=tf32))

    def merge(self, other: "Results") -> None:
        self.rows += other.rows
        self.backends |= other.backends
        if other.rows and not self.tf32 and other.tf32 is not False:
            self.tf32 = other.tf32
        for key, counts in other.correct.items():
            self.correct[key] = self.correct.get(key, 0) + counts

    def to_json(self) -> dict[str, Any]:
        return {
            "rows": [dataclasses.asdict(row) for row in self.rows],
            "correct": [[*key, counts.tolist()] for key, counts in self.correct.items()],
            "backends": sorted(self.backends),
            "tf32": self.tf32,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Results":
        correct = {(size, degree): np.array(counts) for size, degree, counts in stored["correct"]}
        rows = [Row(**row) for row in stored["rows"]]
        return cls(rows, correct, set(stored.get("backends", ())), stored.get("tf32"))
