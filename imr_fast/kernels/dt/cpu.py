"""Deep Thinking on the Winograd kernels of csrc/cpu."""

import functools
from typing import Any

import torch
from torch import Tensor

from imr_fast.kernels import native
from imr_fast.kernels.dt.native import NativeKernels, Readout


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
        out = h.new_empty(*h.shape[:3], packed.shape[2])
        described = (packed, *packed.shape[1:])
        self._build.conv(h.shape[:3], described, h, out, add, relu, torch.get_num_threads())
        return out

    def iterate(self, state: Tensor, recall: Tensor, readout: Readout, steps: int) -> None:
        filters = [(packed, *packed.shape[1:]) for packed in map(self.filter, range(8))]
        threads = torch.get_num_threads()
        self._build.run_dt(state.shape[:3], filters, state, recall, readout, steps, threads)
