"""Counter-based Gaussian noise, the same on every backend.

Columns 4q to 4q+3 of row r come from one call of Philox4x32-7 (Salmon et al., 2011), with the
example's seed as the key and (q, r, stream, 0) as the counter, through two Box-Muller transforms.
So recomputation sees the same noise, and an example's noise does not depend on its batch.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from imr_fast.errors import InputError

START_STREAMS = 2  # streams 0 and 1 draw the starting state; update i draws from stream 2 + i
_LOW_32 = 0xFFFFFFFF


class Noise:
    """The randomness of one rollout: a standard deviation, and a seed for each example."""

    def __init__(
        self, scale: float, generator: torch.Generator | None = None, seeds: Tensor | None = None
    ) -> None:
        self.scale = scale
        self._generator = generator
        self._given = seeds
        # Whether the caller's seeds must also decide a start that is drawn from the global streams.
        self.covers_start = seeds is not None or generator is not None
        self._seeds: Tensor | None = None

    def seeds(self, batch: Tensor) -> Tensor:
        """(len(batch),) int64. Drawn at first use, so a deterministic rollout draws nothing."""
        if self._seeds is None:
            seeds, generator, shape = self._given, self._generator, (len(batch),)
            if seeds is None and generator is None:
                seeds = torch.randint(2**62, shape, device=batch.device)
            elif seeds is None and generator is not None:
                seeds = torch.randint(2**62, shape, generator=generator, device=generator.device)
            if not isinstance(seeds, Tensor) or seeds.dtype != torch.int64 or seeds.shape != shape:
                raise InputError(f"seeds must be an int64 tensor of shape ({len(batch)},)")
            self._seeds = seeds.to(batch.device, copy=True).contiguous()  # recomputation needs them
        if len(self._seeds) != len(batch):
            raise InputError("with noise, every tensor of the state must begin with the batch axis")
        return self._seeds

    def add_to(
        self,
        state: Tensor,
        index: int,
        backend: str = "reference",
        *,
        normal: Callable[[Tensor, int, int, int, str], Tensor] | None = None,
    ) -> Tensor:
        """`state` plus the noise of update `index`. Its last axis holds the columns.

        `normal` draws the same values with the kernels of `backend`.
        """
        if self.scale == 0:
            return state
        width = state.shape[-1] if state.dim() > 1 else 1
        rows = state[0].numel() // width
        where = self.seeds(state), START_STREAMS + index, rows, width
        draws = plain_normal(*where) if normal is None else normal(*where, backend)
        return torch.add(state, draws.view(state.shape), alpha=self.scale).to(state.dtype)


def philox(counter: list[Tensor], seeds: Tensor) -> list[Tensor]:
    """Philox4x32-7 on 32-bit words held in int64."""
    key0, key1 = seeds & _LOW_32, (seeds >> 32) & _LOW_32
    c0, c1, c2, c3 = counter
    for _ in range(7):
        p0, p2 = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1 = ((p2 >> 32) ^ c1 ^ key0) & _LOW_32, p2
        c2, c3 = ((p0 >> 32) ^ c3 ^ key1) & _LOW_32, p0
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return [c0, c1 & _LOW_32, c2, c3 & _LOW_32]


def plain_normal(seeds: Tensor, stream: int | Tensor, rows: int, width: int) -> Tensor:
    quads = torch.arange(-(-width // 4), device=seeds.device)
    lines = torch.arange(rows, device=seeds.device)[:, None]
    zero = seeds.new_zeros(())
    counter = [quads, lines, (zero + stream) & _LOW_32, zero]
    u = [((word >> 9).float() + 0.5) * 2**-23 for word in philox(counter, seeds[:, None, None])]
    draws = []
    for size, turn in (u[:2], u[2:]):
        radius, angle = (-2 * size.log()).sqrt(), (turn - 0.5) * math.tau
        draws += [radius * angle.cos(), radius * angle.sin()]
    return torch.stack(draws, -1).flatten(-2)[..., :width].contiguous()
