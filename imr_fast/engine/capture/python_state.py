"""What some code can reach in Python. A graph would neither change it nor see it change."""

import numbers
import random
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast import randomness
from imr_fast.core.reach import CONTAINERS, ITEMS, walk

Facts = dict[str, Any]  # by the path to each


def _fact(thing: Any, device: torch.device) -> Any:
    if isinstance(thing, Tensor):
        # A graph sees what is written on its own device.
        is_seen = thing.device == device or thing.is_inference()
        address = thing.data_ptr() if thing.layout == torch.strided else id(thing)
        return address, thing.shape, thing.requires_grad, is_seen or thing._version
    if isinstance(thing, (dict, *CONTAINERS)):
        return len(thing)
    if isinstance(thing, np.ndarray):
        return zlib.crc32(thing.flat[:ITEMS].tobytes())
    if isinstance(thing, random.Random):
        return hash(thing.getstate())
    if isinstance(thing, np.random.Generator):
        return repr(thing.bit_generator.state)
    if isinstance(thing, numbers.Number | str) or type(thing).__module__ == "itertools":
        return repr(thing)
    return type(thing)


def reachable(roots: Mapping[str, Any], device: torch.device) -> Facts:
    return {path: _fact(thing, device) for path, thing in walk(roots)}


def random_streams(device: torch.device) -> Facts:
    """Those of the host."""
    streams = randomness.marks()
    if device.type == "cpu":
        del streams["torch's CPU generator"]
    return streams


def change(before: Facts, after: Facts) -> str | None:
    if before == after:
        return None
    path = next(path for path in before | after if before.get(path) != after.get(path))
    return f"changes state in Python ({'.'.join(filter(None, path.split('.')))})"
