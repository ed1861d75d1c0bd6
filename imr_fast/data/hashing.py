"""Hashes of integers, from which all seeds are derived."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def scramble(values: np.ndarray) -> np.ndarray:
    """A hash of each uint64 (the output function of SplitMix64)."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))


def host_seeds(*numbers: Any) -> np.ndarray:
    """An int64 seed for each combination of `numbers`, which are integers or arrays of them."""
    mixed = np.zeros(1, np.uint64)
    for number in numbers:
        mixed = scramble(mixed + np.asarray(number).astype(np.uint64))
    return (mixed >> np.uint64(1)).astype(np.int64)


def seeds_for(*numbers: Any) -> Tensor:
    return torch.from_numpy(host_seeds(*numbers))
