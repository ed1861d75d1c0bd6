"""The files of a finished evaluation."""

import csv
import dataclasses
import json
from pathlib import Path

from imr_fast.core.task import Task, overrides
from imr_fast.files import replacing, write_bytes, write_text
from imr_fast.reports import drawings, ownership
from imr_fast.reports.page import page
from imr_fast.reports.plots import accuracy_plots
from imr_fast.reports.portrait import Portrait
from imr_fast.reports.report import FORMAT, Report, Row
from imr_fast.reports.tables import Table, entries_of, remarks, tables

_RECORDED = ("model_sha256", "data_sha256", "device", "median_settled_at", "periods", "versions")


def _cell(value: object) -> object:
    """Keep a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return int(value) if isinstance(value, bool) else value
    is_formula = value.lstrip()[:1] in tuple("=+-@") or value[:1] in tuple("\t\r")
    return f"'{value}" if is_formula else value


def _write_rows(path: Path, report: Report) -> None:
    names = [field.name for field in dataclasses.fields(Row) if field.name != "groups"]
    groups = list(dict.fromkeys(name for row in report.rows for name in row.groups))
    # Newer columns come last, so that the older ones keep their places.
    place = names.index("rerun_in_float32")
    names[place:place] = ["data", "format"]
    shared = {"data": report["data"], "format": FORMAT}
    with (
        replacing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow([*names, *(f"group_{name}" for name in groups)])
        for row in report.rows:
            values = [shared[name] if name in shared else getattr(row, name) for name in names]
            writer.writerow(map(_cell, [*values, *map(row.groups.get, groups)]))


def _plain(value: object) -> str:
    return (
        ", ".join(f"{k}: {v}" for k, v in value.items()) if isinstance(value, dict) else str(value)
    )


def write_figures(folder: Path, report: Report) -> None:
    _write_rows(folder / "examples.csv", report)
    write_text(folder / "report.json", json.dumps(report))


def write_page(folder: Path, report: Report, portrait: Portrait | None, task: Task) -> None:
    entries = entries_of(report)
    pictures = accuracy_plots(entries)
    if portrait is not None:
        pictures["trajectory.png"] = drawings.trajectory_picture(portrait)
        if overrides(task, "draw"):
            pictures["predictions.png"] = drawings.predictions_picture(portrait, task)
    earlier = [
        path for path in ownership.written_in(folder, ownership.REPORT) if path.suffix == ".png"
    ]
    for name, png in pictures.items():
        # One of the user's own keeps its place. The page holds ours all the same.
        if folder / name in earlier or not (folder / name).exists():
            write_bytes(folder / name, png)
    record = Table("Record", ["", ""], [[key, _plain(report[key])] for key in _RECORDED])
    title = f"{report['model']} on {report['data']}"
    html = page(title, remarks(report), [*tables(entries), record], pictures)
    write_text(folder / "report.html", html)
    for path in earlier:
        if path.name not in pictures:
            path.unlink()
