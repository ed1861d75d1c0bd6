"""Data sets from Sudoku files that have answers, Sudoku-Extreme among them."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from imr_fast.data.dataset import DataSet
from imr_fast.data.text import numbered_lines
from imr_fast.errors import InputError
from imr_fast.tasks.sudoku.generator import sudoku_data
from imr_fast.tasks.sudoku.text import Entry, read_entries

SUDOKU_EXTREME = "hf://sapientinc/sudoku-extreme"


_HOLDS_ANSWER = re.compile(r"[1-9]{16}").search


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open("rb") as file:
        yield from numbered_lines(file, str(path))


def _entries(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[Entry]:
    """The puzzles, less those that the file says have no solution or several."""
    entries = read_entries(lines, str(path))
    return (entry for entry in entries if entry.answer or entry.solutions in (None, 1))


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


def read_file(path: Path, limit: int | None) -> DataSet:
    return _collect(path, itertools.islice(_entries(path, _lines(path)), limit))


def sample_file(path: Path, count: int) -> DataSet:
    """`count` puzzles at random, always the same ones. No other line of millions is parsed."""
    numbers = np.fromiter((n for n, line in _lines(path) if _HOLDS_ANSWER(line)), np.int64)
    chosen = set(np.random.default_rng(0).permutation(numbers)[:count].tolist())
    lines = ((n, line) for n, line in _lines(path) if n in chosen or not _HOLDS_ANSWER(line))
    return _collect(path, itertools.islice(_entries(path, lines), count))
