"""Sudoku that is made on the spot. No two splits share a puzzle, not even up to symmetry."""

import numpy as np

from imr_fast.data.dataset import DataSet, Part
from imr_fast.data.splitting import draw
from imr_fast.errors import InputError
from imr_fast.tasks.sudoku import grids
from imr_fast.tasks.sudoku.task import Sudoku


def sudoku_set(
    split: str, count: int, *, size: int = 9, givens: int = 0, minimal: int = 0, seed: int = 0
) -> DataSet:
    if minimal and givens:
        raise InputError("takes givens= or minimal=, not both")
    kept = None if minimal else givens or {4: 7, 6: 16}.get(size, 38)

    def make(number: int) -> np.ndarray:
        return np.stack(grids.generate(size, kept, f"{seed}/{number}")) + 1

    numbers = draw(split, count, lambda number: make(number)[0], Sudoku().signatures)
    pairs = np.stack([make(number) for number in numbers])
    return sudoku_data("sudoku", pairs[:, 0], pairs[:, 1])


def sudoku_data(name: str, inputs: np.ndarray, labels: np.ndarray) -> DataSet:
    side = round(inputs.shape[1] ** 0.5)
    return DataSet(name, Sudoku._name, side + 2, [Part(inputs, labels, side, ignored=0)])
