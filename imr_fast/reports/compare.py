"""Several reports side by side, with the mean ± sd over seeds."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from imr_fast.errors import InputError
from imr_fast.files import check_format, path_of, write_bytes, write_text
from imr_fast.reports import ownership
from imr_fast.reports.page import page
from imr_fast.reports.report import FORMAT, READOUTS, Figures, read_report
from imr_fast.reports.tables import Entry, Table, precision_of, tables
from imr_fast.reports.text import in_markdown

_COMPARABLE = ("data_sha256", "depth", "stability_window")
# With their values in the reports that do not state them.
_CONDITIONS = {"noise": 0, "precision": None, "burn_in": 0, "early_stop": False, "halt": False}
_SAME_RUN = ("model_sha256", "seed", "accuracy", "stability")
_NEEDED = {*_COMPARABLE, "accuracy", "stability", "groups", "valid", "extrapolated", "by_size"}


@dataclass(frozen=True)
class Comparison:
    """Each table has a `title`, a `header` and `rows` of text. It prints as Markdown."""

    tables: list[Table]
    remarks: list[str]

    def __str__(self) -> str:
        return "\n\n".join([*map(_markdown, self.tables), *map(in_markdown, self.remarks)]) + "\n"

    _repr_markdown_ = __str__


def _report(source: Any, place: str) -> tuple[str, Figures]:
    """A name for messages, and the report."""
    source = getattr(source, "report", source)  # a run's final evaluation
    if isinstance(source, str | os.PathLike):
        place, source = str(source), read_report(source)
    if not isinstance(source, dict):
        raise InputError(f"{place}: is not a report, a path, or a run that was evaluated")
    check_format(source.get("format"), FORMAT, Path(place))
    if missing := sorted(_NEEDED - source.keys()):
        raise InputError(f"{place}: is not an evaluation report: it has no {missing[0]!r}")
    return place, source


def _check_poolable(named: list[tuple[str, Figures]]) -> None:
    """The reports of one row are seeds: each another run of the same experiment."""
    for (place, report), (other, earlier) in itertools.combinations(reversed(named), 2):
        for key, usual in _CONDITIONS.items():
            if report.get(key, usual) != earlier.get(key, usual):
                raise InputError(
                    f"{place}: cannot share a row with {other}: its {key} differs; label it apart"
                )
        if all(report.get(key) == earlier.get(key) for key in _SAME_RUN):
            raise InputError(f"{place}: is the same evaluation as {other}, and would count twice")


def _entries(models: Mapping[str, Any]) -> list[Entry]:
    entries, first = [], None
    for label, sources in models.items():
        sources = sources if isinstance(sources, list | tuple) else [sources]
        named = [_report(source, f"report {n} of {label!r}") for n, source in enumerate(sources, 1)]
        if not named:
            raise InputError(f"{label!r} has no report")
        for place, report in named:
            first = first or (place, report)
            if key := next((key for key in _COMPARABLE if report[key] != first[1][key]), None):
                raise InputError(f"{place}: cannot be compared with {first[0]}: its {key} differs")
        _check_poolable(named)
        reports, (name, _, readout) = [r for _, r in named], str(label).rpartition(":")
        if readout in READOUTS:
            entries.append(Entry(name or readout, readout, reports))
        else:
            entries += [Entry(f"{label} {each}".strip(), each, reports) for each in READOUTS]
    return entries


def _markdown(table: Table) -> str:
    rows = [f"| {' | '.join(map(in_markdown, line))} |" for line in (table.header, *table.rows)]
    rule = f"| {' | '.join(['---'] * len(table.header))} |"
    return "\n".join([f"{in_markdown(table.title)}\n", rows[0], rule, *rows[1:]])


def compare(models: Mapping[str, Any], *, out: str | os.PathLike[str] | None = None) -> Comparison:
    """The paper's tables for several models, with the mean ± sd over seeds.

    Args:
        models: By label, a report for each seed: itself, its path, or its run. A label that ends
            in ":mean" or ":last" shows only that readout.
        out: A folder for comparison.html, comparison.md and the plots.
    """
    if not isinstance(models, Mapping) or not models:
        raise InputError('name at least one report, as in {"label": [report, ...]}')
    entries = _entries(models)
    found = tables(entries, "model")
    seeds = ", ".join(f"{entry.label}: {len(entry.reports)}" for entry in entries)
    remarks = [f"Reports in each row, with ± their sample standard deviation: {seeds}."]
    if any(entry.marked != entry.label for entry in entries):
        remarks.append("* Extrapolated, since examples were stopped early.")
    if lost := [
        f"{e.label}: {n}" for e in entries if (n := sum(r["non_finite"] for r in e.reports))
    ]:
        remarks.append(f"Non-finite examples, which count as unsolved: {', '.join(lost)}.")
    reruns = {e.label: sum(r.get("rerun_in_float32", 0) for r in e.reports) for e in entries}
    if again := [f"{label}: {count}" for label, count in reruns.items() if count]:
        remarks.append(f"Examples that overflowed float16, and ran in float32: {', '.join(again)}.")
    if len({report.get("precision") for entry in entries for report in entry.reports}) > 1:
        each = [
            f"{e.label}: {' and '.join(sorted({*map(precision_of, e.reports)}))}" for e in entries
        ]
        remarks.append(f"The precisions differ: {', '.join(each)}.")
    for key in ("noise", "burn_in"):
        values = {entry.label: entry.reports[0].get(key, 0) for entry in entries}
        if len(set(values.values())) > 1:
            each = [f"{label}: {value}" for label, value in values.items()]
            remarks.append(f"The {key.replace('_', '-')} differs: {', '.join(each)}.")
    notes = [note for e in entries for report in e.reports for note in report.get("notes", [])]
    remarks += dict.fromkeys(notes)
    comparison = Comparison(found, remarks)
    if out is not None:
        from imr_fast.reports.plots import accuracy_plots  # matplotlib is slow to import

        folder, pictures = path_of(out), accuracy_plots(entries)
        files = {f"comparison-{name}": png for name, png in pictures.items()}
        ownership.check_replaceable(folder, [*ownership.COMPARISON, *files])
        stale = set(ownership.written_in(folder, ownership.COMPARISON[2:]))
        for name, png in files.items():
            write_bytes(folder / name, png)
        write_text(folder / "comparison.md", str(comparison))
        write_text(folder / "comparison.html", page("Comparison", remarks, found, pictures))
        for path in stale - {folder / name for name in files}:
            path.unlink()
    return comparison
