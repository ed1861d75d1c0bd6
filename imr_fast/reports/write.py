"""Writing a report's files: JSON, CSV, pictures and a self-contained HTML page.

A folder may also hold the user's own files. Each of ours is known by a mark near its beginning,
and no other is ever replaced or deleted.
"""

import base64
import csv
import dataclasses
import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from imr_fast.core.task import Task, overrides
from imr_fast.files import begins_with, refuse_to_replace, replacing, write_bytes, write_text
from imr_fast.reports.report import FORMAT, READOUTS, REGIMES, Figures, Portrait, Report, Row
from imr_fast.reports.tables import (
    Table,
    Tables,
    entries_of,
    printable,
    remarks,
    report_tables,
    token_rows,
)

# The names, or patterns of names, that each kind of output has.
REPORT = (
    "report.json",
    "examples.csv",
    "example-tokens.csv",
    "report.html",
    "accuracy.png",
    "accuracy-*.png",
    "trajectory.png",
    "predictions.png",
)
COMPARISON = ("comparison.html", "comparison.md", "comparison-accuracy*.png")

_PAGE_MARK = '<meta name="imr_fast-format" content="1">'
_MARKS = {
    "report.json": ['"format": '],
    "examples.csv": ["example,size,start_degree,"],
    "example-tokens.csv": ["example,position,text,"],
    "report.html": [_PAGE_MARK],
    "comparison.html": [_PAGE_MARK],
    "comparison.md": ["Whole-grid accuracy at depth", "Perplexity by depth"],
}
_PLAIN_GROUPS = ("size", "start_degree")  # their columns are always there, without "group_"
_RECORDED = ("model_sha256", "data_sha256", "device", "median_settled_at", "periods", "versions")

# Every rule is within .imr-fast, so that a notebook's own style stays as it is.
_STYLE = """
.imr-fast { font: 15px/1.5 system-ui, sans-serif; max-width: 62em; margin: auto; padding: 1em }
.imr-fast h1 { font-size: 1.5em; overflow-wrap: anywhere }
.imr-fast h2 { font-size: 1.05em; margin-top: 1.8em }
.imr-fast img { max-width: 100%; margin-top: 1.5em }
.imr-fast table { border-collapse: collapse }
.imr-fast :is(th, td) { padding: .2em .8em; border-bottom: 1px solid #ddd; text-align: right }
.imr-fast :is(th, td):first-child { text-align: left }
.imr-fast .text { white-space: pre-wrap; overflow-wrap: anywhere; font-family: monospace }
.imr-fast :is(.last, .cycle) { background: #ffd54f88 }
.imr-fast .mean { text-decoration: underline 2px #d32f2f }
.imr-fast .fixed-point { background: #81c78455 }
.imr-fast .chaos { background: #e5737399 }
.imr-fast .diverging { background: #9575cd99 }
"""


def is_ours(path: Path) -> bool:
    """Tell whether a report or a comparison wrote this file."""
    if not path.is_file():
        return False
    if path.suffix == ".png":
        return begins_with(path, b"Software\0imr_fast") or _is_on_our_page(path)
    is_marked = any(begins_with(path, mark.encode()) for mark in _MARKS[path.name])
    return is_marked and (path.name != "report.json" or b'"data_sha256"' in path.read_bytes())


def _is_on_our_page(picture: Path) -> bool:
    pages = [picture.with_name(name) for name in ("report.html", "comparison.html")]
    encoded = base64.b64encode(picture.read_bytes())
    return any(is_ours(page) and encoded in page.read_bytes() for page in pages)


def written_in(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """List the files of ours in a folder that match the patterns."""
    return [path for pattern in patterns for path in folder.glob(pattern) if is_ours(path)]


def check_replaceable(folder: Path, names: Iterable[str]) -> None:
    """Refuse a folder in which a file of the user's has one of these names.

    Patterns are passed over, since it is known only at the end which pictures there will be.
    """
    refuse_to_replace([folder / name for name in names if "*" not in name], is_ours)


def _cell(value: object) -> object:
    """Write a truth value as 0 or 1, and keep a spreadsheet from running text as a formula."""
    if isinstance(value, bool):
        return int(value)
    if isinstance(value, str) and (
        value.lstrip().startswith(tuple("=+-@")) or value.startswith(("\t", "\r"))
    ):
        return f"'{value}"
    return value


def write_csv(path: Path, header: Iterable[str], lines: Iterable[Iterable[object]]) -> None:
    with (
        replacing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(lines)


def _write_columns(path: Path, columns: Mapping[str, Sequence[object]]) -> None:
    """Write a table column by column, so that each distinct text is looked at only once."""
    safe: list[Iterable[object]] = []
    for values in columns.values():
        if set(map(type, values)) & {bool, str}:
            cells = {value: _cell(value) for value in set(values)}
            safe.append(map(cells.get, values))
        else:
            safe.append(values)
    write_csv(path, columns, zip(*safe, strict=True))


def _example_columns(report: Report) -> dict[str, Sequence[object]]:
    rows = report.rows
    columns: dict[str, Sequence[object]] = {"example": [row.example for row in rows]}
    for name in _PLAIN_GROUPS:
        columns[name] = [row.groups.get(name) for row in rows]
    for field in dataclasses.fields(Row):
        if field.name != "groups":
            columns[field.name] = list(map(operator.attrgetter(field.name), rows))
    for name in dict.fromkeys(name for row in rows for name in row.groups):
        if name not in _PLAIN_GROUPS:
            columns[f"group_{name}"] = [row.groups.get(name) for row in rows]
    return columns | {"data": [report["data"]] * len(rows), "format": [FORMAT] * len(rows)}


def _token_columns(traces: list[Figures]) -> dict[str, Sequence[object]]:
    tokens = token_rows(traces)
    names = dict.fromkeys(["example", "position", "text", *tokens[0]])
    columns: dict[str, Sequence[object]] = {name: [t[name] for t in tokens] for name in names}
    return columns | {"format": [FORMAT] * len(tokens)}


def write_figures(folder: Path, report: Report) -> None:
    """Write examples.csv, for text also example-tokens.csv, and last of all report.json."""
    _write_columns(folder / "examples.csv", _example_columns(report))
    if report.get("tokens"):
        _write_columns(folder / "example-tokens.csv", _token_columns(report["tokens"]))
    else:
        for path in written_in(folder, ["example-tokens.csv"]):
            path.unlink()
    write_text(folder / "report.json", json.dumps(report))


def write_page(folder: Path, report: Report, portrait: Portrait | None, task: Task) -> None:
    """Write the pictures and report.html, and delete the pictures of an earlier report."""
    from imr_fast.reports import plots

    pictures = plots.accuracy_plots(entries_of(report))
    if portrait is not None:
        pictures["trajectory.png"] = plots.trajectory_picture(portrait)
        if overrides(task, "draw"):
            pictures["predictions.png"] = plots.predictions_picture(portrait, task)
    replace_pictures(folder, pictures, REPORT)
    write_text(folder / "report.html", page(_title(report), _report_body(report, pictures)))


def replace_pictures(folder: Path, pictures: Mapping[str, bytes], patterns: Iterable[str]) -> None:
    """Put pictures in the place of our earlier ones. A user's file of the same name stays."""
    earlier = [path for path in written_in(folder, patterns) if path.suffix == ".png"]
    for name, png in pictures.items():
        if folder / name in earlier or not (folder / name).exists():
            write_bytes(folder / name, png)
    for path in earlier:
        if path.name not in pictures:
            path.unlink()


def report_html(report: Figures) -> str:
    """Return a report's tables and plots as HTML for a notebook."""
    from imr_fast.reports import plots

    return _report_body(report, plots.accuracy_plots(entries_of(report)))


def _title(report: Figures) -> str:
    return f"{report['model']} on {report['data']}"


def _report_body(report: Figures, pictures: Mapping[str, bytes]) -> str:
    def plain(value: object) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{key}: {each}" for key, each in value.items())
        return str(value)

    guessed = report["extrapolated"]["figures"] if report["extrapolated"] else ()
    record = [[f"{key}*" if key in guessed else key, plain(report[key])] for key in _RECORDED]
    tables = report_tables(report)
    tables.details.append(Table("Record", ["", ""], record))
    texts = [_text_html(trace) for trace in report.get("tokens") or ()]
    return body_html(_title(report), remarks(report), tables, pictures, texts)


def _text_html(trace: Figures) -> str:
    """Show an example as running text: once marked by what keeps changing, once by regime."""

    def span(text: str, classes: str, hint: str = "") -> str:
        return f'<span class="{classes}" title="{escape(hint)}">{escape(printable(text))}</span>'

    def regime_span(text: str, regime: str | None) -> str:
        return span(text, regime.replace(" ", "-") if regime in REGIMES else "", regime or "")

    def changes_span(token: dict[str, Any]) -> str:
        classes = " ".join(readout for readout in READOUTS if token[f"{readout}_changing"])
        hints = (f"{readout} says {token[f'{readout}_prediction']!r}" for readout in READOUTS)
        return span(token["text"], classes, "; ".join(hints))

    parts = [
        f"<h2>Example {trace['example']:,}, token by token</h2>",
        f"<p>After these tokens, {span('the last state', 'last')} or {span('the mean', 'mean')} "
        "keeps changing its prediction of the next one:</p>",
        f'<p class="text">{"".join(map(changes_span, token_rows([trace])))}</p>',
    ]
    if trace.get("regime"):
        parts.append(
            f"<p>Each token's regime: {', '.join(map(regime_span, REGIMES, REGIMES))}.</p>"
        )
        spans = map(regime_span, trace["text"], trace["regime"])
        parts.append(f'<p class="text">{"".join(spans)}</p>')
    return "\n".join(parts)


def _table_html(table: Table) -> str:
    def line(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    rows = "\n".join([line("th", table.header), *(line("td", row) for row in table.rows)])
    return f"<h2>{escape(table.title)}</h2>\n<table>\n{rows}\n</table>"


def _picture_html(name: str, png: bytes) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img alt="{escape(name.removesuffix(".png"))}" src="{source}">'


def body_html(
    title: str,
    sentences: Iterable[str],
    tables: Tables,
    pictures: Mapping[str, bytes],
    further_html: Iterable[str] = (),
) -> str:
    """Lay out results for a page or a notebook. All but `further_html` is escaped."""
    parts = [
        f"<style>{_STYLE}</style>",
        # The other two classes keep a notebook from reading $...$ in a name as a formula.
        '<div class="imr-fast tex2jax_ignore mathjax_ignore">',
        f"<h1>{escape(title)}</h1>",
        *(f"<p>{escape(sentence)}</p>" for sentence in sentences),
        *map(_table_html, tables.headline),
        *(_picture_html(name, png) for name, png in pictures.items()),
        *further_html,
        *map(_table_html, tables.details),
        "</div>",
    ]
    return "\n".join(parts)


def page(title: str, body: str) -> str:
    """Wrap the result of `body_html` into a whole HTML document."""
    head = f'<meta charset="utf-8">\n{_PAGE_MARK}\n<title>{escape(title)}</title>'
    return f'<!doctype html>\n<html lang="en">\n{head}\n{body}\n</html>\n'
