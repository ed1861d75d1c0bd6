"""Telling the files that a report or a comparison wrote from the user's own beside them."""

import base64
from collections.abc import Iterable
from pathlib import Path

from imr_fast.files import begins_with, refuse_to_replace

_PAGE = b'<meta name="imr_fast-format"'
_MARKS = {
    "report.json": b'"format": ',
    "examples.csv": b"example,size,start_degree,",
    "report.html": _PAGE,
    "comparison.html": _PAGE,
    "comparison.md": b"Whole-grid accuracy at depth",
}
PICTURE_MARK = "imr_fast"  # a picture's Software
_REPORT = ("report.json", "examples.csv", "report.html", "accuracy.png", "accuracy-*.png")
REPORT = (*_REPORT, "trajectory.png", "predictions.png")
COMPARISON = ("comparison.html", "comparison.md", "comparison-accuracy*.png")


def is_ours(path: Path) -> bool:
    if path.suffix != ".png":
        is_marked = begins_with(path, _MARKS[path.name])
        return is_marked and (path.name != "report.json" or b'"data_sha256"' in path.read_bytes())
    if begins_with(path, f"Software\0{PICTURE_MARK}".encode()):
        return True
    # Release 1's pictures have no mark, but its page holds each of them.
    pages = [
        page
        for name in ("report", "comparison")
        if (page := path.with_name(f"{name}.html")).is_file()
    ]
    return path.is_file() and any(
        base64.b64encode(path.read_bytes()) in p.read_bytes() for p in pages
    )


def written_in(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern) if is_ours(path)]


def check_replaceable(folder: Path, names: Iterable[str]) -> None:
    """A pattern is left out: which pictures there will be is known only at the end."""
    refuse_to_replace([folder / name for name in names if "*" not in name], is_ours)
