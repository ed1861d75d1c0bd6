"""One puzzle as a file has it, and its check by the rules."""

import math
import re
from dataclasses import dataclass

import numpy as np

from imr_fast.errors import InputError
from imr_fast.tasks.sudoku import grids as sudoku

CELLS = re.compile(r"[0-9._]+")
LENGTHS = {side * side for side in sudoku.BOXES}
_DIGITS = bytes.maketrans(b"._0123456789", bytes([0, 0, *range(10)]))


@dataclass(frozen=True)
class Entry:
    """A puzzle as written, with its answer if the file has one."""

    where: str  # the file and the line
    puzzle: str
    answer: str | None = None
    solutions: int | None = None  # as a puzzle:count:solution line states

    def is_solved_by(self, grid: str) -> bool:
        """Whether `grid` is full, and keeps the givens of this puzzle, which has blanks."""
        is_full = re.fullmatch("[1-9]+", grid) and grid != self.puzzle
        return bool(is_full and re.fullmatch(re.sub("[^1-9]", ".", self.puzzle), grid))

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
        if not CELLS.fullmatch(text):
            stray = CELLS.sub("", text)[:1]
            cause = (
                f"holds {stray!r}; use digits, and ., 0 or _ for a blank" if text else "is empty"
            )
            raise InputError(f"{self.where}: the {role} {cause}")
        if len(text) not in LENGTHS:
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
