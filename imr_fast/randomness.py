"""The global random streams, which other people's modules and data sets draw from."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_CPU = torch.device("cpu")


def reseed(seed: int, device: torch.device = _CPU) -> None:
    """Call it only within `seeded`."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def marks(device: torch.device = _CPU) -> dict[str, Any]:
    """By stream, something that changes with every draw from it."""
    numpy: Any = np.random.get_state()
    found = {"random": hash(random.getstate()), "numpy.random": (numpy[1].tobytes(), *numpy[2:])}
    states = {"torch's CPU generator": torch.get_rng_state()}
    if device.type == "cuda":
        states["torch's GPU generator"] = torch.cuda.get_rng_state(device)
    with torch._C._DisableFuncTorch():  # whose tensors have no storage
        return found | {name: state.numpy().tobytes() for name, state in states.items()}


@contextlib.contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Within this context all draws follow from `seed`. After it the streams are as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            reseed(seed, device)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
