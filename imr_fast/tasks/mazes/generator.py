"""Mazes that are made on the spot, and the paper's test mazes."""

from importlib import resources

import numpy as np

from imr_fast.data.dataset import DataSet, Part
from imr_fast.data.splitting import MAX_COUNT, draw
from imr_fast.errors import InputError
from imr_fast.tasks.mazes import grids as mazes
from imr_fast.tasks.mazes.task import MazeImages, MazeTokens

OOD_SIZES = range(9, 100, 10)


def maze_unique_set(
    split: str, count: int, *, size: int = 30, shortest: int = 0, longest: int = 0, seed: int = 0
) -> DataSet:
    # Other sizes keep the paper's 100 to 140 moves in proportion to the open area.
    area = ((size - 1) // 2 / 14) ** 2
    shortest = shortest or min(max(1, round(100 * area)), longest or MAX_COUNT)
    longest = longest or max(shortest, round(140 * area))

    def make(number: int) -> mazes.Maze:
        return mazes.unique_maze(size, shortest, longest, f"{seed}/{number}")

    drawn = [make(i) for i in draw(split, count, lambda i: mazes.to_tokens(make(i)))]
    inputs = np.stack([mazes.to_tokens(maze).ravel() for maze in drawn])
    labels = np.stack([mazes.to_tokens(maze, maze.path()).ravel() for maze in drawn])
    return DataSet("maze-unique", MazeTokens._name, 6, [Part(inputs, labels, size, ignored=0)])


def _image_part(drawn: list[mazes.Maze], size: int) -> Part:
    paths = np.array([maze.path() for maze in drawn])
    return Part(np.stack([mazes.to_image(maze) for maze in drawn]), mazes.to_pixels(paths), size)


def dt_maze_set(
    split: str, count: int, *, size: int = 9, dead_end: int = 1, seed: int = 0
) -> DataSet:
    def make(number: int) -> mazes.Maze:
        return mazes.lattice_maze(size, bool(dead_end), f"{seed}/{number}")

    drawn = [make(i) for i in draw(split, count, lambda i: mazes.to_tokens(make(i)))]
    return DataSet("dt-mazes", MazeImages._name, 2, [_image_part(drawn, size)])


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
    return DataSet("ood-mazes", MazeImages._name, 2, parts)
