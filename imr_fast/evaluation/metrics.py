"""The figures of an evaluation: for each example, for each depth, and for the report.

To add a figure for each example, give `Row` a field, and fill it in `_describe_finite`. It then
appears in examples.csv. To sum it up in report.json, add a line to `summarise`.
"""

import collections
import copy
import hashlib
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from imr_fast import tasks
from imr_fast.core.task import LabelledBatch
from imr_fast.core.tensors import by_example, select_rows
from imr_fast.data.dataset import DataSet, Puzzles, Rows, chunks
from imr_fast.engine.lyapunov import DIVERGING, FIXED_BELOW
from imr_fast.errors import InputError
from imr_fast.evaluation.job import LOSS, WRONG, Job
from imr_fast.evaluation.resume import EVERYONE, Key, Results, Value, keys_of
from imr_fast.evaluation.scoring import Answers
from imr_fast.reports.report import (
    ATTEMPTS,
    READOUTS,
    REGIMES,
    SELECTIONS,
    STABILITY,
    Figures,
    Row,
    paired_difference,
)
from imr_fast.tasks.arc import Augmentation

CURVES = ("accuracy", "cell_accuracy", "loss")  # and then the user's metrics
STOPPED_BY = (None, "halt", "settled")
HALTED, SETTLED = 1, 2

Group = Callable[[Any, Tensor], Any] | Sequence[Any] | Tensor | np.ndarray


# Groups


def as_json(values: Any) -> list[Value]:
    """Return a group's values in their order, as whole numbers or text."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return [each if each is None or type(each) in (int, str) else _plain(each) for each in values]


def _plain(value: Any) -> Value:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.item()
    return value if type(value) is int else str(value)


class Groups:
    """The user's own groups: by name, a value for each example, or a function of (x, target)."""

    def __init__(self, given: Mapping[str, Group] | Group | None, examples: int) -> None:
        if not isinstance(given, Mapping):
            given = {} if given is None else {"group": given}
        self.given: dict[str, Any] = {}
        for name, group in given.items():
            if not isinstance(name, str):
                raise InputError(f"groups: a name must be text, not {name!r}")
            if not callable(group) and np.shape(group) != (examples,):
                raise InputError(
                    f"the group {name!r} needs a value for each of the {examples:,} examples, or "
                    f"a function of (x, target); it has shape {tuple(np.shape(group))}"
                )
            self.given[name] = group if callable(group) else as_json(group)

    def of(self, examples: np.ndarray, x: Any, target: Tensor) -> dict[str, list[Value]]:
        """Return each group's values for a batch of those examples."""
        found = {}
        for name, group in self.given.items():
            if not callable(group):
                found[name] = [group[example] for example in examples.tolist()]
                continue
            values = group(x, target)
            if np.shape(values) != (len(target),):
                raise InputError(f"the group {name!r} must return one value for each example")
            found[name] = as_json(values)
        return found


# For each depth


def curve_terms(
    measures: np.ndarray, finite: np.ndarray, cells: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return what each example adds to `Results.sums`: (examples, curves, 3, depths).

    Once non-finite, an example has every cell wrong, and is left out of the loss and the metrics.

    Args:
        measures: (depths, examples, measures, readouts), those of `Job.measure`.
        finite: (depths, examples).
        cells: (examples,), the number that are scored.
        weights: (examples,), in the mean loss.
    """
    measures = measures.transpose(1, 2, 3, 0)
    examples, count, _, depths = measures.shape
    terms = np.ones((examples, 1 + count, 3, depths))
    terms[:, 0, :2] = measures[:, WRONG] == 0
    terms[:, 1:, :2] = measures
    terms[:, 1 + WRONG, :2] = cells[:, None, None] - measures[:, WRONG]
    terms[:, 1 + WRONG, 2] = cells[:, None]
    terms[:, 1 + LOSS, 2] = weights[:, None]
    if not finite.all():
        is_broken = ~finite.T[:, None, None]
        np.copyto(terms[:, :, :2], 0, where=is_broken)
        np.copyto(terms[:, 1 + LOSS :, 2:], 0, where=is_broken)
    return terms


# For each example


class Outcomes:
    """What the windows have shown of `count` trajectories. Each array has an entry for each."""

    def __init__(self, count: int, first_scored_depth: int) -> None:
        self.updates = np.zeros(count, np.int64)
        self.finite: np.ndarray = np.ones(count, bool)
        self.stopped_by = np.zeros(count, np.int8)  # a place in STOPPED_BY
        self.stopped_at = np.zeros(count, np.int32)
        self.wrong_cells = np.zeros((count, len(READOUTS)), np.int32)
        self.settled_at = np.full((count, len(READOUTS)), first_scored_depth, np.int32)
        self.residual = np.zeros(count, np.float32)
        self.period = np.zeros(count, np.int32)  # 0 for none
        self.logit_change = np.zeros(count, np.float32)  # only with restarts
        self.lyapunov = np.zeros(count, np.float32)
        self.regime = np.full(count, DIVERGING, np.int8)  # which a non-finite one stays

    def __getitem__(self, index: Any) -> "Outcomes":
        some = copy.copy(self)
        vars(some).update({name: values[index] for name, values in vars(self).items()})
        return some


def _fill(rows: list[Row], name: str, values: Any) -> None:
    values = values.tolist() if isinstance(values, np.ndarray | Tensor) else values
    for row, value in zip(rows, values, strict=True):
        setattr(row, name, value)


def describe(
    rows: list[Row],
    job: Job,
    labelled: LabelledBatch,
    outcomes: Outcomes,
    answers: Answers | None,
    election: "Election | None",
) -> None:
    """Fill in the rows of finished examples. The first restart gives the main figures.

    Args:
        labelled: The examples, on the CPU.
        outcomes: Arrays that begin with (examples, restarts).
        answers: Tensors that begin the same. Those of a non-finite trajectory mean nothing, and
            there may be none if all are.
    """
    options = job.options
    first = outcomes[:, 0]
    _fill(rows, "updates", outcomes.updates.sum(1))
    _fill(rows, "finite", first.finite)
    if options.stops:
        earliest = np.where(outcomes.stopped_by, outcomes.stopped_at, options.depth).argmin(1)
        stops = outcomes[np.arange(len(rows)), earliest]
        _fill(rows, "stopped_by", [STOPPED_BY[place] for place in stops.stopped_by])
        _fill(rows, "stopped_at", [depth or None for depth in stops.stopped_at.tolist()])
    if options.lyapunov:
        _fill(rows, "regime", [REGIMES[place] for place in first.regime])
    if options.max_confidence:
        _fill(rows, "max_confidence_correct", [False] * len(rows))
    if options.restarts > 1:
        for name, is_correct in _choose_restarts(job, labelled, outcomes, answers).items():
            _fill(rows, f"{name}_correct", is_correct)

    kept = np.flatnonzero(first.finite)
    if answers is not None and len(kept):
        finite_rows = [rows[place] for place in kept]
        predictions = select_rows(answers.predictions, (kept, 0))
        labelled = labelled.select(kept)
        _describe_finite(finite_rows, job, labelled, first[kept], predictions)
        if election is not None:
            election.mark(finite_rows, labelled.x, predictions)


def _describe_finite(
    rows: list[Row],
    job: Job,
    labelled: LabelledBatch,
    outcomes: Outcomes,
    predictions: dict[str, Tensor],
) -> None:
    options = job.options
    _fill(rows, "residual", outcomes.residual)
    _fill(rows, "fixed", outcomes.residual < FIXED_BELOW)
    _fill(rows, "period", [period or None for period in outcomes.period.tolist()])
    if options.lyapunov:
        _fill(rows, "lyapunov", outcomes.lyapunov)
    if options.max_confidence:
        is_correct = labelled.differences(predictions["max_confidence"]) == 0
        _fill(rows, "max_confidence_correct", is_correct)

    window_from = options.depth - job.stability_window + 1
    window_from += int(job.is_scored[window_from:].argmax())
    for place, (name, valid) in enumerate(_validity(job, labelled, predictions).items()):
        wrong_cells = outcomes.wrong_cells[:, place]
        settled_at = outcomes.settled_at[:, place]
        stability = np.where(settled_at <= window_from, wrong_cells > 0, 2)
        _fill(rows, f"{name}_correct", wrong_cells == 0)
        _fill(rows, f"{name}_wrong_cells", wrong_cells)
        _fill(rows, f"{name}_valid", valid)
        _fill(rows, f"{name}_settled_at", settled_at)
        _fill(rows, f"{name}_stability", [STABILITY[each] for each in stability.tolist()])
        _fill(rows, f"{name}_answer", _answer_digests(labelled, predictions[name]))


def _validity(
    job: Job, labelled: LabelledBatch, predictions: dict[str, Tensor]
) -> dict[str, list[bool | None]]:
    """Check each readout's answers by the task's rules, and only once where both agree."""
    mean, last = (predictions[name] for name in READOUTS)
    of_mean = tasks.validity(job.task, labelled.x, mean)
    of_last = list(of_mean)
    others = np.flatnonzero(by_example(mean != last).any(1).numpy())
    if len(others):
        verdicts = tasks.validity(job.task, *select_rows((labelled.x, last), others))
        for row, verdict in zip(others.tolist(), verdicts, strict=True):
            of_last[row] = verdict
    return {"mean": of_mean, "last": of_last}


def _digest(content: Any) -> str:
    """Hash bytes. The letter keeps a spreadsheet from reading the result as a number."""
    return "h" + hashlib.sha256(content).hexdigest()[:15]


def _answer_digests(labelled: LabelledBatch, predictions: Tensor) -> list[str]:
    """Hash each answer, with the target's own mark on the cells that are not scored."""
    is_real = predictions.is_floating_point() or labelled.target.is_floating_point()
    dtype = torch.float64 if is_real else torch.int64
    marked = torch.where(labelled.scored, predictions.to(dtype), labelled.target.to(dtype))
    return list(map(_digest, by_example(marked).contiguous().numpy()))


def _choose_restarts(
    job: Job, labelled: LabelledBatch, outcomes: Outcomes, answers: Answers | None
) -> dict[str, np.ndarray]:
    """Tell for each way of choosing among the finite restarts whether it solves each example."""
    finite = outcomes.finite
    examples, restarts = finite.shape
    if answers is None:
        return dict.fromkeys(SELECTIONS, np.zeros(examples, bool))
    repeated = labelled.select(np.arange(examples).repeat(restarts))
    predictions = answers.predictions[job.readout].flatten(0, 1)
    is_correct = (repeated.differences(predictions) == 0).numpy().reshape(finite.shape) & finite

    digests = np.array(_answer_digests(repeated, predictions)).reshape(finite.shape)
    votes = np.zeros(finite.shape, int)
    for example, counts in enumerate(finite):
        tally = collections.Counter(digests[example, counts].tolist())
        votes[example, counts] = [tally[digest] for digest in digests[example, counts]]
    calmest = np.where(finite, outcomes.logit_change, np.inf).argmin(1)

    logits = answers.logits[job.readout]
    logits[~finite] = torch.nan
    pooled = labelled.differences(labelled.predict(logits.nanmean(1))) == 0
    return {
        "vote": is_correct[np.arange(examples), votes.argmax(1)],
        "convergence": is_correct[np.arange(examples), calmest],
        "pooled": pooled.numpy() & finite.any(1),
        "any": is_correct.any(1),
    }


class Election:
    """pass@k: a puzzle's augmentations vote on each of its answers, as for ARC."""

    def __init__(self, data: DataSet) -> None:
        (self._part,) = data.parts
        self._puzzles = cast(Puzzles, self._part.puzzles)

    @classmethod
    def of(cls, data: DataSet, *, insists: bool) -> "Election | None":
        """Return an election if the caller insists, or the puzzles' names record augmentations."""
        puzzles = data.parts[0].puzzles
        cells = data.parts[0].inputs.shape[-1]
        names: list[str] = []
        is_square = math.isqrt(cells) ** 2 == cells
        if puzzles and is_square and puzzles.identifiers.max() < len(puzzles.names):
            names = [puzzles.names[number] for number in np.unique(puzzles.identifiers)]
        if insists and not names:
            raise InputError(
                f"{data.name}: voting needs a token folder of square grids, with each puzzle's "
                "name in identifiers.json, as HRM's and TRM's builders write it for ARC"
            )
        is_augmented = any(Augmentation.named(name).puzzle != name for name in names)
        return cls(data) if insists or is_augmented else None

    def mark(self, rows: list[Row], x: Any, predictions: dict[str, Tensor]) -> None:
        """Note in each row what its readouts vote for."""
        questions = (x if isinstance(x, Tensor) else x[0]).numpy()
        for name in READOUTS:
            examples = zip(rows, predictions[name].numpy(), questions, strict=True)
            ballots = [self._ballot(row.example, *grids) for row, *grids in examples]
            _fill(rows, f"{name}_ballot", ballots)

    def count(self, rows: list[Row]) -> Figures:
        """Return pass@k. Each puzzle counts alike, and a tie goes to the earlier answer."""
        by_number = {row.example: row for row in rows}
        puzzles = self._questions().values()

        def passes(answer: str, examples: list[int], readout: str, attempts: int) -> bool:
            voters = (by_number[example] for example in examples if example in by_number)
            ballots = (getattr(row, f"{readout}_ballot") for row in voters)
            return answer in dict(collections.Counter(filter(None, ballots)).most_common(attempts))

        def share(readout: str, attempts: int) -> float:
            return statistics.fmean(
                statistics.fmean(
                    passes(answer, examples, readout, attempts)
                    for (_, answer), examples in questions.items()
                )
                for questions in puzzles
            )

        figures = {f"pass@{k}": {name: share(name, k) for name in READOUTS} for k in ATTEMPTS}
        return {**figures, "voted_puzzles": len(puzzles)}

    def _augmentation(self, example: int) -> Augmentation:
        return Augmentation.named(self._puzzles.names[self._puzzles.identifiers[example]])

    def _ballot(self, example: int, tokens: np.ndarray, question: np.ndarray) -> str:
        grid = self._augmentation(example).undone(tokens, question)
        return _digest(repr(grid.shape).encode() + grid.tobytes())

    def _questions(self) -> dict[str, dict[tuple[str, str], list[int]]]:
        """Return the examples by puzzle, and then by their original input and answer."""
        found: dict[str, Any] = collections.defaultdict(lambda: collections.defaultdict(list))
        both = zip(chunks(self._part.inputs), chunks(cast(Rows, self._part.labels)), strict=True)
        for (first, inputs), (_, labels) in both:
            for example, (x, label) in enumerate(zip(inputs, labels, strict=True), first):
                question = self._ballot(example, x, x), self._ballot(example, label, x)
                found[self._augmentation(example).puzzle][question].append(example)
        return found


# For the report


def summarise(results: Results, job: Job, election: Election | None) -> Figures:
    """Return the figures of report.json."""
    rows, options = results.rows, job.options
    finite = [row for row in rows if row.finite]
    periods = collections.Counter(row.period for row in finite)
    by_group = _by_group(results, job)
    figures = {
        **_section(rows, results.sums[EVERYONE], job),
        "mean_minus_last": paired_difference(
            [row.mean_correct for row in rows], [row.last_correct for row in rows]
        ),
        "valid": None,
        "non_fixed_rate": statistics.fmean(row.fixed is False for row in rows),
        "groups": {
            "fixed": _stability([row for row in finite if row.fixed]),
            "non_fixed": _stability([row for row in finite if not row.fixed]),
        },
        **{f"by_{name}": sections for name, sections in by_group.items()},
        "periods": {str(p or "none"): periods[p] for p in sorted(periods, key=lambda p: p or 1e9)},
        "non_finite": len(rows) - len(finite),
    }
    if finite and all(row.mean_valid is not None for row in finite):
        figures["valid"] = {name: _share(rows, f"{name}_valid") for name in READOUTS}
    if options.restarts > 1:
        figures["restart_accuracy"] = {name: _share(rows, f"{name}_correct") for name in SELECTIONS}
    if options.max_confidence:
        figures["max_confidence_accuracy"] = _share(rows, "max_confidence_correct")
    if election is not None:
        figures |= election.count(rows)
    return {
        **figures,
        **_stopping(rows, job, figures.keys() - {"examples", "voted_puzzles"}),
        "grouped_by": list(by_group),
        "rerun_in_float32": sum(row.rerun_in_float32 for row in rows),
        "tf32": results.tf32,
    }


def _share(rows: list[Row], name: str) -> float:
    return sum(bool(getattr(row, name)) for row in rows) / len(rows)


def _stability(rows: list[Row]) -> Figures:
    counts = {}
    shares = {}
    for readout in READOUTS:
        tally = collections.Counter(getattr(row, f"{readout}_stability") for row in rows)
        counts[readout] = {name: tally[name] for name in STABILITY}
        shares[readout] = {name: tally[name] / len(rows) if rows else None for name in STABILITY}
    return {"examples": len(rows), "stability": shares, "stability_counts": counts}


def _as_curves(values: np.ndarray) -> dict[str, list[float | None]]:
    """Turn (readouts, depth) into lists, with None for what is not known. JSON has no NaN."""
    curves = values.tolist()
    for readout, depth in np.argwhere(~np.isfinite(values)).tolist():
        curves[readout][depth] = None
    return dict(zip(READOUTS, curves, strict=True))


def _section(rows: list[Row], sums: np.ndarray, job: Job) -> Figures:
    """Return the figures that the report has for all examples, and for each group."""
    with np.errstate(invalid="ignore", divide="ignore"):
        means = sums[:, :2] / sums[:, 2:]
    means[..., ~job.is_scored[1:]] = np.nan
    curves = list(map(_as_curves, means))
    section = _stability(rows) | dict(zip(CURVES, curves, strict=False))
    section["metrics"] = dict(zip(job.metrics, curves[len(CURVES) :], strict=True))
    if not job.has_loss:
        section["loss"] = None
    derive = job.task.figures_from_loss
    for name in derive(0.0) if job.has_loss else ():
        derived = [[derive(loss)[name] for loss in curve] for curve in means[1 + LOSS].tolist()]
        section[name] = _as_curves(np.array(derived))

    finite = [row for row in rows if row.finite]

    def median(name: str) -> float:
        return statistics.median([getattr(row, name) for row in finite] or [0])

    section["median_settled_at"] = {name: median(f"{name}_settled_at") for name in READOUTS}
    if job.options.lyapunov:
        exponent = median("lyapunov")  # −∞ where the step forgets its state altogether
        section["median_lyapunov"] = exponent if finite and math.isfinite(exponent) else None
    return section


def _order(key: Key) -> tuple[float, str]:
    """Sort numbers by their value, and then text."""
    try:
        number = float(str(key[1]))
    except ValueError:
        number = math.inf
    return math.inf if math.isnan(number) else number, str(key[1])


def _by_group(results: Results, job: Job) -> dict[str, dict[str, Figures]]:
    members = collections.defaultdict(list)
    for row in results.rows:
        for key in keys_of(row)[1:]:
            members[key].append(row)
    names = ["start_degree", "size", *(name for name, _ in members)]  # every report has these two
    found: dict[str, dict[str, Figures]] = {name: {} for name in names}
    for name, value in sorted(members, key=_order):
        found[name][str(value)] = _section(members[name, value], results.sums[name, value], job)
    return found


def _stopping(rows: list[Row], job: Job, figures: Iterable[str]) -> Figures:
    """Count the updates, and if any example stopped early, mark all `figures` as extrapolated."""
    updates = sum(row.updates for row in rows)
    stops = [row.stopped_at for row in rows if row.stopped_at]
    extrapolated = None
    if stops:
        extrapolated = {
            "figures": sorted(figures),
            "after_depth": min(stops),
            "mean": "completed from the last window's mean; a halted example keeps its answer",
            "last": "not computed: repeats the last window that ran, so it is only a guess",
        }
    return {
        "updates": updates,
        "updates_saved": len(rows) * job.options.depth * job.options.restarts - updates,
        "stopped_examples": len(stops),
        "extrapolated": extrapolated,
    }
