"""Data sets that are made on the spot, and the paper's test mazes.

A hash of each generated puzzle decides its split. So no split ever shares a puzzle with another,
whatever their seeds and counts, and for Sudoku not even up to symmetry.
"""

import hashlib
import itertools
from collections.abc import Callable
from importlib import resources

import numpy as np

from imr_fast.data import mazes, sudoku
from imr_fast.data.dataset import DataSet, Kind, Part
from imr_fast.errors import InputError, check_count

SPLITS = ("train", "validation", "test")
OOD_SIZES = range(9, 100, 10)
MAX_COUNT = 10_000_000


def signatures(kind: Kind, inputs: np.ndarray) -> np.ndarray:
    """A uint64 for each input that is equal for the same puzzle."""
    if kind == "sudoku":
        return sudoku.signatures(np.maximum(inputs, 1) - 1)
    digests = [hashlib.sha256(row.astype(np.float32).tobytes()).digest()[:8] for row in inputs]
    return np.frombuffer(b"".join(digests), "<u8")


def _draw(kind: Kind, split: str, count: int, make: Callable[[int], np.ndarray]) -> list[int]:
    """The first `count` draws whose inputs are distinct and belong to `split`."""
    check_count("count", count, 1, MAX_COUNT)
    found: dict[bytes, int] = {}
    for first in itertools.count(0, 16):
        inputs = np.stack([make(draw) for draw in range(first, first + 16)])
        for row in np.flatnonzero(signatures(kind, inputs) % np.uint64(3) == SPLITS.index(split)):
            found.setdefault(hashlib.sha256(inputs[row].tobytes()).digest(), first + int(row))
        if len(found) >= count:
            break
        if first > 30 * len(found) + 1000:
            raise InputError(
                f"only about {len(found)} distinct puzzles exist for the {split} split"
            )
    return list(found.values())[:count]


def sudoku_set(split: str, count: int, *, size: int = 9, givens: int = 0, seed: int = 0) -> DataSet:
    givens = givens or {4: 7, 6: 16}.get(size, 38)

    def make(draw: int) -> np.ndarray:
        return np.stack(sudoku.generate(size, givens, f"{seed}/{draw}")) + 1

    pairs = np.stack([make(i) for i in _draw("sudoku", split, count, lambda i: make(i)[0])])
    return sudoku_data("sudoku", pairs[:, 0], pairs[:, 1])


def sudoku_data(name: str, inputs: np.ndarray, labels: np.ndarray) -> DataSet:
    side = round(inputs.shape[1] ** 0.5)
    return DataSet(name, "sudoku", side + 2, [Part(inputs, labels, side, ignored=0)])


def maze_unique_set(
    split: str, count: int, *, size: int = 30, shortest: int = 0, longest: int = 0, seed: int = 0
) -> DataSet:
    # Other sizes keep the paper's 100 to 140 moves in proportion to the open area.
    area = ((size - 1) // 2 / 14) ** 2
    shortest = shortest or min(max(1, round(100 * area)), longest or MAX_COUNT)
    longest = longest or max(shortest, round(140 * area))

    def make(draw: int) -> mazes.Maze:
        return mazes.unique_maze(size, shortest, longest, f"{seed}/{draw}")

    drawn = [make(i) for i in _draw("maze", split, count, lambda i: mazes.to_tokens(make(i)))]
    inputs = np.stack([mazes.to_tokens(maze).ravel() for maze in drawn])
    labels = np.stack([mazes.to_tokens(maze, maze.path()).ravel() for maze in drawn])
    return DataSet("maze-unique", "maze", 6, [Part(inputs, labels, size, ignored=0)])


def _image_part(drawn: list[mazes.Maze], size: int) -> Part:
    paths = np.array([maze.path() for maze in drawn])
    return Part(np.stack([mazes.to_image(maze) for maze in drawn]), mazes.to_pixels(paths), size)


def dt_maze_set(
    split: str, count: int, *, size: int = 9, dead_end: int = 1, seed: int = 0
) -> DataSet:
    def make(draw: int) -> mazes.Maze:
        return mazes.lattice_maze(size, bool(dead_end), f"{seed}/{draw}")

    drawn = [make(i) for i in _draw("image", split, count, lambda i: mazes.to_tokens(make(i)))]
    return DataSet("dt-mazes", "image", 2, [_image_part(drawn, size)])


def ood_mazes(sizes: list[int], limit: int | None) -> DataSet:
    """The paper's test set for Deep Thinking, made by the procedure of Knutson et al. (2026)."""
    parts = []
    with resources.files(__package__).joinpath("ood-mazes.npz").open("rb") as file:
        stored = np.load(file)
        for size in sizes:
            if size not in OOD_SIZES:
                raise InputError(f"its sizes are 9, 19, ..., 99, not {size}")
            side = size + 2
            grids = np.unpackbits(stored[f"open_{size}"], axis=1)[:limit, : side * side]
            ends = zip(
                stored[f"start_{size}"].tolist(), stored[f"goal_{size}"].tolist(), strict=True
            )
            drawn = [
                mazes.Maze(grid.reshape(side, side).astype(bool), tuple(start), tuple(goal))
                for grid, (start, goal) in zip(grids, ends, strict=False)
            ]
            parts.append(_image_part(drawn, size))
    return DataSet("ood-mazes", "image", 2, parts)
