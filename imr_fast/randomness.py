"""The global random streams, which other people's modules and data sets draw from."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

_CPU = torch.device("cpu")


def reseed(seed: int) -> None:
    """Those of the CPU. Call it only within `seeded`."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Within this context all draws follow from `seed`. After it the streams are as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    on_gpu = device.type == "cuda"
    try:
        with torch.random.fork_rng([device] if on_gpu else []):
            reseed(seed)
            if on_gpu:
                with torch.cuda.device(device):
                    torch.cuda.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
