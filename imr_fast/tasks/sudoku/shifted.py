"""Sudoku folders with one more special token than ours, as nano-trm writes them."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from imr_fast.data.dataset import DataSet, Rows
from imr_fast.tasks.sudoku.task import Sudoku


@dataclass(frozen=True)
class _Lowered:
    source: Rows

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def __getitem__(self, rows: Any) -> np.ndarray:
        values = self.source[rows]
        return values - (values > 0)


def in_our_tokens(data: DataSet) -> DataSet:
    """With digit d as token d + 1, if it is token d + 2 in a sample that obeys the rules."""
    (part,) = data.parts
    if data.classes != math.isqrt(part.inputs.shape[1]) + 3 or part.labels is None:
        return data
    lowered = dataclasses.replace(part, inputs=_Lowered(part.inputs), labels=_Lowered(part.labels))
    x, target = lowered.batch(lowered.sample())
    if (part.ignored or 0) > 0 or not all(map(Sudoku().obeys, x, target)):
        return data
    return dataclasses.replace(data, classes=data.classes - 1, parts=[lowered])
