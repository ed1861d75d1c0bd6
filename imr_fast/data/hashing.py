"""Hashes of integers, from which all seeds are derived, and of puzzles, which decide splits."""

import hashlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast.errors import InputError

SPLITS = ("train", "validation", "test")
MAX_COUNT = 10_000_000  # of generated puzzles in a split

Signatures = Callable[[np.ndarray], np.ndarray]  # a uint64 for each input, equal for one puzzle


def scramble(values: np.ndarray) -> np.ndarray:
    """Hash each uint64, by the output function of SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    values ^= values >> np.uint64(31)
    return values


def host_seeds(*numbers: Any) -> np.ndarray:
    """Return an int64 seed for each combination of `numbers`: integers, or arrays of them."""
    mixed = np.zeros(1, np.uint64)
    for number in numbers:
        mixed = scramble(mixed + np.asarray(number).astype(np.uint64))
    return (mixed >> np.uint64(1)).astype(np.int64)


def seeds_for(*numbers: Any) -> Tensor:
    """Return `host_seeds` as a tensor."""
    return torch.from_numpy(host_seeds(*numbers))


def plain_signatures(inputs: np.ndarray) -> np.ndarray:
    """Hash each row of `inputs`, whatever dtype it is stored in."""
    rows = inputs.astype(np.complex64 if np.iscomplexobj(inputs) else np.float32)
    digests = [hashlib.sha256(row.tobytes()).digest()[:8] for row in rows]
    return np.frombuffer(b"".join(digests), "<u8")


def draw(
    split: str,
    count: int,
    make: Callable[[int], np.ndarray],
    signatures: Signatures = plain_signatures,
) -> list[int]:
    """Return the first `count` numbers whose puzzles `make(number)` differ and belong to `split`.

    A hash of each puzzle decides its split. So no split ever shares a puzzle with another, whatever
    their seeds and counts.
    """
    found: dict[bytes, int] = {}
    for first in itertools.count(0, 16):
        inputs = np.stack([make(number) for number in range(first, first + 16)])
        for row in np.flatnonzero(signatures(inputs) % np.uint64(3) == SPLITS.index(split)):
            found.setdefault(hashlib.sha256(inputs[row].tobytes()).digest(), first + int(row))
        if len(found) >= count:
            break
        if first > 30 * len(found) + 1000:
            raise InputError(
                f"only about {len(found)} distinct puzzles exist for the {split} split"
            )
    return list(found.values())[:count]
