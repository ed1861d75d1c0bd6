"""One row for each example, and the sums behind the curves."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from imr_fast.core.flags import NON_FINITE
from imr_fast.evaluation.describing import WRONG_FLAGS, Example
from imr_fast.evaluation.groups import Value
from imr_fast.evaluation.job import LOSS, WRONG
from imr_fast.evaluation.track import Track
from imr_fast.reports.report import Row

Key = tuple[str, Value]  # a group's name and value
EVERYONE: Key = ("", None)
CURVES = ("accuracy", "cell_accuracy", "loss")  # and then the user's metrics


def keys_of(row: Row) -> list[Key]:
    groups = {"size": row.size, "start_degree": row.start_degree, "regime": row.regime} | row.groups
    return [EVERYONE, *((name, value) for name, value in groups.items() if value is not None)]


def _sums(track: Track, example: Example) -> np.ndarray:
    """(curves, 3, depth): for the mean readout, for the last, and what both are shares of.

    Once non-finite, an example has every cell wrong, and is left out of the loss and the metrics.
    """
    measures = track.measures.transpose(1, 2, 0)
    finite, cells = track.flags & NON_FINITE == 0, int(example.scored.sum())
    sums = np.ones((1 + len(measures), 3, len(finite)))
    sums[0, :2] = [track.flags & wrong == 0 for wrong in WRONG_FLAGS]
    sums[1:, :2] = measures
    sums[1 + WRONG, :2], sums[1 + WRONG, 2] = cells - sums[1 + WRONG, :2], cells
    sums[1 + LOSS, 2] = example.weight
    if not track.finite:
        sums[:, :2, ~finite] = sums[1 + LOSS :, 2, ~finite] = 0
    return sums


@dataclass
class Results:
    rows: list[Row] = field(default_factory=list)
    sums: dict[Key, np.ndarray] = field(default_factory=dict)
    backends: set[str] = field(default_factory=set)
    tf32: bool | None = False  # whether any row was computed in TF32; None where that is not known

    def add(self, row: Row, track: Track, example: Example, tf32: bool) -> None:
        self.merge(Results([row], dict.fromkeys(keys_of(row), _sums(track, example)), tf32=tf32))

    def merge(self, other: "Results") -> None:
        self.rows += other.rows
        self.backends |= other.backends
        if other.rows and not self.tf32 and other.tf32 is not False:
            self.tf32 = other.tf32
        for key, sums in other.sums.items():
            self.sums[key] = self.sums.get(key, 0) + sums

    def to_json(self) -> dict[str, Any]:
        return {
            "rows": [dataclasses.asdict(row) for row in self.rows],
            "sums": [[*key, sums.tolist()] for key, sums in self.sums.items()],
            "backends": sorted(self.backends),
            "tf32": self.tf32,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Results":
        rows = [Row(**row) for row in stored["rows"]]
        if str(stored["format"]) == "1":
            return cls._from_format_1(rows, stored["correct"])
        sums = {(name, value): np.array(sums) for name, value, sums in stored["sums"]}
        return cls(rows, sums, set(stored["backends"]), stored["tf32"])

    @classmethod
    def _from_format_1(cls, rows: list[Row], correct: list[Any]) -> "Results":
        """It counted only whole examples, so the other curves stay unknown."""
        results = cls()
        for size, degree, counts in correct:
            members = [row for row in rows if (row.size, row.start_degree) == (size, degree)]
            sums = np.full((len(CURVES), 3, len(counts[0])), np.nan)
            sums[0, :2], sums[0, 2] = counts, len(members)
            results.merge(cls(members, dict.fromkeys(keys_of(members[0]), sums), tf32=None))
        return results
