"""Drawing generated puzzles for a split.

A hash of each puzzle decides its split. So no split ever shares a puzzle with another, whatever
their seeds and counts.
"""

import hashlib
import itertools
from collections.abc import Callable

import numpy as np

from imr_fast.errors import InputError

SPLITS = ("train", "validation", "test")
MAX_COUNT = 10_000_000

Signatures = Callable[[np.ndarray], np.ndarray]  # a uint64 for each input, equal for one puzzle


def plain_signatures(inputs: np.ndarray) -> np.ndarray:
    digests = [hashlib.sha256(row.astype(np.float32).tobytes()).digest()[:8] for row in inputs]
    return np.frombuffer(b"".join(digests), "<u8")


def draw(
    split: str,
    count: int,
    make: Callable[[int], np.ndarray],
    signatures: Signatures = plain_signatures,
) -> list[int]:
    """The first `count` draws whose inputs are distinct and belong to `split`."""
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
