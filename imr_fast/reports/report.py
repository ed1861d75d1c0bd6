"""The records that an evaluation fills in: the report, its rows, and one example up close."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

FORMAT = 2
READOUTS = ("mean", "last")
STABILITY = ("stable_correct", "stable_incorrect", "unstable")
REGIMES = ("fixed point", "cycle", "chaos", "diverging")
SELECTIONS = ("vote", "convergence", "pooled", "any")  # ways to choose among restarts
ATTEMPTS = (1, 2)  # the k of pass@k

Figures = dict[str, Any]  # the content of report.json, or its section for one group


@dataclass(slots=True)
class Row:
    """The results of one example: a line of examples.csv. docs/formats.md describes them."""

    example: int
    updates: int = 0
    finite: bool = True
    stopped_by: str | None = None
    stopped_at: int | None = None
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
    groups: dict[str, Any] = field(default_factory=dict)  # such as {"size": 9}


class Report(Figures):
    """The results of an evaluation: a dict with the content of report.json.

    As the last expression of a notebook's cell, it shows its tables and plots.

    Attributes:
        rows: The results of each example, as in examples.csv.
    """

    rows: list[Row]

    def _repr_html_(self) -> str:
        from imr_fast.reports import write  # which imports this module

        return write.report_html(self)


class Difference(TypedDict):
    """A difference between two accuracies, with the ends of its 95% interval. All are shares."""

    accuracy: float
    low: float
    high: float


def paired_difference(first: ArrayLike, second: ArrayLike) -> Difference:
    """Subtract one accuracy from another that was measured on the same examples.

    The interval is Wald's with Bonett and Price's adjustment: it adds one example that only the
    first solves, and one that only the second does. Without them it would be far too narrow where
    the two seldom disagree.

    Args:
        first: (examples,) Whether each example was solved, or by what share of several seeds.
        second: (examples,) The same, for the accuracy that is subtracted.
    """
    differences = np.asarray(first, float) - np.asarray(second, float)
    count = len(differences) + 2
    centre = differences.sum() / count
    variance = (np.square(differences).sum() + 2) / count - centre**2
    margin = statistics.NormalDist().inv_cdf(0.975) * math.sqrt(variance / count)
    return Difference(
        accuracy=float(differences.mean()),
        low=max(-1.0, float(centre - margin)),
        high=min(1.0, float(centre + margin)),
    )


@dataclass
class Plane:
    """A trajectory on its first two principal components, from depth `first` on."""

    first: int
    path: np.ndarray  # (states, 2)
    explained: np.ndarray  # (2,): the share of the variance on each axis
    axes: tuple[np.ndarray, np.ndarray]  # the coordinates of a grid over the plane
    regions: np.ndarray | None  # whether the head is right at each point of that grid


@dataclass
class Portrait:
    """What a report draws of one example."""

    title: str
    x: Any
    target: Tensor
    predictions: dict[int, dict[str, Tensor]]  # by depth, then by readout
    correct: dict[str, list[bool]]  # by readout, at depths 1, 2, ...
    planes: list[Plane]
