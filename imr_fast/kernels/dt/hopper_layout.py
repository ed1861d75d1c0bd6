"""Activations and filters as csrc/cuda/hopper/api.h lays them out, and one convolution of them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from imr_fast.kernels import native
from imr_fast.kernels.dt import cuda

TILES = (128, 256)  # the pixels that a block takes at a time
COLUMNS = (160, 128, 96, 64, 32, 8)  # the outputs that it takes at a time
WIDTHS = (32, 64, 128, 256)


def padded_width(channels: int) -> int:
    return next(width for width in WIDTHS if width >= channels)


class Filter(NamedTuple):
    packed: Tensor | None
    inputs: int
    outputs: int
    columns: int


def widened(weight: Tensor, outputs: int, inputs: int) -> Tensor:
    """A (·, ·, 3, 3) weight with zeros for the further outputs and inputs."""
    return F.pad(weight, (0, 0, 0, 0, 0, inputs - weight.shape[1], 0, outputs - len(weight)))


def pack(weight: Tensor, of_patches: Tensor | None = None, *, columns: int = 0) -> Filter:
    """`weight` is padded already. `of_patches` is the input's share, (at most outputs, 3, 3, 3)."""
    outputs, inputs = weight.shape[:2]
    columns = columns or next(size for size in COLUMNS if outputs % size == 0)
    # Each output's weights in the order of the sum: row of taps, 32 inputs, tap, input.
    rows = weight.unflatten(1, (-1, 32)).permute(0, 3, 1, 4, 2).flatten(1)
    if of_patches is not None:
        more = F.pad(of_patches.flatten(1), (0, 32 - 27, 0, outputs - len(of_patches)))
        rows = torch.cat([rows, more], 1)
    if columns > 8:  # a thread's four pairs of columns, which lie 8 apart, become one chunk
        rows = rows.unflatten(0, (-1, 4, 4, 2)).transpose(1, 2)
    packed = rows.reshape(outputs // columns, columns, -1, 8).transpose(1, 2).contiguous()
    return Filter(packed, inputs, outputs, columns)


def _words(values: Tensor) -> Tensor:
    """A copy between layouts is faster when it moves four channels at a time."""
    return values.view(torch.int64)


class Layout:
    """For one batch of images. "Planes" are (channels / 8, plane, 8) tensors in its dtype."""

    def __init__(self, x: Tensor, tile: int) -> None:
        self._x = x
        self._count, _, self._height, self._width = x.shape
        self._pixels = self._count * (self._height + 1) * (self._width + 1)
        # A tap reaches a row, its gutter and one pixel more. Whole 128 bytes keep stores aligned.
        self._margin = -(-(self._width + 2) // 8) * 8
        self._plane = -(-self._pixels // tile) * tile + 2 * self._margin
        inside = x.new_zeros(self._plane, 1, dtype=torch.uint8)
        self._images(inside).fill_(1)
        shape = (self._count, self._height, self._width)
        self.described = (shape, self._margin, self._plane, inside, tile)

    def _images(self, plane: Tensor) -> Tensor:
        """A view of (..., plane, n) as (..., batch, height, width, n)."""
        pixels = plane.narrow(-2, self._margin, self._pixels)
        return pixels.unflatten(-2, (self._count, self._height + 1, -1))[..., :-1, :-1, :]

    def zeros(self, channels: int) -> Tensor:
        return self._x.new_zeros(channels // 8, self._plane, 8)

    def to_planes(self, h: Tensor, channels: int) -> Tensor:
        """A copy of (batch, at most `channels`, height, width)."""
        h = h.detach().to(self._x.dtype).permute(0, 2, 3, 1)
        h = (F.pad(h, (0, extra)) if (extra := -h.shape[3] % 8) else h).contiguous().view(-1)
        h = h.clone() if h.storage_offset() % 4 else h
        chunks = _words(h).view(self._count, self._height, self._width, -1, 2).movedim(3, 0)
        planes = self.zeros(channels)
        self._images(_words(planes))[: len(chunks)] = chunks
        return planes

    def from_planes(self, planes: Tensor, channels: int) -> Tensor:
        """A channels-last copy of the first `channels`, as (batch, channels, height, width)."""
        chunks = self._images(_words(planes[: -(-channels // 8)])).movedim(0, 3)
        h = chunks.clone(memory_format=torch.contiguous_format).flatten(3).view(planes.dtype)
        return h[..., :channels].permute(0, 3, 1, 2)

    def patches(self) -> Tensor:
        """The 27 values of the input around each pixel, in the order of a flattened filter."""
        windows = F.pad(self._x.detach(), (1, 1, 1, 1)).unfold(2, 3, 1).unfold(3, 3, 1)
        return self.to_planes(windows.permute(0, 2, 3, 1, 4, 5).flatten(3).movedim(3, 1), 32)

    def conv(
        self,
        h: Tensor,
        weights: Filter,
        *,
        relu: bool = False,
        patches: Tensor | None = None,
        add: Tensor | None = None,
        gate: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """conv(h) + the patches' product + add, zeroed where gate <= 0. All are planes."""
        out = self.zeros(weights.outputs) if out is None else out
        relu_from = 0 if relu else weights.outputs
        with cuda._place(h) as place:
            native.cuda_build().hopper.conv(
                self.described, weights, h, out, relu_from, patches, add, gate, place
            )
        return out
