"""A user's own Sudoku: to a model's input, and its prediction back."""

import math
import re
from dataclasses import dataclass

import numpy as np

from imr_fast.tasks.sudoku import grids as sudoku


@dataclass
class SudokuPuzzle:
    grid: np.ndarray

    def model_input(self) -> np.ndarray:
        return self.grid.astype(np.int64) + 1

    def text(self, prediction: np.ndarray | None = None) -> str:
        digits = self.grid if prediction is None else np.where(self.grid, self.grid, prediction - 1)
        return "".join(str(digit) if digit > 0 else "." for digit in digits)

    def drawing(self, prediction: np.ndarray) -> str:
        side = math.isqrt(len(self.grid))
        tall, wide = sudoku.BOXES[side]
        boxes = np.array(list(self.text(prediction))).reshape(side, -1, wide)
        lines = [" | ".join(" ".join(box) for box in row) for row in boxes]
        rule = re.sub(r"[^|]", "-", lines[0]).replace("|", "+")
        return f"\n{rule}\n".join("\n".join(lines[at : at + tall]) for at in range(0, side, tall))
