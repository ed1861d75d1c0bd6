"""A user's own puzzles: from a file or a string, whichever task they are."""

import io
import math
import os
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from imr_fast.data.text import numbered_lines
from imr_fast.errors import InputError
from imr_fast.tasks.builtin import RuledTask
from imr_fast.tasks.mazes import files as maze_files
from imr_fast.tasks.mazes.puzzle import MazePuzzle, TokenPuzzle
from imr_fast.tasks.mazes.task import MazeImages, MazeTokens
from imr_fast.tasks.sudoku.puzzle import SudokuPuzzle
from imr_fast.tasks.sudoku.task import Sudoku
from imr_fast.tasks.sudoku.text import read_entries


def _content(source: str) -> tuple[str, bytes]:
    """A name for messages, and the bytes of a file, of standard input or of the argument itself."""
    if source == "-":
        return "standard input", sys.stdin.buffer.read()
    if os.path.exists(source):  # noqa: PTH110 (Path raises for a puzzle too long to be a name)
        with Path(source).open("rb") as file:
            start = file.read(6)
            return source, start if start == b"\x93NUMPY" else start + file.read()
    if (
        "\n" in source
        or "\\n" in source
        or len(re.findall(r"[0-9._]", source)) > 0.4 * max(len(source), 30)
    ):
        return "the argument", source.replace("\\n", "\n").encode(errors="replace")
    raise InputError(f"{source}: no such file")


def puzzles_for(source: str, config: object) -> tuple[RuledTask, list[Any]]:
    """The puzzles in a source, and their task. A model whose config has no tokens takes images."""
    tokens, cells = (getattr(config, size, None) for size in ("tokens", "cells"))
    name, data = _content(source)
    if data.startswith(b"\x89PNG"):
        found = [maze_files.from_png(data, name)]
    elif data.startswith(b"\x93NUMPY"):
        found = list(maze_files.from_array(Path(name)))
    else:
        lines = list(numbered_lines(io.BytesIO(data), name))
        has_walls = any(
            re.fullmatch(r"[#█ .SGo]*", line) and re.search("[SG]", line) for _, line in lines
        )
        has_digits = any(re.match(r"[^#]*\d", line) for _, line in lines)
        if (has_digits and not has_walls) or (tokens not in (None, 6) and not has_walls):
            return Sudoku(), [
                _sudoku(e.grids()[0], e.where, tokens, cells) for e in read_entries(lines, name)
            ]
        found = list(maze_files.from_text(lines, name))
    if not found:
        raise InputError(f"{name}: holds no puzzle")
    if tokens not in (None, 6):
        raise InputError(f"{name}: holds a maze, and this model does not solve mazes")
    if tokens is None:
        return MazeImages(), [MazePuzzle(maze) for maze in found]
    puzzles = [TokenPuzzle(maze, math.isqrt(cells or 0) or max(maze.open.shape)) for maze in found]
    if large := next((p for p in puzzles if max(p.maze.open.shape) > p.side), None):
        raise InputError(
            f"{name}: a maze is {large.maze.open.shape}; the model takes {large.side} a side"
        )
    return MazeTokens(), puzzles


def _sudoku(grid: np.ndarray, where: str, tokens: int | None, cells: int | None) -> SudokuPuzzle:
    side = math.isqrt(len(grid))
    if tokens != side + 2 or cells not in (None, len(grid)):
        raise InputError(
            f"{where}: is a Sudoku of {len(grid)} cells, which this model does not solve"
        )
    return SudokuPuzzle(grid)
