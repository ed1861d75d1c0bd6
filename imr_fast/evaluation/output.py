"""The files of a finished evaluation."""

import csv
import dataclasses
import json
from pathlib import Path

from imr_fast.data.dataset import DataSet
from imr_fast.engine.reasoner import Reasoner
from imr_fast.evaluation import drawings, precision
from imr_fast.evaluation.batch import device_of
from imr_fast.evaluation.options import Options
from imr_fast.evaluation.page import page
from imr_fast.evaluation.plots import accuracy_plots
from imr_fast.evaluation.portrait import portray
from imr_fast.evaluation.report import FORMAT, Report
from imr_fast.evaluation.results import Row
from imr_fast.evaluation.tables import Table, entries_of, remarks, tables
from imr_fast.files import replacing, write_bytes, write_text
from imr_fast.kernels import cards

PICTURE_DEPTH = 128
_RECORDED = ("model_sha256", "data_sha256", "device", "median_settled_at", "periods", "versions")


def _as_text(text: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{text}" if text.lstrip()[:1] in tuple("=+-@") or text[:1] in tuple("\t\r") else text


def _write_rows(path: Path, report: Report) -> None:
    names = [field.name for field in dataclasses.fields(Row)]
    # Newer columns come last, so that the older ones keep their places.
    place = names.index("rerun_in_float32")
    names[place:place] = ["data", "format"]
    shared = {"data": _as_text(report["data"]), "format": FORMAT}
    with (
        replacing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(names)
        for row in report.rows:
            values = [shared[name] if name in shared else getattr(row, name) for name in names]
            values = [int(value) if isinstance(value, bool) else value for value in values]
            writer.writerow(values)


def _example_pictures(
    report: Report, model: Reasoner, data: DataSet, options: Options
) -> dict[str, bytes]:
    example = options.picture_example
    if example is None:
        # Among the smallest examples, one that shows what the mean is for.
        rows = report.rows[: len(data.parts[0])]
        example = max(
            rows, key=lambda r: (r.finite, r.last_stability == "unstable", r.mean_correct)
        ).example
    if not report.rows[example].finite:
        return {}
    index = example
    for part in data.parts:
        if index < len(part):
            break
        index -= len(part)
    deepest = min(options.depth, PICTURE_DEPTH)
    depths = list(options.picture_depths) or [
        max(1, round(deepest ** (n / 4))) for n in range(1, 5)
    ]
    if report.rows[example].rerun_in_float32:
        options = dataclasses.replace(options, backend=precision.RERUN_BACKEND)
        with precision.in_float32(model) as wide:
            portrait = portray(wide, options, part, index, depths)
    else:
        if options.backend == "auto" and cards.card_of(device_of(model)):
            # Checking the kernels for a batch of one would take longer than the drawing.
            options = dataclasses.replace(options, backend="reference")
        portrait = portray(model, options, part, index, depths)
    pictures = {"trajectory.png": drawings.trajectory_picture(portrait, f"Example {example}")}
    if data.kind != "tokens":
        pictures["predictions.png"] = drawings.predictions_picture(portrait, data.kind)
    return pictures


def _plain(value: object) -> str:
    return (
        ", ".join(f"{k}: {v}" for k, v in value.items()) if isinstance(value, dict) else str(value)
    )


def write_report(
    folder: Path, report: Report, model: Reasoner, data: DataSet, options: Options
) -> None:
    """The figures go to disk first, so that nothing in the drawing can lose them."""
    _write_rows(folder / "examples.csv", report)
    write_text(folder / "report.json", json.dumps(report))
    entries = entries_of(report)
    pictures = accuracy_plots(entries)
    if options.pictures:
        pictures |= _example_pictures(report, model, data, options)
    for name, png in pictures.items():
        write_bytes(folder / name, png)
    record = Table("Record", ["", ""], [[key, _plain(report[key])] for key in _RECORDED])
    title = f"{report['model']} on {report['data']}"
    html = page(title, remarks(report), [*tables(entries), record], pictures)
    write_text(folder / "report.html", html)
