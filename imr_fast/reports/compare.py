"""Several reports side by side: the mean ± sd over seeds, and paired differences between models."""

import csv
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from imr_fast.checkpoints.load import load
from imr_fast.core.identity import model_identity
from imr_fast.errors import InputError
from imr_fast.files import check_format, path_of, read_json, stored_identity, write_text
from imr_fast.migrate import earlier_model_hash, upgrade_report
from imr_fast.reports import write
from imr_fast.reports.report import FORMAT, READOUTS, Difference, Figures, Report, paired_difference
from imr_fast.reports.tables import (
    Entry,
    Table,
    Tables,
    caveats,
    in_markdown,
    precision_of,
    tables,
)

ALL_PAIRS_UP_TO = 8  # rows. Of more, each is paired with the first row and its other readout
_SAME_IN_A_TABLE = ("data_sha256", "depth", "stability_window")
_SAME_IN_A_ROW = ("noise", "precision", "burn_in", "early_stop", "halt")
_SAME_IN_A_ROW_IF_KNOWN = ("task", "trained_readout")
_SAME_EVALUATION = ("model_sha256", "seed", "accuracy", "stability")
_NEEDED = {*_SAME_IN_A_TABLE, "accuracy", "stability", "groups", "valid", "extrapolated"}


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. It prints as Markdown, and a notebook shows its plots too.

    Attributes:
        remarks: Sentences that a reader must know beside the tables.
        differences: By the labels of two rows, the first one's accuracy minus the second one's, as
            `{"accuracy": d, "low": l, "high": h}` with a paired 95% interval. It is None where a
            report came without the results of its examples.
    """

    remarks: list[str]
    differences: dict[tuple[str, str], Difference | None]
    _tables: Tables = field(repr=False)
    _entries: Sequence[Entry] = field(repr=False)

    @property
    def tables(self) -> list[Table]:
        """Each has a `title`, a `header` and `rows` of text."""
        return self._tables.all

    def __str__(self) -> str:
        parts = [*(table.markdown() for table in self.tables), *map(in_markdown, self.remarks)]
        return "\n\n".join(parts) + "\n"

    _repr_markdown_ = __str__

    def _repr_html_(self) -> str:
        return self._html(self._pictures())

    def _pictures(self) -> dict[str, bytes]:
        from imr_fast.reports import plots

        pictures = plots.accuracy_plots(self._entries)
        return {f"comparison-{name}": png for name, png in pictures.items()}

    def _html(self, pictures: dict[str, bytes]) -> str:
        return write.body_html("Comparison", self.remarks, self._tables, pictures)

    def _write(self, folder: Path) -> None:
        pictures = self._pictures()
        write.check_replaceable(folder, [*write.COMPARISON, *pictures])
        write.replace_pictures(folder, pictures, write.COMPARISON)
        write_text(folder / "comparison.md", str(self))
        write_text(folder / "comparison.html", write.page("Comparison", self._html(pictures)))


@dataclass(frozen=True)
class _Evaluation:
    name: str  # for messages
    report: Figures
    solved: np.ndarray | None  # (examples, 3): each one's number, and whether each readout is right


@dataclass
class _Entry(Entry):
    seeds: list[_Evaluation]


def compare(models: Mapping[str, Any], *, out: str | os.PathLike[str] | None = None) -> Comparison:
    """Put several models into the paper's tables, with the mean ± sd over seeds.

    Args:
        models: For each label, one report or a list with one for each seed. A report is the result
            of `run_evaluation` or `run_training`, or the path of its file, its folder or its run's
            folder. A label that ends in ":mean" or ":last" shows only that readout.
        out: A folder for comparison.html, comparison.md and the plots. By default nothing is
            written.

    Returns:
        The `tables`, the `remarks` on them, and the paired `differences` between their rows.

    Raises:
        InputError: If the reports differ in their data or depth, if those of one label are not
            seeds of one experiment, or if a run's report is not of its best checkpoint.
    """
    if not isinstance(models, Mapping) or not models:
        raise InputError('name at least one report, as in {"label": [report, ...]}')
    by_label = {str(label): _open_all(str(label), given) for label, given in models.items()}
    _check_comparable(list(by_label.values()))

    entries = _entries(by_label)
    differences = {}
    marked = {}
    for first, second in itertools.combinations(entries, 2):
        is_wanted = first is entries[0] or first.seeds is second.seeds
        if len(entries) > ALL_PAIRS_UP_TO and not is_wanted:
            continue
        found = _difference(first, second)
        differences[first.label, second.label] = found
        marked[first.marked, second.marked] = found

    remarks = _remarks(entries, list(differences.values()))
    comparison = Comparison(remarks, differences, tables(entries, "model", marked), entries)
    if out is not None:
        comparison._write(path_of(out))
    return comparison


def _open_all(label: str, given: Any) -> list[_Evaluation]:
    sources = given if isinstance(given, list | tuple) else [given]
    if not sources:
        raise InputError(f"{label!r} has no report")
    return [_open(source, f"report {n} of {label!r}") for n, source in enumerate(sources, 1)]


def _open(source: Any, name: str) -> _Evaluation:
    source = getattr(source, "report", source)  # a run's final evaluation
    if isinstance(source, str | os.PathLike):
        path = _report_file(source)
        report = _checked(read_json(path), str(source))
        _check_not_stale(path, report)
        return _Evaluation(
            str(source), report, _read_solved(path.with_name("examples.csv"), report)
        )
    if not isinstance(source, dict):
        raise InputError(f"{name}: is not a report, a path, or a run that was evaluated")
    solved = None
    if isinstance(source, Report):
        solved = np.array(
            [(row.example, row.mean_correct, row.last_correct) for row in source.rows]
        )
    return _Evaluation(name, _checked(dict(source), name), solved)


def _report_file(source: str | os.PathLike[str]) -> Path:
    given = path_of(source)
    for path in (given / "report.json", given / "eval" / "report.json", given):
        if path.is_file():
            return path
    raise InputError(
        f"{source}: is not a report.json, nor a folder that holds one; "
        "`imr-fast evaluate` makes a report"
    )


def _checked(report: Figures, name: str) -> Figures:
    check_format(report.get("format"), FORMAT, Path(name))
    missing = _NEEDED - report.keys()
    if missing:
        raise InputError(f"{name}: is not an evaluation report: it has no {min(missing)!r}")
    return upgrade_report(report)


def _check_not_stale(path: Path, report: Figures) -> None:
    """Refuse a run's eval/ unless it is the evaluation of that run's best checkpoint."""
    folder = path.absolute().parent
    best = folder.with_name("best.safetensors") if folder.name == "eval" else None
    if best and best.is_file() and not _is_report_of(best, report):
        raise InputError(
            f"{path}: is the evaluation of another checkpoint than {best.name} beside it; run "
            f"`imr-fast evaluate {best.parent} --data SOURCE`, and compare the new report"
        )


def _is_report_of(checkpoint: Path, report: Figures) -> bool:
    stated = stored_identity(checkpoint)
    if stated == report["model_sha256"]:
        return True
    # One of the two files may be older than the identity, and then only the weights can tell.
    try:
        model = load(checkpoint, dtype=torch.float64 if report["precision"] == "float64" else None)
    except InputError:  # the user's own model, which no file may cause to be built
        return stated is None
    return report["model_sha256"] in (model_identity(model), earlier_model_hash(model))


def _read_solved(path: Path, report: Figures) -> np.ndarray | None:
    """Read which examples were solved. Returns None unless the file agrees with the report."""
    columns = ["example", *(f"{readout}_correct" for readout in READOUTS)]
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            lines = sorted([int(line[name]) for name in columns] for line in csv.DictReader(file))
    except (OSError, KeyError, TypeError, ValueError, csv.Error):
        return None
    solved = np.array(lines)
    accuracies = [report["accuracy"][readout][-1] for readout in READOUTS]
    if len(solved) == report["examples"] and np.allclose(solved[:, 1:].mean(0), accuracies):
        return solved
    return None


def _check_comparable(by_label: list[list[_Evaluation]]) -> None:
    """Refuse reports of different data, and a row whose reports are not seeds of one experiment."""
    first = by_label[0][0]
    for each in itertools.chain(*by_label):
        for key in _SAME_IN_A_TABLE:
            if each.report[key] != first.report[key]:
                raise InputError(
                    f"{each.name}: cannot be compared with {first.name}: its {key} differs"
                )
    for seeds in by_label:
        for earlier, later in itertools.combinations(seeds, 2):
            one = earlier.report
            other = later.report
            known = [key for key in _SAME_IN_A_ROW_IF_KNOWN if one.get(key) and other.get(key)]
            for key in (*_SAME_IN_A_ROW, *known):
                if one[key] != other[key]:
                    raise InputError(
                        f"{later.name}: cannot share a row with {earlier.name}: its {key} differs; "
                        "label it apart"
                    )
            if all(one[key] == other[key] for key in _SAME_EVALUATION):
                raise InputError(
                    f"{later.name}: is the same evaluation as {earlier.name}, and would count twice"
                )


def _entries(by_label: Mapping[str, list[_Evaluation]]) -> list[_Entry]:
    """Make each label's rows: one for the readout that it names, or else one for each."""
    entries = []
    for label, seeds in by_label.items():
        reports = [seed.report for seed in seeds]
        name, _, named = label.rpartition(":")
        if named not in READOUTS:
            entries += [_Entry(f"{label} {r}".strip(), r, reports, seeds) for r in READOUTS]
        elif not name or all(f"{name}:{readout}" in by_label for readout in READOUTS):
            entries.append(_Entry(f"{name} {named}".strip(), named, reports, seeds))
        else:
            entries.append(_Entry(name, named, reports, seeds))
    return entries


def _difference(first: _Entry, second: _Entry) -> Difference | None:
    """Pair two rows example by example, after averaging each example over a row's seeds."""
    seeds = [*first.seeds, *second.seeds]
    solved = [seed.solved for seed in seeds if seed.solved is not None]
    same_examples = all(np.array_equal(each[:, 0], solved[0][:, 0]) for each in solved)
    if len(solved) < len(seeds) or not same_examples:
        is_one_report = first.seeds is second.seeds and len(first.seeds) == 1
        return first.reports[0].get("mean_minus_last") if is_one_report else None
    of_first, of_second = np.split(np.stack(solved), [len(first.seeds)])
    return paired_difference(
        of_first[:, :, 1 + READOUTS.index(first.readout)].mean(0),
        of_second[:, :, 1 + READOUTS.index(second.readout)].mean(0),
    )


def _remarks(entries: list[_Entry], differences: list[Difference | None]) -> list[str]:
    def listed(values: Mapping[str, object]) -> str:
        return ", ".join(f"{label}: {value}" for label, value in values.items())

    seeds = {entry.label: len(entry.reports) for entry in entries}
    lines = [f"Reports in each row, with ± their sample standard deviation: {listed(seeds)}."]
    if differences and max(seeds.values()) > 1:
        lines.append(
            "An interval allows for the choice of examples. It takes the seeds as given, so read "
            "it together with the ± between them."
        )
    if None in differences:
        lines.append("A difference needs the examples.csv of each report, on the same examples.")
    if any(entry.is_extrapolated for entry in entries):
        lines.append("* Extrapolated, since examples were stopped early.")
    for key, meaning in (
        ("non_finite", "Non-finite examples, which count as unsolved"),
        ("rerun_in_float32", "Examples that overflowed float16, and ran in float32"),
    ):
        counts = {e.label: sum(e.figures(key)) for e in entries if any(e.figures(key))}
        if counts:
            lines.append(f"{meaning}: {listed(counts)}.")
    if len({entry.reports[0]["precision"] for entry in entries}) > 1:
        names = {e.label: " and ".join(sorted(set(map(precision_of, e.reports)))) for e in entries}
        lines.append(f"The precisions differ: {listed(names)}.")
    for key in ("noise", "burn_in", "task"):
        values = {entry.label: entry.reports[0][key] for entry in entries}
        if len(set(values.values()) - {None}) > 1:
            lines.append(f"The {key.replace('_', '-')} differs: {listed(values)}.")

    labels_by_caveat: dict[str, list[str]] = {}
    for entry in entries:
        for caveat in dict.fromkeys(itertools.chain(*map(caveats, entry.reports))):
            labels_by_caveat.setdefault(caveat, []).append(entry.label)
    for caveat, labels in labels_by_caveat.items():
        lines.append(caveat if len(labels) == len(entries) else f"{', '.join(labels)}: {caveat}")
    return lines
