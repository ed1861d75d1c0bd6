"""What a report draws of one example."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor


@dataclass
class Plane:
    """The first two principal components of the states from depth `first` on."""

    first: int
    path: np.ndarray  # (states, 2)
    explained: np.ndarray  # the share of the variance on each axis
    axes: tuple[np.ndarray, np.ndarray]
    regions: np.ndarray  # whether the head is right at each point of a grid


@dataclass
class Portrait:
    title: str
    x: Any
    target: Tensor
    predictions: dict[int, dict[str, Tensor]]  # by depth, then by readout
    correct: dict[str, list[bool]]  # by readout, at depths 1, 2, ...
    planes: list[Plane]
