"""Undoing the augmentations in ARC's token folders, which a puzzle's name records.

Token 0 pads, 1 ends a row or a column, and colour c is token c + 2. TRM names an augmented puzzle
NAME|||t3|||0291837465, and HRM NAME_t3_0291837465: a turn or a flip, then each colour's new colour.
"""

import math
import re
from dataclasses import dataclass

import numpy as np

FIRST_COLOUR = 2
_AUGMENTED = re.compile(r"(.*?)(?:\|\|\||_)t([0-7])(?:\|\|\||_)(\d{10})", re.DOTALL)
_UNDO = (
    lambda grid: grid,
    lambda grid: np.rot90(grid, -1),
    lambda grid: np.rot90(grid, 2),
    np.rot90,
    np.fliplr,
    np.flipud,
    np.transpose,
    lambda grid: np.rot90(grid, 2).T,
)


@dataclass(frozen=True)
class Augmentation:
    puzzle: str  # its name without it
    turn: int = 0
    colours: str = "0123456789"

    @classmethod
    def named(cls, name: str) -> "Augmentation":
        parts = _AUGMENTED.fullmatch(name)
        return cls(parts[1], int(parts[2]), parts[3]) if parts else cls(name)

    def undone(self, tokens: np.ndarray, question: np.ndarray) -> np.ndarray:
        """The original puzzle's grid of colours. It lies at the same corner as its `question`."""
        side = math.isqrt(len(tokens))
        top, left = divmod(int((question >= FIRST_COLOUR).argmax()), side)
        grid = tokens.reshape(side, side)[top:, left:].astype(np.int64) - FIRST_COLOUR
        # The largest rectangle of colours at that corner.
        widths = np.minimum.accumulate(((grid >= 0) & (grid <= 9)).cumprod(1).sum(1))
        height = int((widths * np.arange(1, len(widths) + 1)).argmax()) + 1
        grid = grid[: height * bool(widths[0]), : widths[height - 1]]
        return np.argsort(list(self.colours))[_UNDO[self.turn](grid)]
