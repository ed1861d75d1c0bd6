"""A user's own puzzles: from a file or a string to a model's input, and its prediction back."""

import io
import math
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from imr_fast.data import maze_files, mazes, sudoku
from imr_fast.data.dataset import Kind
from imr_fast.data.sudoku_text import read_entries
from imr_fast.data.text import numbered_lines
from imr_fast.errors import InputError

# By token. The path is light, so that the picture reads back as the same maze.
_PALETTE = np.array(
    [(0, 0, 0), (0, 0, 0), (255, 255, 255), (0, 255, 0), (255, 0, 0), (130, 180, 255)], np.uint8
)


@dataclass
class SudokuPuzzle:
    grid: np.ndarray

    def model_input(self) -> np.ndarray:
        return self.grid.astype(np.int64) + 1

    def text(self, prediction: np.ndarray | None = None) -> str:
        digits = self.grid if prediction is None else prediction - 1
        return "".join(str(digit) if digit > 0 else "." for digit in digits)

    def drawing(self, prediction: np.ndarray) -> str:
        side = math.isqrt(len(self.grid))
        tall, wide = sudoku.BOXES[side]
        boxes = np.array(list(self.text(prediction))).reshape(side, -1, wide)
        lines = [" | ".join(" ".join(box) for box in row) for row in boxes]
        rule = re.sub(r"[^|]", "-", lines[0]).replace("|", "+")
        return f"\n{rule}\n".join("\n".join(lines[at : at + tall]) for at in range(0, side, tall))


@dataclass
class MazePuzzle:
    maze: mazes.Maze
    kind: Kind
    side: int  # of the square grid that a token model takes

    def model_input(self) -> np.ndarray:
        if self.kind == "image":
            return mazes.to_image(self.maze).astype(np.float32)
        rows, columns = self.maze.open.shape
        margins = ((0, self.side - rows), (0, self.side - columns))
        return (
            np.pad(mazes.to_tokens(self.maze), margins, constant_values=mazes.WALL)
            .astype(np.int64)
            .ravel()
        )

    def path(self, prediction: np.ndarray) -> np.ndarray:
        if self.kind == "image":
            return mazes.cells_of(prediction)
        rows, columns = self.maze.open.shape
        return prediction.reshape(self.side, -1)[:rows, :columns] >= mazes.START

    def text(self, prediction: np.ndarray | None = None) -> str:
        return maze_files.to_text(self.maze, None if prediction is None else self.path(prediction))

    drawing = text

    def png(self, prediction: np.ndarray) -> bytes:
        from PIL import Image

        cells = _PALETTE[mazes.to_tokens(self.maze, self.path(prediction))]
        scale, buffer = max(1, 600 // max(cells.shape)), io.BytesIO()
        Image.fromarray(cells.repeat(scale, 0).repeat(scale, 1)).save(buffer, "PNG")
        return buffer.getvalue()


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


def read_puzzles(source: str, tokens: int | None, cells: int | None) -> tuple[Kind, list[Any]]:
    """The puzzles in a source, for a model of so many tokens and cells; no tokens means images."""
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
            return "sudoku", [
                _sudoku(e.grids()[0], e.where, tokens, cells) for e in read_entries(lines, name)
            ]
        found = list(maze_files.from_text(lines, name))
    if not found:
        raise InputError(f"{name}: holds no puzzle")
    if tokens not in (None, 6):
        raise InputError(f"{name}: holds a maze, and this model does not solve mazes")
    kind: Kind = "image" if tokens is None else "maze"
    puzzles = [
        MazePuzzle(maze, kind, math.isqrt(cells or 0) or max(maze.open.shape)) for maze in found
    ]
    if large := next((p for p in puzzles if max(p.maze.open.shape) > p.side), None):
        raise InputError(
            f"{name}: a maze is {large.maze.open.shape}; the model takes {large.side} a side"
        )
    return kind, puzzles


def _sudoku(grid: np.ndarray, where: str, tokens: int | None, cells: int | None) -> SudokuPuzzle:
    side = math.isqrt(len(grid))
    if tokens != side + 2 or cells not in (None, len(grid)):
        raise InputError(
            f"{where}: is a Sudoku of {len(grid)} cells, which this model does not solve"
        )
    return SudokuPuzzle(grid)
