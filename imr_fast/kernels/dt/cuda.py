"""Deep Thinking on a GPU: the tensor-core kernels of csrc/cuda, for sm_80 and newer."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from imr_fast.kernels import native
from imr_fast.kernels.dt.native import NativeKernels, Readout


@contextmanager
def _place(like: Tensor) -> Iterator[tuple[int, int, bool]]:
    """The device, torch's current stream there, and whether the dtype is bfloat16."""
    with torch.cuda.device(like.device):
        stream = torch.cuda.current_stream().cuda_stream
        yield like.device.index, stream, like.dtype == torch.bfloat16


class CudaKernels(NativeKernels):
    multiple = 32

    @functools.cached_property
    def _scratch(self) -> Tensor:
        batch, _, height, width = self.x.shape
        return self.x.new_empty(2, batch, height, width, self.width + -self.width % self.multiple)

    def pack(self, weight: Tensor) -> Tensor:
        return weight.permute(0, 2, 3, 1).contiguous()

    def described(self, packed: Tensor) -> tuple[Tensor, int, int]:
        return packed, packed.shape[3], packed.shape[0]

    def convolve(self, h: Tensor, packed: Tensor, add: Tensor | None, relu: bool) -> Tensor:
        out = h.new_empty(*h.shape[:3], len(packed))
        with _place(h) as place:
            native.cuda_build().conv(h.shape[:3], self.described(packed), h, out, add, relu, place)
        return out

    def iterate(self, state: Tensor, recall: Tensor, readouts: list[Readout], steps: int) -> None:
        block, heads = self.network(readouts)
        with _place(state) as place:
            native.cuda_build().run_dt(
                state.shape[:3], block, state, recall, self._scratch, steps, heads, place
            )
