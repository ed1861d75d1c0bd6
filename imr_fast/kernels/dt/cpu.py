"""Deep Thinking on the Winograd kernels of csrc/cpu."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast.kernels import native
from imr_fast.kernels.dt.native import NativeKernels, Readout


def _empty(*shape: int) -> Tensor:
    """Aligned by hand: glibc would not reuse the freed activations for torch's aligned requests."""
    size = math.prod(shape)
    block = np.empty(size + 16, np.float32)
    first = -block.ctypes.data % 64 // 4
    return torch.from_numpy(block[first : first + size].reshape(shape))


class CpuKernels(NativeKernels):
    multiple = 16

    @functools.cached_property
    def _build(self) -> Any:
        return native.cpu_build()[1]

    def pack(self, weight: Tensor) -> Tensor:
        outputs, inputs = weight.shape[:2]
        packed = weight.new_empty(36, inputs, outputs)
        threads = torch.get_num_threads()
        self._build.pack_filter(weight.contiguous(), inputs, outputs, packed, threads)
        return packed

    def convolve(self, h: Tensor, packed: Tensor, add: Tensor | None, relu: bool) -> Tensor:
        out = _empty(*h.shape[:3], packed.shape[2])
        described = (packed, *packed.shape[1:])
        self._build.conv(h.shape[:3], described, h, out, add, relu, torch.get_num_threads())
        return out

    def weight_gradient(self, h: Tensor, grad: Tensor) -> Tensor:
        tensors = self.padded(h), self.padded(grad)
        sizes = [tensor.shape[3] for tensor in tensors]
        out = h.new_empty(3, 3, *sizes)
        self._build.weight_gradient(
            tensors[0].shape[:3], *tensors, *sizes, out, torch.get_num_threads()
        )
        return out.permute(3, 2, 0, 1)[: grad.shape[1], : h.shape[1]]

    def iterate(self, state: Tensor, recall: Tensor, readout: Readout, steps: int) -> None:
        filters = [(packed, *packed.shape[1:]) for packed in map(self.filter, range(8))]
        threads = torch.get_num_threads()
        self._build.run_dt(state.shape[:3], filters, state, recall, readout, steps, threads)
