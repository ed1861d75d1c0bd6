"""Giving a user's random start, such as torch.randn_like, each example's own seed."""

from collections.abc import Callable
from typing import Any

import torch

from imr_fast import randomness
from imr_fast.core import trees
from imr_fast.core.devices import is_capturing
from imr_fast.core.noise import Noise
from imr_fast.core.state import State


def seeded_start(start: Callable[[Any], State], x: Any, noise: Noise) -> State:
    """start(x). If that draws random numbers, it is called again for one example at a time."""
    inputs = trees.tensors(x)
    device = inputs[0].device if inputs else torch.device("cpu")
    if not noise.covers_own_draws or is_capturing(device):
        return start(x)
    with randomness.seeded(0, device):
        before = randomness.marks(device)
        state = start(x)
        parts = trees.tensors(state)
        if randomness.marks(device) == before or not parts or not parts[0].dim():
            return state
        seeds = noise.seeds(parts[0]).tolist()

        def of_row(row: int) -> State:
            randomness.reseed(seeds[row] % 2**63, device)
            batch = (len(seeds),)
            return start(
                trees.map_tensors(lambda t: t[row : row + 1] if t.shape[:1] == batch else t, x)
            )

        # A start that knows its batch from elsewhere than x can only be seeded as a whole.
        first = of_row(0)
        if any(part.shape[:1] != (1,) for part in trees.tensors(first)):
            return first
        return trees.join([first, *map(of_row, range(1, len(seeds)))])
