"""Deep Thinking on Hopper's wgmma kernels, csrc/cuda/hopper."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from imr_fast.core.loop import Loop
from imr_fast.core.noise import Noise
from imr_fast.errors import BackendError
from imr_fast.kernels import native
from imr_fast.kernels.dt import cuda
from imr_fast.kernels.dt.hopper_layout import (
    TILES,
    WIDTHS,
    Filter,
    Layout,
    pack,
    padded_width,
    widened,
)
from imr_fast.kernels.dt.hopper_loop import Block, HopperLoop
from imr_fast.kernels.dt.reference import Kernels

MAX_WIDTH = WIDTHS[-1]
DTYPES = (torch.bfloat16, torch.float16)


def require(device: torch.device) -> None:
    """Raises BackendError unless this build holds sm_90a code that `device` can load."""
    build = native.cuda_build()
    if not hasattr(build, "hopper"):
        raise BackendError(
            "imr_fast was built without the Hopper kernels; reinstall with CUDA 12 or newer, "
            "and with 9.0 in TORCH_CUDA_ARCH_LIST if that is set"
        )
    try:
        with cuda._place(torch.empty(0, device=device)) as (index, _, _):
            build.hopper.check_device(index)
    except RuntimeError as error:
        raise BackendError(f"the Hopper kernels, which need sm_90, do not load: {error}") from error


class _Layer(NamedTuple):
    weight: int  # its place among the weights
    relu: bool
    residual: bool = False  # it adds the input of the layer before


_STEP = (
    _Layer(0, relu=False),
    _Layer(1, relu=True),
    _Layer(2, relu=True, residual=True),
    _Layer(3, relu=True),
    _Layer(4, relu=True, residual=True),
)
_HEAD = (_Layer(5, relu=True), _Layer(6, relu=True), _Layer(7, relu=False))


class HopperKernels(Kernels):
    """Packs each filter once, at its first use in this rollout.

    A `tile` of 128 pixels is for batches whose tiles of 256 would leave much of the card idle.
    """

    def __init__(
        self, backend: str, weights: Sequence[Tensor], x: Tensor, noise: Noise, *, tile: int = 256
    ) -> None:
        if x.dtype not in DTYPES:
            raise BackendError(f"the Hopper kernels compute in bfloat16 or float16, not {x.dtype}")
        if len(weights[0]) > MAX_WIDTH:
            raise BackendError(f"the Hopper kernels take widths up to {MAX_WIDTH}")
        if tile not in TILES:
            raise ValueError(f"tile must be one of {TILES}, not {tile}")
        super().__init__(backend, weights, x, noise)
        self.layout = Layout(x, tile)
        self.patches = self.layout.patches()
        self._of_patches = weights[0][:, self.width :].detach().to(x.dtype)

    def _padded(self, index: int) -> Tensor:
        weight = self.weights[index].detach().to(self.x.dtype)
        return widened(weight, *map(padded_width, weight.shape[:2]))

    def filter(self, index: int, backward: bool = False) -> Filter:
        if (index, backward) not in self._filters:
            weight = self._padded(index)
            self._filters[index, backward] = (
                pack(weight.transpose(0, 1).flip(2, 3))
                if backward
                else pack(weight, self._of_patches if index == 0 else None)
            )
        return self._filters[index, backward]

    def step(self, state: Tensor, depth: int) -> Tensor:
        h = _Layers.apply(self, _STEP, state, self.recall, *self.weights[:5])
        return self.noisy(h, depth)

    def head(self, state: Tensor) -> Tensor:
        return _Layers.apply(self, _HEAD, state, None, *self.weights[5:])

    def loop(self, state: Tensor) -> Loop:
        # Noise enters between the block and the head, where the native loop does not stop.
        if self.noise.scale:
            return super().loop(state)
        block = Block(
            filters=[self.filter(layer.weight) for layer in _STEP],
            recall=self._padded(0),
            of_patches=self._of_patches,
            patches=self.patches,
            open=(self.x != 0).any(1).contiguous(),
        )
        return HopperLoop(self.layout, block, self.weights[5:], state)


class _Layers(torch.autograd.Function):
    """A step or a head, in the kernels' layout from end to end.

    `recall` is here for its gradient: the kernel takes the input's share from the patches.
    """

    @staticmethod
    def forward(
        ctx: Any,
        kernels: HopperKernels,
        layers: Sequence[_Layer],
        h: Tensor,
        recall: Tensor | None,
        *weights: Tensor,
    ) -> Tensor:
        layout = kernels.layout
        planes = [layout.to_planes(h, padded_width(h.shape[1]))]
        for layer in layers:
            out = layout.conv(
                planes[-1],
                kernels.filter(layer.weight),
                relu=layer.relu,
                patches=kernels.patches if layer.weight == 0 else None,
                add=planes[-2] if layer.residual else None,
            )
            planes.append(out)
        result = layout.from_planes(planes[-1], len(weights[-1])).detach()
        ctx.save_for_backward(h, *planes[1:-1], result if layers[-1].relu else None, *weights)
        ctx.kernels, ctx.layers = kernels, layers
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels: HopperKernels = ctx.kernels
        layout, layers, saved = kernels.layout, ctx.layers, ctx.saved_tensors
        *inputs, result = saved[: len(layers) + 1]  # the first input is not in planes
        weights = saved[len(layers) + 1 :]
        needs_h, needs_recall, *needs_weights = ctx.needs_input_grad[2:]

        # Each layer's gradient before its ReLU. The next layer's filter, turned round, gives it.
        if layers[-1].relu:
            grad = torch.ops.aten.threshold_backward(grad, result, 0)
        grads = {len(layers) - 1: layout.to_planes(grad, padded_width(grad.shape[1]))}
        for at in reversed(range(len(layers) - 1)):
            is_added = at + 2 < len(layers) and layers[at + 2].residual
            grads[at] = layout.conv(
                grads[at + 1],
                kernels.filter(layers[at + 1].weight, backward=True),
                add=grads[at + 2] if is_added else None,
                gate=inputs[at + 1] if layers[at].relu else None,
            )

        @functools.cache
        def of_output(at: int) -> Tensor:
            return (
                grad if at == len(layers) - 1 else layout.from_planes(grads[at], len(weights[at]))
            )

        def of_weight(at: int) -> Tensor:
            shape = weights[at].shape
            h = layout.from_planes(inputs[at], shape[1]) if at else inputs[0].to(grad.dtype)
            return conv2d_weight(h, shape, of_output(at), padding=1)

        grad_h = None
        if needs_h:
            planes = layout.conv(grads[0], kernels.filter(layers[0].weight, backward=True))
            grad_h = layout.from_planes(planes, inputs[0].shape[1])
        grad_weights = [of_weight(at) if needs else None for at, needs in enumerate(needs_weights)]
        return None, None, grad_h, of_output(0) if needs_recall else None, *grad_weights
