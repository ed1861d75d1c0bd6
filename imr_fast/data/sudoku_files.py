"""Data sets from Sudoku files that have answers, Sudoku-Extreme among them."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from imr_fast.data.dataset import DataSet
from imr_fast.data.generated import sudoku_data
from imr_fast.data.sudoku_text import Entry, read_entries
from imr_fast.data.text import numbered_lines
from imr_fast.errors import InputError

SUDOKU_EXTREME = "hf://sapientinc/sudoku-extreme"


def _entries(path: Path) -> Iterator[Entry]:
    """The puzzles of a file, less those that it says have no solution or several."""
    with path.open("rb") as file:
        for entry in read_entries(numbered_lines(file, str(path)), str(path)):
            if entry.solutions in (None, 1) or (entry.answer and entry.solutions):
                yield entry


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
    return _collect(path, itertools.islice(_entries(path), limit))


def sample_file(path: Path, count: int) -> DataSet:
    """`count` puzzles at random, always the same ones, from a file that may hold millions."""
    rng = np.random.default_rng(0)
    kept: list[Entry] = []
    for seen, entry in enumerate(_entries(path)):
        if seen < count:
            kept.append(entry)
        elif (place := int(rng.random() * (seen + 1))) < count:
            kept[place] = entry
    return _collect(path, kept)
