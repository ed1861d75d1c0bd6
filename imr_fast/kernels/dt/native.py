"""Deep Thinking on the Winograd kernels of csrc/cpu, and on the mma kernels of csrc/cuda.

Both take padded channels-last buffers, and share their loop and their gradient.
"""

import abc
import copy
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from imr_fast.core.loop import Loop, Scores, StateDistances
from imr_fast.kernels import native
from imr_fast.kernels.dt.library import HeadsLoop, Kernels

Readout = tuple[Tensor | None, ...]  # DtReadout of csrc/arguments.h
UNSCORED: Readout = (None,) * 5


def scoring(part: range, target: Tensor, terms: Tensor, scores: Scores) -> Readout:
    """Return the last five fields of a Readout, for one native call."""
    rows = (values[part.start : part.stop] for values in scores)
    return target, (terms + part.start).contiguous(), *rows


class NativeKernels(Kernels, abc.ABC):
    """Packs each filter once, at its first use in this rollout."""

    multiple: ClassVar[int]  # channels are padded with zeros to a multiple of this

    @abc.abstractmethod
    def pack(self, weight: Tensor) -> Tensor:
        """Put a padded (outputs, inputs, 3, 3) weight into the kernel's layout."""

    @abc.abstractmethod
    def convolve(self, h: Tensor, packed: Tensor, add: Tensor | None, relu: bool) -> Tensor:
        """Run one convolution of padded (batch, height, width, channels) tensors."""

    @abc.abstractmethod
    def iterate(self, state: Tensor, recall: Tensor, readouts: list[Readout], steps: int) -> None:
        """Take `steps` updates in place on padded tensors, with a readout for each head or none."""

    @abc.abstractmethod
    def described(self, packed: Tensor) -> tuple[Tensor, int, int]:
        """Return a packed weight with its numbers of input and output channels."""

    def network(self, readouts: list[Readout]) -> tuple[list[Any], list[Any]]:
        """Return the block's filters, and the heads' with their readouts, for `run_dt`."""
        block, *heads = (
            [self.described(self.filter(index)) for index in places]
            for places in (range(5), *self.heads[: len(readouts)])
        )
        return block, list(zip(heads, readouts, strict=True))

    def weight_gradient(self, h: Tensor, grad: Tensor) -> Tensor:
        return conv2d_weight(h, (grad.shape[1], h.shape[1], 3, 3), grad, padding=1)

    def filter(self, index: int, backward: bool = False) -> Tensor:
        if (index, backward) not in self._filters:
            weight = self.weights[index].detach()
            if backward:
                weight = weight.transpose(0, 1).flip(2, 3)
            outputs, inputs = (-size % self.multiple for size in weight.shape[:2])
            padded = F.pad(weight.to(self.x.dtype), (0, 0, 0, 0, 0, inputs, 0, outputs))
            self._filters[index, backward] = self.pack(padded)
        return self._filters[index, backward]

    def padded(self, h: Tensor) -> Tensor:
        """Lay out (batch, channels, height, width) for the kernels, as a view where possible."""
        h = h.detach().permute(0, 2, 3, 1)
        extra = -h.shape[-1] % self.multiple
        h = (F.pad(h, (0, extra)) if extra else h).contiguous()
        return h.clone() if h.data_ptr() % 16 else h  # the CUDA kernels move 16 bytes at a time

    def conv(self, index: int, h: Tensor, add: Tensor | None = None, relu: bool = True) -> Tensor:
        return _Conv.apply(h, self.weights[index], add, relu, self, index)

    def loop(self, state: Tensor) -> Loop:
        # Noise enters between the block and the head, where the native loop does not stop.
        return super().loop(state) if self.noise.scale else self.own_loop(state)

    def own_loop(self, state: Tensor) -> Loop:
        return NativeLoop(self, state)


def _unpadded(h: Tensor, channels: int) -> Tensor:
    return h[..., :channels].permute(0, 3, 1, 2)


class _Conv(torch.autograd.Function):
    """A native convolution. Its input gradient is the same kernel with the filter turned round."""

    @staticmethod
    def forward(
        ctx: Any,
        h: Tensor,
        weight: Tensor,
        add: Tensor | None,
        relu: bool,
        kernels: NativeKernels,
        index: int,
    ) -> Tensor:
        extra = None if add is None else kernels.padded(add)
        out = kernels.convolve(kernels.padded(h), kernels.filter(index), extra, relu)
        out = _unpadded(out, len(weight)).detach()
        ctx.save_for_backward(h, weight, out if relu else None)
        ctx.kernels = kernels
        ctx.index = index
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        h, _, out = ctx.saved_tensors
        kernels: NativeKernels = ctx.kernels
        grad = grad.contiguous(memory_format=torch.channels_last)
        if out is not None:
            grad = torch.ops.aten.threshold_backward(grad, out, 0)
        grad_h = grad_weight = None
        if ctx.needs_input_grad[0]:
            transposed = kernels.filter(ctx.index, backward=True)
            grad_h = kernels.convolve(kernels.padded(grad), transposed, None, False)
            grad_h = _unpadded(grad_h, h.shape[1])
        if ctx.needs_input_grad[1]:
            grad_weight = kernels.weight_gradient(h, grad)
        return grad_h, grad_weight, grad if ctx.needs_input_grad[2] else None, None, None, None


class NativeLoop(HeadsLoop):
    _kernels: NativeKernels

    def __init__(self, kernels: NativeKernels, state: Tensor) -> None:
        self._kernels = kernels
        self._state = kernels.padded(state).clone()
        self._recall = kernels.padded(kernels.recall)
        self._open = (kernels.x != 0).any(1).contiguous()
        self.state = _unpadded(self._state, kernels.width)

    def advance(self, steps: int, *, average: bool = True) -> None:
        for part in self._parts(steps):
            self._run(len(part), [UNSCORED] * len(self._kernels.heads) if average else [])

    def score(self, steps: int, target: Tensor, terms: Tensor) -> Scores:
        return self._score(steps, target, terms, lambda _: ())

    def _score(
        self, steps: int, target: Tensor, terms: Tensor, more: Callable[[range], tuple[Any, ...]]
    ) -> Scores:
        """Advance and score. `more` gives each call's further arguments to `iterate`."""
        scores = [Scores.zeros(target, steps, len(target)) for _ in self._kernels.heads]
        target = target.byte().contiguous()
        for part in self._parts(steps):
            scored = [scoring(part, target, terms.long(), each) for each in scores]
            self._run(len(part), scored, *more(part))
        return Scores.of_heads(scores) if scores[1:] else scores[0]

    def _parts(self, steps: int) -> list[range]:
        # A GPU call only queues work, so it need not be cut short for Ctrl-C as often.
        flops = 90 * self._state.shape[3] * self._state.numel()
        return native.split_steps(steps, flops / (1000 if self._state.is_cuda else 1))

    def _run(self, steps: int, scored: list[Readout], *more: Any) -> None:
        if scored and self.total is None:
            self.total, self.last = self._new_sums()
        readouts = [(*self.sums(head), self._open, *each) for head, each in enumerate(scored)]
        self._kernels.iterate(self._state, self._recall, readouts, steps, *more)


# "winograd", on the CPU


def _empty(*shape: int) -> Tensor:
    """Allocate by hand: glibc would not reuse freed activations for torch's aligned requests."""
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
        rest = watch or native.distance_arguments(None), torch.get_num_threads()
        self._build.run_dt(state.shape[:3], block, state, recall, steps, heads, *rest)

    def own_loop(self, state: Tensor) -> Loop:
        # A watch's buffers have no padding.
        return (NativeLoop if self.width % self.multiple else _WatchingLoop)(self, state)


class _WatchingLoop(NativeLoop):
    def score_watched(
        self, steps: int, target: Tensor, terms: Tensor, watch: StateDistances
    ) -> Scores:
        if watch.sums and watch.observed is None:
            watch.observed = watch.norms.new_zeros(len(target), 2, *target.shape[1:])
        # The kernel takes the state's mean channels-last, as the watch has laid it out.
        seen = copy.copy(watch)
        seen.sums = [total.permute(0, 2, 3, 1) for total in watch.sums]
        scores = self._score(
            steps, target, terms, lambda at: (native.distance_arguments(seen, at.start),)
        )
        watch.row += steps
        return scores


# "mma", on the tensor cores of sm_80 and newer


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
        with native.cuda_place(h) as place:
            native.cuda_build().conv(h.shape[:3], self.described(packed), h, out, add, relu, place)
        return out

    def iterate(self, state: Tensor, recall: Tensor, readouts: list[Readout], steps: int) -> None:
        block, heads = self.network(readouts)
        with native.cuda_place(state) as place:
            native.cuda_build().run_dt(
                state.shape[:3], block, state, recall, self._scratch, steps, heads, place
            )
