"""Deep Thinking's recurrent block (eq. 20) and head (eq. 21) in plain PyTorch."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from imr_fast.core.loop import Head, Loop, PlainLoop
from imr_fast.core.noise import Noise
from imr_fast.kernels.noise import normal
from imr_fast.kernels.sums import adder


class Kernels:
    """The network for one batch of images x, in the dtype of x.

    `weights` are the recall convolution, the four of the residual blocks and the three of the head.
    """

    def __init__(self, backend: str, weights: Sequence[Tensor], x: Tensor, noise: Noise) -> None:
        self.backend, self.x, self.noise = backend, x, noise
        self.width = len(weights[0])
        self.weights = [weights[0][:, : self.width], *weights[1:]]
        # The input's share of the recall convolution does not change with depth.
        self.recall = F.conv2d(x, weights[0][:, self.width :].to(x.dtype), padding=1)
        self.recall = self.recall.contiguous(memory_format=torch.channels_last)
        self._filters: dict[Any, Any] = {}  # weights in a variant's layout

    def with_heads(self, heads: Sequence[Head]) -> Self:
        other = copy.copy(self)
        other.weights = [*self.weights, *(weight for head in heads for weight in head)]
        other._filters = dict(self._filters)
        return other

    @property
    def heads(self) -> list[range]:
        """Each head's places among the weights."""
        return [range(first, first + 3) for first in range(5, len(self.weights), 3)]

    def conv(self, index: int, h: Tensor, add: Tensor | None = None, relu: bool = True) -> Tensor:
        h = F.conv2d(h, self.weights[index].to(h.dtype), padding=1)
        if add is not None:
            h = h + add
        return h.relu() if relu else h

    def step(self, state: Tensor, depth: int) -> Tensor:
        h = self.conv(0, state, self.recall, relu=False)
        h = self.conv(2, self.conv(1, h), h)
        return self.noisy(self.conv(4, self.conv(3, h), h), depth)

    def noisy(self, h: Tensor, depth: int) -> Tensor:
        if not self.noise.scale:
            return h
        return self.noise.add_to(h.movedim(1, -1), depth, self.backend, normal=normal).movedim(
            -1, 1
        )

    def head(self, state: Tensor) -> Tensor:
        return self.conv(7, self.conv(6, self.conv(5, state)), relu=False)

    def loop(self, state: Tensor) -> Loop:
        return PlainLoop(self.step, self.head, state, adder(self.backend))
