"""Sudoku as people store it: a puzzle a line, grids, .sdk files and CSV."""

import csv
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from imr_fast.errors import InputError
from imr_fast.tasks.sudoku import grids as sudoku

PUZZLE_COLUMNS = {"puzzle", "question", "quiz", "quizze", "problem", "sudoku", "grid", "input"}
ANSWER_COLUMNS = {"solution", "answer", "solved", "label", "target", "output"}

_CELLS = re.compile(r"[0-9._]+")
_SPACING = re.compile(r"[\s|!\u2500-\u257f]")
_RULE = re.compile(r"[-=+*|!:.,;'\"\s\u2500-\u257f]*")
_SCIENTIFIC = re.compile(r"\d([.,]\d+)?E\+?\d\d", re.IGNORECASE)
_LENGTHS = {side * side for side in sudoku.BOXES}
_DIGITS = bytes.maketrans(b"._0123456789", bytes([0, 0, *range(10)]))


@dataclass(frozen=True)
class Entry:
    """A puzzle as written, with its answer if the file has one."""

    where: str  # the file and the line
    puzzle: str
    answer: str | None = None
    solutions: int | None = None  # as a puzzle:count:solution line states

    def grids(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The puzzle and the answer as digits, checked by the rules."""
        puzzle = self._grid(self.puzzle, "puzzle")
        side = math.isqrt(len(puzzle))
        units = np.sort(puzzle[sudoku.units(side)])
        if (twice := (units[:, 1:] == units[:, :-1]) & (units[:, 1:] > 0)).any():
            unit, place = np.argwhere(twice)[0]
            raise InputError(
                f"{self.where}: conflicting givens: digit {units[unit, place]} is twice in "
                f"{('row', 'column', 'box')[unit // side]} {unit % side + 1}"
            )
        if self.answer is None:
            return puzzle, None
        answer = self._grid(self.answer, "answer")
        if len(answer) != len(puzzle) or not sudoku.is_solution(puzzle, answer):
            raise InputError(f"{self.where}: the answer is not a solution of the puzzle")
        return puzzle, answer

    def _grid(self, text: str, role: str) -> np.ndarray:
        if not _CELLS.fullmatch(text):
            stray = _CELLS.sub("", text)[:1]
            cause = (
                f"holds {stray!r}; use digits, and ., 0 or _ for a blank" if text else "is empty"
            )
            raise InputError(f"{self.where}: the {role} {cause}")
        if len(text) not in _LENGTHS:
            hint = (
                "; did a spreadsheet drop leading zeros?"
                if text.isdigit() and len(text) < 81
                else ""
            )
            raise InputError(
                f"{self.where}: wrong length: the {role} has {len(text)} cells, "
                f"not 81 (or 16 or 36){hint}"
            )
        grid = np.frombuffer(text.encode().translate(_DIGITS), np.uint8)
        if grid.max() > (side := math.isqrt(len(grid))):
            raise InputError(f"{self.where}: a {side}×{side} {role} cannot hold digit {grid.max()}")
        return grid


def _fields(line: str) -> list[str]:
    """A line cut at its delimiter, without quotes or a spreadsheet's marks for text."""
    bare = re.sub(r'"[^"]*"', "", line) if '"' in line else line
    delimiter = next((mark for mark in "\t;," if mark in bare), ":" if ":" in bare else ",")
    if delimiter in "\t;" and bare.count(",") > bare.count(delimiter) and "E+" not in bare:
        delimiter = ","
    fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [field.strip().removeprefix("=").strip("\"'").strip() for field in fields]


def _columns(fields: list[str]) -> tuple[int, int | None] | None:
    """Where a header puts the puzzle and the answer."""
    names = [re.sub(r"[^a-z]", "", field.lower()).removesuffix("s") for field in fields]
    puzzle = next((i for i, name in enumerate(names) if name in PUZZLE_COLUMNS), None)
    answer = next((i for i, name in enumerate(names) if name in ANSWER_COLUMNS), None)
    # A lone word may as well be a title, and its column needs no header anyway.
    return None if puzzle is None or sum(map(bool, names)) < 2 else (puzzle, answer)


def _looks_like_puzzle(text: str) -> bool:
    cells = sum(map(len, _CELLS.findall(text)))
    unknown_blanks = cells >= 16 and len(text) == 81 and len(set(text)) <= 11
    return unknown_blanks or (len(text) >= 16 and 2 * cells > len(text) + 8)


def _one_line(
    where: str, fields: list[str], columns: tuple[int, int | None] | None
) -> Entry | None:
    """The puzzle of a line that holds a whole one."""
    if columns is not None:
        puzzle, answer = (
            "" if at is None or at >= len(fields) else _SPACING.sub("", fields[at])
            for at in columns
        )
        return Entry(where, puzzle, answer or None)
    if sum(map(bool, fields)) == 1:
        words = re.split(r"[\s|]+", "".join(fields))
        if any(len(word) >= 16 for word in words):
            fields = words
    cells = [field for field in fields if field]
    if len(cells) in _LENGTHS and all(len(cell) == 1 for cell in cells):
        return Entry(where, "".join(cells))
    grids = [grid for field in fields if _looks_like_puzzle(grid := _SPACING.sub("", field))]
    if not grids:
        return None
    counted = len(fields) > 1 and fields[0] == grids[0] and re.fullmatch("[0-9]{1,15}", fields[1])
    return Entry(where, grids[0], next(iter(grids[1:]), None), int(fields[1]) if counted else None)


def _grid_row(fields: list[str]) -> str | None:
    if len(fields) in sudoku.BOXES and all(len(field) <= 1 for field in fields):
        fields = [field or "." for field in fields]  # a spreadsheet, with its blanks left empty
    row = _SPACING.sub("", "".join(fields))
    mostly_cells = 3 * sum(map(len, _CELLS.findall(row))) >= 2 * len(row) and len(row) > 6
    return row if _CELLS.fullmatch(row) or (mostly_cells and len(row) == 9) else None


def _content(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """The lines without comments, and without an .sdk file's sections other than [Puzzle]."""
    wanted = True
    for number, line in lines:
        if section := re.fullmatch(r"\s*\[([A-Za-z ]+)\]\s*", line):
            wanted = section[1].strip().lower() == "puzzle"
        elif wanted and not re.match(r"\s*(#(?![,;\t])|//|sep=)", line):
            yield number, re.sub(r"\s#[^\"]*$", "", line)


def read_entries(lines: Iterable[tuple[int, str]], name: str) -> Iterator[Entry]:
    """Every puzzle of a file. A line that might be a damaged puzzle is an error, never skipped."""
    columns, found = None, False
    rows: list[str] = []
    first_row = ""

    def check_no_grid_is_open() -> None:
        if rows:
            raise InputError(f"{first_row}: this grid has {len(rows)} rows, not {len(rows[0])}")

    for number, line in _content(lines):
        where = f"{name}, line {number}"
        fields = _fields(line)
        inside_sheet = bool(rows) and len(fields) == len(rows[0]) and not any(fields)
        is_rule = _RULE.fullmatch(line) and (re.search("[-=─═]{2}", line) or "." not in line)
        if is_rule and not inside_sheet:
            continue
        if header := _columns(fields):
            columns = header
            continue
        entry = _one_line(where, fields, columns)
        for field in fields if entry is None else (entry.puzzle, entry.answer or "", *fields[:2]):
            if _SCIENTIFIC.fullmatch(field):
                raise InputError(
                    f"{where}: a spreadsheet turned the digits into the number {field}, and they "
                    "are lost; import the column as text, and export it again"
                )
        if entry is not None:
            check_no_grid_is_open()
            found = True
            yield entry
        elif (row := _grid_row(fields)) is not None:
            if len(row) not in ((len(rows[0]),) if rows else sudoku.BOXES):
                wanted = len(rows[0]) if rows else "81 (or 9, in a row of a grid)"
                raise InputError(f"{where}: wrong length: {len(row)} cells, not {wanted}")
            first_row = first_row if rows else where
            rows.append(row)
            if len(rows) == len(row):
                found = True
                yield Entry(first_row, "".join(rows))
                rows.clear()
        else:
            check_no_grid_is_open()  # anything else is a title
    check_no_grid_is_open()
    if not found:
        raise InputError(f"{name}: holds no Sudoku puzzle")
