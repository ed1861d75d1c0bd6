"""Randomness: our own counter-based noise, and the global streams that other people's code uses.

The noise is the same on every backend. Columns 4q to 4q+3 of row r come from one call of
Philox4x32-7 (Salmon et al., 2011), with the example's seed as the key and (q, r, stream, 0) as the
counter, through two Box-Muller transforms. So recomputation sees the same noise, and an example's
noise does not depend on its batch.
"""

import contextlib
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast.core import torch_compat
from imr_fast.core.tensors import as_real
from imr_fast.errors import InputError

START_STREAMS = 2  # streams 0 and 1 draw the starting state; update i draws from stream 2 + i
_LOW_32 = 0xFFFFFFFF
_CPU = torch.device("cpu")


class Noise:
    """The randomness of one rollout: a standard deviation, and a seed for each example.

    Args:
        scale: The standard deviation of the transition noise.
        generator: The source of the seeds; by default torch's global one.
        seeds: (batch,) int64, in place of `generator`.
    """

    def __init__(
        self, scale: float, generator: torch.Generator | None = None, seeds: Tensor | None = None
    ) -> None:
        self.scale = scale
        self._generator = generator
        self._given = seeds
        self._seeds: Tensor | None = None
        # Whether the seeds must also decide what a model's own code draws from the global streams.
        self.covers_own_draws = seeds is not None or generator is not None

    def seeds(self, batch: Tensor) -> Tensor:
        """Return (len(batch),) int64. They are drawn at first use, and so only if needed."""
        if self._seeds is None:
            seeds = self._draw_seeds(batch) if self._given is None else self._given
            is_int64 = isinstance(seeds, Tensor) and seeds.dtype == torch.int64
            if not is_int64 or seeds.shape != (len(batch),):
                raise InputError(f"seeds must be an int64 tensor of shape ({len(batch)},)")
            self._seeds = seeds.to(batch.device, copy=True).contiguous()  # recomputation needs them
        if len(self._seeds) != len(batch):
            raise InputError("with noise, every tensor of the state must begin with the batch axis")
        return self._seeds

    def _draw_seeds(self, batch: Tensor) -> Tensor:
        generator = self._generator
        if generator is None:
            return torch.randint(2**62, (len(batch),), device=batch.device)
        return torch.randint(2**62, (len(batch),), generator=generator, device=generator.device)

    def add_to(
        self,
        state: Tensor,
        index: int,
        backend: str = "reference",
        *,
        normal: Callable[[Tensor, int, int, int, str], Tensor] | None = None,
    ) -> Tensor:
        """Return `state` plus the noise of update `index`.

        The last axis of `state` holds the columns. The real and the imaginary part of a complex
        value each get noise of the full scale. `normal` draws the same values with the kernels of
        `backend`.
        """
        if self.scale == 0:
            return state
        if state.is_complex():
            return torch.view_as_complex(self.add_to(as_real(state), index, backend, normal=normal))
        width = state.shape[-1] if state.dim() > 1 else 1
        rows = state[0].numel() // width
        where = (self.seeds(state), START_STREAMS + index, rows, width)
        draws = plain_normal(*where) if normal is None else normal(*where, backend)
        return torch.add(state, draws.view(state.shape), alpha=self.scale).to(state.dtype)


def philox(counter: list[Tensor], seeds: Tensor) -> list[Tensor]:
    """Apply Philox4x32-7 to four 32-bit words, which are held in int64."""
    key0 = seeds & _LOW_32
    key1 = (seeds >> 32) & _LOW_32
    c0, c1, c2, c3 = counter
    for _ in range(7):
        p0 = c0 * 0xD2511F53
        p2 = c2 * 0xCD9E8D57
        c0 = ((p2 >> 32) ^ c1 ^ key0) & _LOW_32
        c1 = p2
        c2 = ((p0 >> 32) ^ c3 ^ key1) & _LOW_32
        c3 = p0
        key0 = key0 + 0x9E3779B9
        key1 = key1 + 0xBB67AE85
    return [c0, c1 & _LOW_32, c2, c3 & _LOW_32]


def plain_normal(seeds: Tensor, stream: int | Tensor, rows: int, width: int) -> Tensor:
    """Return (examples, rows, width) standard normal draws in float32, in plain PyTorch."""
    quads = torch.arange(-(-width // 4), device=seeds.device)
    lines = torch.arange(rows, device=seeds.device)[:, None]
    zero = seeds.new_zeros(())
    counter = [quads, lines, (zero + stream) & _LOW_32, zero]
    words = philox(counter, seeds[:, None, None])
    uniform = [((word >> 9).float() + 0.5) * 2**-23 for word in words]
    draws = []
    for size, turn in (uniform[:2], uniform[2:]):
        radius = (-2 * size.log()).sqrt()
        angle = (turn - 0.5) * math.tau
        draws += [radius * angle.cos(), radius * angle.sin()]
    return torch.stack(draws, -1).flatten(-2)[..., :width].contiguous()


# The global streams of torch, NumPy and Python


@contextlib.contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Make all draws within this context follow from `seed`, and then restore the streams."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            reseed(seed, device)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def reseed(seed: int, device: torch.device = _CPU) -> None:
    """Seed every global stream. Call it only within `seeded`, which restores them."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def stream_marks(device: torch.device = _CPU) -> dict[str, Any]:
    """Return, for each global stream, a value that changes with every draw from it."""
    numpy_state: Any = np.random.get_state()
    marks = {
        "random": hash(random.getstate()),
        "numpy.random": (numpy_state[1].tobytes(), *numpy_state[2:]),
        "torch's CPU generator": torch_compat.bytes_of(torch.get_rng_state()),
    }
    if device.type == "cuda":
        marks["torch's GPU generator"] = torch_compat.bytes_of(torch.cuda.get_rng_state(device))
    return marks
