"""Train the bundled model `sudoku-expert`: a plain EqR whose weights keep Sudoku's symmetries.

    python examples/symmetric_sudoku.py --out runs/sudoku-expert

Renaming the digits, or shuffling rows, bands, columns and stacks, leaves a Sudoku's logic as it is.
Weights that such a change swaps start equal here and get equal gradients, so they stay equal, and
the model learns each deduction once, not for every digit and place.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from torch import Tensor

import imr_fast

# A feature stands for a set of points. Points 0 to 80 are the cells, and 81 to 89 the digits.
Family = list[frozenset[int]]
GRID, NINE = np.arange(81).reshape(9, 9), np.arange(9)
BOXES = GRID.reshape(3, 3, 3, 3).swapaxes(1, 2).reshape(9, 9)
CELLS: Family = [frozenset([cell]) for cell in range(81)]
UNITS: Family = [frozenset(unit) for lines in (GRID, GRID.T, BOXES) for unit in lines.tolist()]
DIGITS: Family = [frozenset([81 + digit]) for digit in range(9)]
WHOLE: Family = [frozenset()]

TOKENS = [WHOLE] * 2 + [DIGITS]
CHANNELS = [DIGITS] * 10 + [WHOLE] * 6
CHANNEL_INNER = [DIGITS] * 14 + [WHOLE] * 2
POSITION_INNER = [CELLS] * 2 + [UNITS] + [WHOLE] * 3
AXES = {
    "embedding": (TOKENS, CHANNELS),
    "mix_in": (POSITION_INNER * 2, [CELLS]),
    "mix_out": ([CELLS], POSITION_INNER),
    "gate_up": (CHANNEL_INNER * 2, CHANNELS),
    "down": (CHANNELS, CHANNEL_INNER),
    "head": (TOKENS, CHANNELS),
    "halt_weight": ([WHOLE] * 2, CHANNELS),
}

SWAP = np.array([1, 0, *range(2, 9)])
ROW_ORDERS = np.array(
    [SWAP, [1, 2, 0, *range(3, 9)], np.roll(NINE, 3), [3, 4, 5, 0, 1, 2, 6, 7, 8]]
)
SYMMETRIES = [  # where each point goes; together they give all the others
    *(np.append(grid, 81 + NINE) for grid in (GRID.T, *(GRID[order] for order in ROW_ORDERS))),
    *(np.append(GRID, 81 + order) for order in (SWAP, np.roll(NINE, 1))),
]

RECIPE: dict[str, Any] = {
    "preset": "quickstart",
    "data": "sudoku:minimal=1",
    "train_examples": 2000,
    "augment": False,
    "optimizer": "muon",
    "batch": 8,
    "readout": "last",
    "depth": 6,
    "grad_steps": 4,
    "outer_steps": 8,
    "validate_every": 1000,
    "test_depth": 256,
}


def moved(axis: list[Family], symmetry: np.ndarray) -> list[int]:
    """The place of each feature's image."""
    places: list[int] = []
    for family in axis:
        images = [frozenset(symmetry[list(points)].tolist()) for points in family]
        places += [len(places) + family.index(image) for image in images]
    return places


def orbits(rows: list[Family], columns: list[Family]) -> Tensor:
    """A number for each weight of a matrix, the same for those that a symmetry swaps."""
    moves = [np.ix_(moved(rows, each), moved(columns, each)) for each in SYMMETRIES]
    numbers = np.arange(size(rows) * size(columns)).reshape(size(rows), -1)
    while ((least := np.min([numbers[move] for move in moves], 0)) < numbers).any():
        numbers = np.minimum(numbers, least)
    return torch.from_numpy(numbers).flatten()


def size(axis: list[Family]) -> int:
    return sum(map(len, axis))


def averaged(numbers: Tensor, matrix: Tensor) -> Tensor:
    values, numbers = matrix.flatten(), numbers.to(matrix.device)
    means = torch.zeros_like(values).scatter_reduce(0, numbers, values, "mean", include_self=False)
    return means[numbers].view_as(matrix)


def symmetric_model() -> imr_fast.EqR:
    inner: dict[str, Any] = {
        "channel_inner": size(CHANNEL_INNER),
        "position_inner": size(POSITION_INNER),
    }
    model = imr_fast.EqR(width=size(CHANNELS), layers=1, prefix=0, low_updates=1, **inner)
    for name, weight in model.named_parameters():
        if axes := AXES.get(name.split(".")[-1]):
            average = partial(averaged, orbits(*axes))
            start = average(weight.data)
            weight.data = start * weight.data.norm() / start.norm().clamp(min=1e-12)
            weight.register_hook(average)
    return model


def main(out: Path = Path("runs/sudoku-expert"), steps: int = 6000, seed: int = 0) -> None:
    """Train it. The run folder's best.safetensors is an ordinary EqR checkpoint."""
    torch.manual_seed(seed)
    run = imr_fast.run_training(
        RECIPE, model=symmetric_model(), out=out, steps=steps, decay_steps=steps, seed=seed
    )
    print(imr_fast.compare({"": run}))


if __name__ == "__main__":
    tyro.cli(main)
