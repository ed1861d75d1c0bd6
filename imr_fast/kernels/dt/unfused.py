"""TEMPORARY."""
# ruff: noqa
# type: ignore

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from imr_fast.core.noise import Noise
from imr_fast.kernels.dt.reference import Kernels

GROUPS = 4


def convolve(h: Tensor, weight: Tensor) -> Tensor:
    return (F.conv1d if h.dim() == 3 else F.conv2d)(h, weight.to(h.dtype), padding=1)


class VariantKernels(Kernels):
    """`weights` are as for `Kernels`, less the first if there is no recall."""

    def __init__(self, weights: Sequence[Tensor], x: Tensor, noise: Noise, normed: bool) -> None:
        self.backend = "reference"
        self.x = x
        self.noise = noise
        self._normed = normed
        self._recalls = len(weights) == 8
        self.weights = [weights[0], *weights[-7:]]
        self.recall = x  # unused without recall
        if self._recalls:
            self.weights[0], of_input = weights[0].split([len(weights[0]), x.shape[1]], 1)
            self.recall = convolve(x, of_input)

    def conv(self, index: int, h: Tensor, add: Tensor | None = None, relu: bool = True) -> Tensor:
        if index == 0 and not self._recalls:
            return h
        h = convolve(h, self.weights[index])
        if self._normed and 1 <= index <= 4:
            h = F.group_norm(h, GROUPS).to(h.dtype)  # autocast would widen it
        if add is not None:
            h = h + add
        # Only upstream's 1-D network has a ReLU after the recall convolution.
        return h.relu() if relu or (index == 0 and h.dim() == 3) else h
