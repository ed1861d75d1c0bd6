"""Several reports side by side, with the mean ± sd over seeds."""

from pathlib import Path

from imr_fast.errors import InputError
from imr_fast.evaluation.page import page
from imr_fast.evaluation.plots import accuracy_plots
from imr_fast.evaluation.report import FORMAT
from imr_fast.evaluation.results import READOUTS
from imr_fast.evaluation.tables import Entry, Figures, Table, precision_of, tables
from imr_fast.files import check_format, read_json, write_bytes, write_text

_COMPARABLE = ("data_sha256", "depth", "stability_window")


def read_report(source: str) -> Figures:
    """A report, given its file, its folder or its run's folder."""
    candidates = [Path(source, "report.json"), Path(source, "eval", "report.json"), Path(source)]
    path = next((path for path in candidates if path.is_file()), None)
    if path is None:
        raise InputError(f"{source}: is not a report.json, nor a folder that holds one")
    report = read_json(path)
    check_format(report.get("format"), FORMAT, path)
    needed = {*_COMPARABLE, "accuracy", "stability", "groups", "valid", "extrapolated", "by_size"}
    if missing := sorted(needed - report.keys()):
        raise InputError(f"{path}: is not an evaluation report: it has no {missing[0]!r}")
    return report


def _entries(rows: list[str]) -> list[Entry]:
    """From LABEL[:READOUT]=REPORT,REPORT,... for each model. Bare reports are seeds of one."""
    bare = [row for row in rows if "=" not in row or Path(row).exists()]
    groups = [("", bare)] if bare else []
    for row in rows:
        if row not in bare:
            label, _, sources = row.partition("=")
            groups.append((label, sources.split(",")))
    entries, first = [], None
    for label, paths in groups:
        reports = [read_report(path) for path in paths]
        for path, report in zip(paths, reports, strict=True):
            first = first or (path, report)
            if key := next((key for key in _COMPARABLE if report[key] != first[1][key]), None):
                raise InputError(f"{path}: cannot be compared with {first[0]}: its {key} differs")
        name, _, readout = label.rpartition(":")
        if readout in READOUTS:
            entries.append(Entry(name or readout, readout, reports))
        else:
            entries += [Entry(f"{label} {each}".strip(), each, reports) for each in READOUTS]
    return entries


def markdown(table: Table) -> str:
    lines = [table.header, ["---"] * len(table.header), *table.rows]
    escaped = [[cell.replace("|", r"\|").replace("<", "&lt;") for cell in line] for line in lines]
    return "\n".join([f"{table.title}\n", *(f"| {' | '.join(line)} |" for line in escaped)])


def compare(rows: list[str], out: Path | None) -> tuple[list[Table], list[str]]:
    """The tables and remarks; with `out`, also a page, Markdown and plots there."""
    if not rows:
        raise InputError("name at least one report")
    entries = _entries(rows)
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
    if out is not None:
        pictures = accuracy_plots(entries)
        for name, png in pictures.items():
            write_bytes(out / f"comparison-{name}", png)
        write_text(out / "comparison.md", "\n\n".join([*map(markdown, found), *remarks]) + "\n")
        write_text(out / "comparison.html", page("Comparison", remarks, found, pictures))
    return found, remarks
