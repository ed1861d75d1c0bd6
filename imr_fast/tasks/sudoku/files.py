"""Data sets from Sudoku files that have answers, Sudoku-Extreme among them."""

import contextlib
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from imr_fast.data.dataset import DataSet
from imr_fast.data.text import numbered_lines
from imr_fast.errors import InputError
from imr_fast.tasks.sudoku.entry import Entry
from imr_fast.tasks.sudoku.generator import sudoku_data
from imr_fast.tasks.sudoku.reading import entries_of
from imr_fast.tasks.sudoku.text import read_entries

SUDOKU_EXTREME = "hf://datasets/sapientinc/sudoku-extreme"
_HOLDS_ANSWER = re.compile(r"[1-9]{16}").search


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open("rb") as file:
        yield from numbered_lines(file, str(path))


def _entries(paths: list[Path]) -> Iterator[Entry]:
    for path in paths:
        with path.open("rb") as file:
            yield from entries_of(file, str(path))


def _solvable(entries: Iterable[Entry]) -> Iterator[Entry]:
    """The puzzles, less those that the file says have no solution or several."""
    has_warned = False
    for entry in entries:
        if entry.answer or entry.solutions in (None, 1):
            yield entry
        elif not has_warned:
            has_warned = True
            warnings.warn(
                f"{entry.where}: is left out, with every other puzzle that has no solution or "
                "several by the file's own count",
                stacklevel=2,
            )


def _collect(path: Path, entries: Iterable[Entry]) -> DataSet:
    digits, cells = bytearray(), 0
    for entry in entries:
        puzzle, answer = entry.grids()
        if answer is None:
            raise InputError(f"{entry.where}: the puzzle has no answer to train on or to score by")
        if len(puzzle) != (cells := cells or len(puzzle)):
            raise InputError(f"{entry.where}: has {len(puzzle)} cells, and earlier puzzles {cells}")
        digits += puzzle.tobytes() + answer.tobytes()
    if not digits:
        raise InputError(f"{path}: holds no puzzle with exactly one solution")
    tokens = np.frombuffer(digits, np.uint8).reshape(-1, 2, cells) + 1
    return sudoku_data(str(path), tokens[:, 0], tokens[:, 1])


def read_files(paths: list[Path], limit: int | None) -> DataSet:
    return _collect(paths[0], itertools.islice(_solvable(_entries(paths)), limit))


def _is_a_line_each(path: Path) -> bool:
    """Whether a file begins as a table whose lines each hold a puzzle with its answer."""
    first = next(_solvable(_entries([path])), None)
    with contextlib.suppress(InputError):
        plain = next(_solvable(read_entries(_lines(path), str(path))), None)
        return first is not None and first.answer is not None and first == plain
    return False


def sample_files(paths: list[Path], count: int) -> DataSet:
    """`count` puzzles at random, always the same ones."""
    path, rng = paths[0], np.random.default_rng(0)
    if len(paths) == 1 and _is_a_line_each(path):  # so no other line of millions is parsed
        numbers = np.fromiter((n for n, line in _lines(path) if _HOLDS_ANSWER(line)), np.int64)
        chosen = set(rng.permutation(numbers)[:count].tolist())
        lines = ((n, line) for n, line in _lines(path) if n in chosen or not _HOLDS_ANSWER(line))
        return _collect(path, itertools.islice(_solvable(read_entries(lines, str(path))), count))
    chosen = set(rng.permutation(sum(1 for _ in _solvable(_entries(paths))))[:count].tolist())
    return _collect(path, (e for n, e in enumerate(_solvable(_entries(paths))) if n in chosen))
