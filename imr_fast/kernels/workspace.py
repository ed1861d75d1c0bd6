"""What the operations of EqR's steps without gradient share. They all work in place."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from imr_fast.core.noise import plain_normal
from imr_fast.core.state import wide

NARROW = 128  # the longest line that fits one tile
WIDEST_ROW = 8_192  # that fits the registers of one program


class Sizes(NamedTuple):
    """All of an EqR model that its kernels depend on."""

    positions: int
    width: int
    layers: int
    heads: int  # 0 for the mixer
    mixing_inner: int
    inner: int
    rope: bool


class Ending(NamedTuple):
    """What follows the last layer: damping (eq. 16), noise, the sum, and the next update's input.

    Its switches are numbers, so one compiled kernel serves every update, with or without noise.
    """

    h: Tensor  # becomes the new state
    other: Tensor  # the next input is h + other + injects * injected
    injected: Tensor
    total: Tensor  # gains sums * h
    seeds: Tensor
    # The noise's stream is read from the device, and its successor is left there for the next
    # update. So a replayed CUDA graph draws fresh noise with no launch to advance a counter.
    stream: Tensor
    next_stream: Tensor
    damping: float
    noise: float
    injects: float
    sums: float


SubLayer = Callable[[Ending | None], None]


class Workspace:
    def __init__(self, x: Tensor, eps: float) -> None:
        """x is (batch, positions, width): each sub-layer's input, and then its output."""
        self.x, self.eps = x, eps
        self._buffers: dict[tuple[str, tuple[int, ...]], Tensor] = {}

    def buffer(self, name: str, *shape: int) -> Tensor:
        """Layers share their buffers. What no kernel writes stays zero."""
        if (key := (name, shape)) not in self._buffers:
            self._buffers[key] = self.x.new_zeros(shape)
        return self._buffers[key]

    def finish(self, out: Tensor, ending: Ending | None) -> None:
        """Make `out` the sub-layer's result, in plain PyTorch."""
        if ending is None:
            self.x.copy_(out)
            return
        dtype = wide(out.dtype)
        new = torch.lerp(ending.h.to(dtype), out.to(dtype), ending.damping)
        if ending.noise:
            new += ending.noise * plain_normal(ending.seeds, ending.stream[0], *out.shape[1:])
            torch.add(ending.stream, 1, out=ending.next_stream)
        ending.h.copy_(new)
        if ending.sums:
            ending.total.add_(ending.h)
        other = ending.other + ending.injected if ending.injects else ending.other
        torch.add(ending.h, other, out=self.x)


def round_up(size: int, multiple: int = 128) -> int:
    """By default, to a multiple of every tile size."""
    return size + -size % multiple


def cover(size: int) -> int:
    """The power of two that holds `size`, from the 16 that a tensor-core product needs."""
    return max(16, 1 << (size - 1).bit_length())


def pad(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return F.pad(matrix, (0, columns - matrix.shape[1], 0, rows - len(matrix))).contiguous()
