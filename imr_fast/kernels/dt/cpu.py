"""Deep Thinking on the Winograd kernels of csrc/cpu."""

import copy
import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast.core.loop import Loop, Scores
from imr_fast.core.watch import Watch
from imr_fast.kernels import native
from imr_fast.kernels.dt.native import NativeKernels, NativeLoop, Readout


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

    def described(self, packed: Tensor) -> tuple[Tensor, int, int]:
        return packed, packed.shape[1], packed.shape[2]

    def convolve(self, h: Tensor, packed: Tensor, add: Tensor | None, relu: bool) -> Tensor:
        out = _empty(*h.shape[:3], packed.shape[2])
        described = self.described(packed)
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

    def iterate(
        self, state: Tensor, recall: Tensor, readouts: list[Readout], steps: int, watch: Any = None
    ) -> None:
        block, heads = self.network(readouts)
        rest = watch or native.watching(None), torch.get_num_threads()
        self._build.run_dt(state.shape[:3], block, state, recall, steps, heads, *rest)

    def own_loop(self, state: Tensor) -> Loop:
        # A watch's buffers have no padding.
        return (NativeLoop if self.width % self.multiple else _WatchingLoop)(self, state)


class _WatchingLoop(NativeLoop):
    def score_watched(self, steps: int, target: Tensor, terms: Tensor, watch: Watch) -> Scores:
        if watch.sums and watch.observed is None:
            watch.observed = watch.norms.new_zeros(len(target), 2, *target.shape[1:])
        # The kernel takes the state's mean channels-last, as the watch has laid it out.
        seen = copy.copy(watch)
        seen.sums = [total.permute(0, 2, 3, 1) for total in watch.sums]
        scores = self._score(steps, target, terms, lambda at: (native.watching(seen, at.start),))
        watch.row += steps
        return scores
