"""Sudoku of 4×4, 6×6 and 9×9: the rules, a generator and the symmetries.

A grid is a flat array of digits, with 0 for a blank. As tokens, a blank is 1 and digit d is d + 1.
"""

import functools
import math
import operator
import random

import numpy as np

from imr_fast.data.hashing import scramble
from imr_fast.errors import InputError
from imr_fast.tasks.sudoku.cover import Cover

BOXES = {4: (2, 2), 6: (2, 3), 9: (3, 3)}  # side: (rows, columns) of a box
FEWEST_GIVENS = {4: 4, 6: 9, 9: 22}  # removing digits at random hardly ever gets below these


@functools.cache
def units(side: int) -> np.ndarray:
    """(3 * side, side): the cells of each row, column and box."""
    rows, columns = BOXES[side]
    cells = np.arange(side * side).reshape(side, side)
    boxes = cells.reshape(columns, rows, rows, columns).swapaxes(1, 2).reshape(side, side)
    return np.concatenate([cells, cells.T, boxes])


@functools.cache
def _units_of(side: int) -> list[tuple[int, ...]]:
    return [tuple(np.nonzero(units(side) == cell)[0].tolist()) for cell in range(side * side)]


def is_solution(puzzle: np.ndarray, answer: np.ndarray) -> bool:
    """Whether `answer` keeps the givens and has each digit once in every row, column and box."""
    side = math.isqrt(len(puzzle))
    complete = (np.sort(answer[units(side)]) == np.arange(1, side + 1)).all()
    return bool(complete and ((puzzle == 0) | (puzzle == answer)).all())


class _Board:
    """The digits that each unit still lacks, as bit masks."""

    def __init__(self, side: int) -> None:
        self.units = _units_of(side)
        self.lacking = [(1 << side) - 1] * (3 * side)

    def options(self, cell: int) -> int:
        row, column, box = self.units[cell]
        return self.lacking[row] & self.lacking[column] & self.lacking[box]

    def toggle(self, cell: int, bit: int) -> None:
        for unit in self.units[cell]:
            self.lacking[unit] ^= bit

    def complete(self, blanks: list[int], rng: random.Random) -> dict[int, int] | None:
        """A random way to fill the blanks, or None. The board is left as it was."""
        if not blanks:
            return {}
        cell, fewest = blanks[0], 99
        for blank in blanks:
            if (count := self.options(blank).bit_count()) < fewest:
                cell, fewest = blank, count
                if count <= 1:
                    break
        bits, others = list(_bits_of(self.options(cell))), [b for b in blanks if b != cell]
        rng.shuffle(bits)
        for bit in bits:
            self.toggle(cell, bit)
            filled = self.complete(others, rng)
            self.toggle(cell, bit)
            if filled is not None:
                return filled | {cell: bit}
        return None


@functools.cache
def _bits_of(mask: int) -> tuple[int, ...]:
    return tuple(1 << digit for digit in range(9) if mask >> digit & 1)


@functools.cache
def _cover(side: int) -> Cover:
    return Cover(units(side))


def _can_go(side: int, digits: dict[int, int], cell: int) -> bool:
    """Whether the other digits force this one. A second solution would differ in this very cell."""
    cover = _cover(side)
    others = (cover.beside[each * side + digits[each] - 1] for each in digits if each != cell)
    possible = functools.reduce(operator.and_, others, cover.everything)
    possible ^= 1 << cell * side + digits[cell] - 1
    return not (possible & cover.rules[cell] and cover.is_solvable(possible, cover.rules))


@functools.lru_cache(maxsize=2**14)  # the three splits draw on one sequence
def generate(side: int, givens: int | None, seed: str) -> tuple[np.ndarray, np.ndarray]:
    """A puzzle with exactly `givens` digits and one solution, and that solution.

    With None it is minimal: without any one of its digits it would have several.
    """
    if side not in BOXES:
        raise InputError(f"a Sudoku's size must be 4, 6 or 9, not {side}")
    cells = list(range(side * side))
    if givens is not None and not FEWEST_GIVENS[side] <= givens < len(cells):
        raise InputError(
            f"givens must be from {FEWEST_GIVENS[side]} to {len(cells) - 1} "
            f"for {side}×{side}, not {givens}"
        )
    rng = random.Random(seed)
    while True:
        solution = _Board(side).complete(cells, rng) or {}
        answer = np.array([solution[cell].bit_length() for cell in cells], np.uint8)
        digits = dict(enumerate(answer.tolist()))
        for cell in rng.sample(cells, len(cells)):
            if len(digits) != givens and _can_go(side, digits, cell):
                del digits[cell]
        if givens in (None, len(digits)):
            return np.array([digits.get(cell, 0) for cell in cells], np.uint8), answer


def symmetry(side: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A random symmetry of the rules: `digits[grid[cells]]` is the transformed grid."""

    def lines(per_box: int) -> np.ndarray:
        bands = rng.permutation(np.arange(side).reshape(-1, per_box))
        return rng.permuted(bands, axis=1).ravel()

    rows, columns = BOXES[side]
    cells = lines(rows)[:, None] * side + lines(columns)
    if rows == columns and rng.random() < 0.5:
        cells = cells.T
    return cells.ravel(), np.concatenate([[0], rng.permutation(side) + 1])


def signatures(puzzles: np.ndarray) -> np.ndarray:
    """A hash of each of (N, cells) puzzles that no symmetry changes.

    Each cell's colour is refined by those of its lines, bands, box and digit. Unrelated puzzles
    can share a signature, which only ever keeps one more puzzle out of a validation set.
    """
    side = math.isqrt(puzzles.shape[1])
    rows, columns = BOXES[side]
    grids = puzzles.reshape(-1, columns, rows, rows, columns)  # band, row, stack, column
    everything = (1, 2, 3, 4)

    def pool(values: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        return scramble(values.sum(axes, keepdims=True))

    colour = scramble((grids > 0).astype(np.uint64))
    for _ in range(3):
        row, column = pool(colour, (3, 4)), pool(colour, (1, 2))
        lines = scramble(row + pool(row, (2,))) + scramble(column + pool(column, (4,)))
        digit = np.zeros_like(colour)
        for value in range(1, side + 1):
            digit += pool(colour * (grids == value), everything) * (grids == value)
        colour = scramble(
            colour + scramble(lines + scramble(pool(colour, (2, 4)) + scramble(digit)))
        )
    return pool(colour, everything).ravel()
