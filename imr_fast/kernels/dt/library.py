"""Deep Thinking on the library's convolutions: the reference, and the base of every variant."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from imr_fast.core.loop import Head, Loop, PlainLoop
from imr_fast.core.noise import Noise
from imr_fast.kernels.common import adder, normal


class Kernels:
    """The network for one batch of images. A variant overrides `conv`, or `step` and `head`.

    Args:
        backend: The backend that draws the noise and keeps the running sum.
        weights: The recall convolution, the four of the residual blocks and the three of the head.
        x: (batch, 3, height, width), in the dtype of the arithmetic.
        noise: What is added after each step.
    """

    def __init__(self, backend: str, weights: Sequence[Tensor], x: Tensor, noise: Noise) -> None:
        self.backend = backend
        self.x = x
        self.noise = noise
        self.width = len(weights[0])
        self.weights = [weights[0][:, : self.width], *weights[1:]]
        # The input's share of the recall convolution does not change with depth.
        self.recall = F.conv2d(x, weights[0][:, self.width :].to(x.dtype), padding=1)
        self.recall = self.recall.contiguous(memory_format=torch.channels_last)
        self._filters: dict[Any, Any] = {}  # weights in a variant's layout

    def with_heads(self, heads: Sequence[Head]) -> Self:
        """Return a copy that has further heads."""
        other = copy.copy(self)
        other.weights = [*self.weights, *(weight for head in heads for weight in head)]
        other._filters = dict(self._filters)
        return other

    @property
    def heads(self) -> list[range]:
        """Each head's places among the weights."""
        return [range(first, first + 3) for first in range(5, len(self.weights), 3)]

    def conv(self, index: int, h: Tensor, add: Tensor | None = None, relu: bool = True) -> Tensor:
        """Convolve h with weight number `index`, add `add`, and apply a ReLU."""
        h = F.conv2d(h, self.weights[index].to(h.dtype), padding=1)
        if add is not None:
            h = h + add
        return h.relu() if relu else h

    def step(self, state: Tensor, depth: int) -> Tensor:
        """Take the update that follows `depth` others."""
        h = self.conv(0, state, self.recall, relu=False)
        h = self.conv(2, self.conv(1, h), h)
        h = self.conv(4, self.conv(3, h), h)
        return self.noisy(h, depth)

    def noisy(self, h: Tensor, depth: int) -> Tensor:
        if not self.noise.scale:
            return h
        h = self.noise.add_to(h.movedim(1, -1), depth, self.backend, normal=normal)
        return h.movedim(-1, 1)

    def head(self, state: Tensor) -> Tensor:
        """Return a state's (batch, 2, height, width) logits."""
        return self.conv(7, self.conv(6, self.conv(5, state)), relu=False)

    def loop(self, state: Tensor) -> Loop:
        """Start the steps without gradient from a copy of `state`."""
        return PlainLoop(self.step, self.head, state, adder(self.backend))


class CudnnKernels(Kernels):
    """Without gradient, cuDNN adds the residual and applies the ReLU within the convolution."""

    def _filter(self, index: int) -> Tensor:
        if index not in self._filters:
            weight = self.weights[index].detach().to(self.x.dtype)
            self._filters[index] = weight.contiguous(memory_format=torch.channels_last)
        return self._filters[index]

    def conv(self, index: int, h: Tensor, add: Tensor | None = None, relu: bool = True) -> Tensor:
        if torch.is_grad_enabled() or not relu:
            return super().conv(index, h, add, relu)
        geometry = ((1, 1), (1, 1), (1, 1), 1)  # stride, padding, dilation, groups
        if add is None:
            return torch.cudnn_convolution_relu(h, self._filter(index), None, *geometry)
        return torch.cudnn_convolution_add_relu(h, self._filter(index), add, 1.0, None, *geometry)


class HeadsLoop(Loop):
    """Keeps the running sums of a loop that applies its heads one after the other."""

    rule = "pixels"
    _kernels: Kernels
    _added: Sequence[tuple[Tensor, Tensor]] = ()

    def _new_sums(self) -> tuple[Tensor, Tensor]:
        batch, _, height, width = self.state.shape
        total = self.state.new_zeros(batch, 2, height, width, dtype=torch.float32)
        return total, torch.zeros_like(total)

    def add_heads(self, heads: Sequence[Head]) -> None:
        self._kernels = self._kernels.with_heads(heads)
        self._added = [*self._added, *(self._new_sums() for _ in heads)]

    def sums(self, head: int) -> tuple[Tensor | None, Tensor | None]:
        return self._added[head - 1] if head else (self.total, self.last)
