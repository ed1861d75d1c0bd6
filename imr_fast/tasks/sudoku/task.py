"""Sudoku as tokens: 1 for a blank, and d + 1 for digit d."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from imr_fast.data.dataset import IGNORE
from imr_fast.tasks.builtin import RuledTask
from imr_fast.tasks.sudoku import grids

_WRONG, _FILLED = (0.96, 0.81, 0.81), (0.2, 0.45, 0.95)


class Sudoku(RuledTask):
    _name, title = "sudoku", "Sudoku"
    has_symmetric_groups = True

    def has_shape(self, x: Tensor, target: Tensor) -> bool:
        side = math.isqrt(x.numel())
        if not (x.shape == target.shape == (side * side,) and side in grids.BOXES):
            return False
        return not x.is_floating_point() and bool(0 <= x.min() <= x.max() <= side + 1)

    def signatures(self, inputs: np.ndarray) -> np.ndarray:
        return grids.signatures(np.maximum(inputs, 1) - 1)

    def is_valid(self, x: Tensor, prediction: Tensor) -> bool:
        return grids.is_solution(x.numpy() - 1, prediction.numpy() - 1)

    def solution(self, logits: Tensor, x: Tensor) -> Tensor:
        """The givens stay, and each blank takes its likeliest digit."""
        return x.where(x > 1, logits[..., 2:].argmax(-1) + 2)

    def augment_all(
        self, x: Tensor, target: Tensor, rngs: list[np.random.Generator]
    ) -> tuple[Tensor, Tensor]:
        drawn = [grids.symmetry(math.isqrt(x.shape[1]), rng) for rng in rngs]
        cells, digits = (torch.from_numpy(np.stack(each)) for each in zip(*drawn, strict=True))
        tokens = F.pad(digits + 1, (1, 0))
        x, target = x.gather(1, cells), target.gather(1, cells)
        return tokens.gather(1, x), tokens.gather(1, target.clamp(min=0)).where(target >= 0, IGNORE)

    def groups(self, x: Tensor, target: Tensor) -> dict[str, Any]:
        return {"size": math.isqrt(len(x))}

    def draw(self, axes: Any, x: Tensor, prediction: Tensor, target: Tensor) -> None:
        side = math.isqrt(len(x))
        wrong = ((prediction != target) & self.scored(target)).view(side, side, 1)
        axes.imshow(np.where(wrong, _WRONG, 1.0))
        for cell, (given, token) in enumerate(zip(x > 1, prediction.tolist(), strict=True)):
            style = {"color": "k", "weight": "bold"} if given else {"color": _FILLED}
            digit = str(token - 1) if token > 1 else "·"
            place = cell % side, cell // side
            axes.text(*place, digit, style, ha="center", va="center", size=8, in_layout=False)
        for rule, step in zip((axes.axhline, axes.axvline), grids.BOXES[side], strict=True):
            for line in range(step, side, step):
                rule(line - 0.5, color="k", lw=0.8)
