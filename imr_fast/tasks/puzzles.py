"""A user's own puzzles: from a file or a string, whichever task they are."""

import io
import math
import os
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from imr_fast.data.formats import is_picture
from imr_fast.data.text import numbered_lines
from imr_fast.errors import InputError
from imr_fast.files import path_of
from imr_fast.tasks.builtin import RuledTask
from imr_fast.tasks.mazes import files as maze_files
from imr_fast.tasks.mazes import pictures
from imr_fast.tasks.mazes.puzzle import MazePuzzle, TokenPuzzle
from imr_fast.tasks.mazes.task import MazeImages, MazeTokens
from imr_fast.tasks.sources import place_of
from imr_fast.tasks.sudoku.puzzle import SudokuPuzzle
from imr_fast.tasks.sudoku.reading import entries_of, is_parquet
from imr_fast.tasks.sudoku.task import Sudoku


def _content(source: str) -> tuple[str, bytes]:
    """A name for messages, and the bytes of a file, of standard input or of the argument itself."""
    if source == "-":
        return "standard input", sys.stdin.buffer.read()
    if source.startswith("hf://") or os.path.exists(path_of(source)):  # noqa: PTH110 (Path raises for a puzzle too long to be a name)
        with (path := place_of(source)).open("rb") as file:
            start = file.read(6)
            return str(path), start if start == b"\x93NUMPY" else start + file.read()
    if (
        "\n" in source
        or "\\n" in source
        or len(re.findall(r"[0-9._]", source)) > 0.4 * max(len(source), 30)
    ):
        return "the argument", source.replace("\\n", "\n").encode(errors="replace")
    raise InputError(f"{source}: no such file")


def _maze_lines(data: bytes, name: str, takes_mazes: bool) -> list[tuple[int, str]] | None:
    """None for what is to be read as Sudoku."""
    if is_parquet(data):
        return None
    lines = list(numbered_lines(io.BytesIO(data), name, any_length=bool))
    has_digits = any(re.match(r"[^#]*\d", line) for _, line in lines)
    has_end = any(maze_files.has_end(line) for _, line in lines)
    return lines if has_end or (takes_mazes and not has_digits) else None


def puzzles_for(source: str, config: object) -> tuple[RuledTask, list[Any]]:
    """The puzzles in a source, and their task. A model whose config has no tokens takes images."""
    tokens, cells = (getattr(config, size, None) for size in ("tokens", "cells"))
    name, data = _content(source)
    if is_picture(data):
        found = [pictures.from_file(data, name)]
    elif data.startswith(b"\x93NUMPY"):
        found = list(maze_files.from_array(Path(name)))
    elif (lines := _maze_lines(data, name, takes_mazes=tokens in (None, 6))) is not None:
        found = list(maze_files.from_text(lines, name))
    else:
        entries = entries_of(io.BytesIO(data), name)
        return Sudoku(), [_sudoku(e.grids()[0], e.where, tokens, cells) for e in entries]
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
