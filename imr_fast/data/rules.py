"""What the rules of a task say about an example and an answer, whatever its label is."""

import math

import numpy as np

from imr_fast.data import mazes, sudoku
from imr_fast.data.dataset import Kind
from imr_fast.errors import InputError


def maze_in(kind: Kind, x: np.ndarray) -> mazes.Maze | None:
    """The maze that an input shows, if it shows one."""
    try:
        if kind == "maze":
            return mazes.from_tokens(x.reshape(math.isqrt(len(x)), -1))
        if kind == "image":
            return mazes.from_colours(mazes.cells_of(x))
    except InputError:
        pass
    return None


def start_degree(kind: Kind, x: np.ndarray) -> int | None:
    maze = maze_in(kind, x)
    return None if maze is None else len(maze.neighbours(maze.start))


def is_valid(kind: Kind, x: np.ndarray, prediction: np.ndarray) -> bool | None:
    """Whether a Sudoku is solved, or a maze's answer is a shortest path. None for other data."""
    if kind == "sudoku":
        return sudoku.is_solution(x.astype(int) - 1, prediction - 1)
    if (maze := maze_in(kind, x)) is None:
        return None
    if kind == "image":
        path = mazes.cells_of(prediction)
        drawn = mazes.to_pixels(path)
    else:
        path = prediction.reshape(maze.open.shape) >= mazes.START
        drawn = mazes.to_tokens(maze, path & maze.open).ravel()
    return np.array_equal(drawn, prediction) and maze.is_shortest_path(path)
