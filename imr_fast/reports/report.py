"""A report and its rows, and reading one from disk."""

import os
from dataclasses import dataclass, field
from typing import Any

from imr_fast.errors import InputError
from imr_fast.files import path_of, read_json

FORMAT = 1
READOUTS = ("mean", "last")
STABILITY = ("stable_correct", "stable_incorrect", "unstable")
REGIMES = ("fixed point", "cycle", "chaos")
SELECTIONS = ("vote", "convergence", "pooled", "any")
ATTEMPTS = (1, 2)  # the k of pass@k

Figures = dict[str, Any]  # a report, or its section for one group


@dataclass(slots=True)
class Row:
    """One line of examples.csv. docs/formats.md describes the columns."""

    example: int
    size: int | float | str | None
    start_degree: int | float | str | None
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
    mean_wrong_cells: int | None = None
    last_wrong_cells: int | None = None
    lyapunov: float | None = None
    regime: str | None = None
    mean_ballot: str | None = None
    last_ballot: str | None = None
    groups: dict[str, Any] = field(default_factory=dict)  # all but the size and the start degree


class Report(Figures):
    """The content of report.json. `rows` holds the lines of examples.csv."""

    rows: list[Row]


def read_report(source: str | os.PathLike[str]) -> Figures:
    """Given its file, its folder or its run's folder."""
    given = path_of(source)
    candidates = [given / "report.json", given / "eval" / "report.json", given]
    path = next((path for path in candidates if path.is_file()), None)
    if path is None:
        raise InputError(f"{source}: is not a report.json, nor a folder that holds one")
    return read_json(path)


def groups_of(reports: list[Figures]) -> list[str]:
    """Those that have several values, each with as many examples in every report."""

    def sizes(report: Figures, name: str) -> dict[str, int]:
        return {value: group["examples"] for value, group in report.get(f"by_{name}", {}).items()}

    names = reports[0].get("grouped_by", ["start_degree", "size"])  # release 1 had these two
    return [
        name
        for name in names
        if len(first := sizes(reports[0], name)) > 1
        and all(sizes(report, name) == first for report in reports)
    ]


def further_curves(section: Figures) -> dict[str, Figures]:
    """All but the accuracy, by their labels. Release 1's reports have none."""
    usual = {"cell accuracy (%)": section.get("cell_accuracy"), "loss": section.get("loss")}
    curves = {label: curve for label, curve in usual.items() if curve}
    own = section.get("metrics", {})
    return curves | {f"{n} (own)" if n in curves else n: curve for n, curve in own.items()}


def scale_of(label: str) -> int:
    return 100 if label == "cell accuracy (%)" else 1
