"""Deep Thinking on Hopper's wgmma kernels, csrc/cuda/hopper."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from imr_fast.core.loop import Head, Loop, Scores
from imr_fast.core.noise import Noise
from imr_fast.errors import BackendError
from imr_fast.kernels import native
from imr_fast.kernels.dt.library import Kernels
from imr_fast.kernels.dt.native import UNSCORED, Readout, scoring

TILES = (128, 256)  # the pixels that a block takes at a time
COLUMNS = (160, 128, 96, 64, 32, 8)  # the outputs that it takes at a time
WIDTHS = (32, 64, 128, 256)
MAX_WIDTH = WIDTHS[-1]
DTYPES = (torch.bfloat16, torch.float16)
HEAD_CHANNELS = 32  # after a head's first convolution


def require(device: torch.device) -> None:
    """Raise BackendError unless this build holds sm_90a code that `device` can load."""
    build = native.cuda_build()
    if not hasattr(build, "hopper"):
        raise BackendError(
            "imr_fast was built without the Hopper kernels; reinstall with CUDA 12 or newer, "
            "and with 9.0 in TORCH_CUDA_ARCH_LIST if that is set"
        )
    try:
        with native.cuda_place(torch.empty(0, device=device)) as (index, _, _):
            build.hopper.check_device(index)
    except RuntimeError as error:
        raise BackendError(f"the Hopper kernels, which need sm_90, do not load: {error}") from error


# Activations and filters, as csrc/cuda/hopper/api.h lays them out


def padded_width(channels: int) -> int:
    return next(width for width in WIDTHS if width >= channels)


class Filter(NamedTuple):
    packed: Tensor | None
    inputs: int
    outputs: int
    columns: int


def widened(weight: Tensor, outputs: int, inputs: int) -> Tensor:
    """Pad a (·, ·, 3, 3) weight with zeros for the further outputs and inputs."""
    return F.pad(weight, (0, 0, 0, 0, 0, inputs - weight.shape[1], 0, outputs - len(weight)))


def pack(weight: Tensor, of_patches: Tensor | None = None, *, columns: int = 0) -> Filter:
    """Lay out a padded weight. `of_patches` is the input's share, (at most outputs, 3, 3, 3)."""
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
    """View four channels as one word, which makes a copy between layouts faster."""
    return values.view(torch.int64)


class Layout:
    """The layout of one batch. "Planes" are (channels / 8, plane, 8) tensors in its dtype."""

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
        """View (..., plane, n) as (..., batch, height, width, n)."""
        pixels = plane.narrow(-2, self._margin, self._pixels)
        return pixels.unflatten(-2, (self._count, self._height + 1, -1))[..., :-1, :-1, :]

    def zeros(self, channels: int) -> Tensor:
        return self._x.new_zeros(channels // 8, self._plane, 8)

    def to_planes(self, h: Tensor, channels: int) -> Tensor:
        """Copy (batch, at most `channels`, height, width) into planes."""
        h = h.detach().to(self._x.dtype).permute(0, 2, 3, 1)
        if h.shape[3] % 8:
            h = F.pad(h, (0, -h.shape[3] % 8))
        h = h.contiguous().view(-1)
        h = h.clone() if h.storage_offset() % 4 else h
        chunks = _words(h).view(self._count, self._height, self._width, -1, 2).movedim(3, 0)
        planes = self.zeros(channels)
        self._images(_words(planes))[: len(chunks)] = chunks
        return planes

    def from_planes(self, planes: Tensor, channels: int) -> Tensor:
        """Copy the first `channels` into a channels-last (batch, channels, height, width)."""
        chunks = self._images(_words(planes[: -(-channels // 8)])).movedim(0, 3)
        h = chunks.clone(memory_format=torch.contiguous_format).flatten(3).view(planes.dtype)
        return h[..., :channels].permute(0, 3, 1, 2)

    def patches(self) -> Tensor:
        """Gather the input's 27 values around each pixel, in the order of a flattened filter."""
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
        """Compute conv(h) + the patches' product + add, zeroed where gate <= 0, all as planes."""
        out = self.zeros(weights.outputs) if out is None else out
        relu_from = 0 if relu else weights.outputs
        with native.cuda_place(h) as place:
            native.cuda_build().hopper.conv(
                self.described, weights, h, out, relu_from, patches, add, gate, place
            )
        return out


# The loop without gradient: many steps for one call, with the heads, the sums and the scoring


@dataclass(frozen=True)
class Block:
    """The recurrent block, bound to one batch."""

    filters: Sequence[Filter]  # the recall convolution and the four of the residual blocks
    recall: Tensor  # the first one's padded weight, for a head to join
    of_patches: Tensor  # the input's share of that weight
    patches: Tensor
    open: Tensor  # (batch, height, width): false on a wall


class HopperLoop(Loop):
    """Keeps `totals` and `lasts`, (heads, batch, 2, H, W). `total` and `last` are head 0's."""

    rule = "pixels"
    totals: Tensor | None = None
    lasts: Tensor | None = None

    def __init__(self, layout: Layout, block: Block, head: Head, state: Tensor) -> None:
        self._layout = layout
        self._block = block
        self._shape = state.shape
        self._state = layout.to_planes(state, len(block.recall))
        self._weights = [head]
        self.add_heads(())

    def add_heads(self, heads: Sequence[Head]) -> None:
        self._weights = heads = [*self._weights, *heads]
        layout = self._layout
        block = self._block
        self._heads = len(heads)
        width = len(block.recall)
        firsts, seconds, thirds = (
            torch.cat([head[layer].detach() for head in heads]).to(block.recall.dtype)
            for layer in range(3)
        )
        firsts = widened(firsts, len(firsts), width)
        # Where it fits, the first head rides on the recall convolution, which reads the same state.
        self._recall = block.filters[0]
        if width + HEAD_CHANNELS in COLUMNS:
            riding = firsts[:HEAD_CHANNELS]
            firsts = firsts[HEAD_CHANNELS:]
            self._recall = pack(torch.cat([block.recall, riding]), block.of_patches)
        self._firsts = pack(firsts) if len(firsts) else Filter(None, width, 0, 0)
        self._seconds = pack(seconds, columns=8).packed
        self._thirds = thirds.float().permute(0, 2, 3, 1).contiguous()

        self._scratch = layout.zeros(max(width, 8 * len(heads)))
        self._recalled = layout.zeros(width + HEAD_CHANNELS * len(heads))
        layout.conv(self._state, block.filters[0], patches=block.patches, out=self._recalled)

    @property
    def state(self) -> Tensor:  # type: ignore[override]
        """A copy of the state, since the loop's own has another layout."""
        return self._layout.from_planes(self._state, self._shape[1])

    def resume(self, total: Tensor | None, last: Tensor | None, depth: int = 0) -> None:
        """Take an earlier loop's `totals` and `lasts`, or with one head its `total` and `last`."""
        super().resume(None, None, depth)
        self.totals = self.lasts = None
        if total is not None and last is not None:
            shape = (self._heads, self._shape[0], 2, *self._shape[2:])
            self.totals, self.lasts = (t.float().contiguous().view(shape) for t in (total, last))
            self.total = self.totals[0]
            self.last = self.lasts[0]

    def sums(self, head: int) -> tuple[Tensor | None, Tensor | None]:
        assert self.totals is not None and self.lasts is not None
        return self.totals[head], self.lasts[head]

    def advance(self, steps: int, *, average: bool = True) -> None:
        for part in self._parts(steps):
            self._run(len(part), average, UNSCORED)

    def score(self, steps: int, target: Tensor, terms: Tensor) -> Scores:
        """Advance and score. Each head may have its own row of `terms`, and so its burn-in."""
        if target.shape != self._block.open.shape:
            raise ValueError(f"target must be {self._block.open.shape}, not {target.shape}")
        target = target.to(self._state.device, torch.uint8).contiguous()
        scores = Scores.zeros(target, steps, self._heads * len(target))
        terms = terms.to(target.device, torch.int64).expand(self._heads, len(target))
        for part in self._parts(steps):
            self._run(len(part), True, scoring(part, target, terms, scores))
        return scores

    def _parts(self, steps: int) -> list[range]:
        # A call only queues work, so it need not be cut short for Ctrl-C as often as on the CPU.
        return native.split_steps(steps, 90 * self._recall.inputs * self._state.numel() / 1000)

    def _run(self, steps: int, average: bool, scored: Readout) -> None:
        if average and self.totals is None:
            shape = (self._heads, self._shape[0], 2, *self._shape[2:])
            total, last = (self._state.new_zeros(shape, dtype=torch.float32) for _ in range(2))
            self.resume(total, last, self.depth)
        block = self._block
        readout = (self.totals if average else None, self.lasts, block.open, *scored)
        with native.cuda_place(self._state) as place:
            native.cuda_build().hopper.run_dt(
                self._layout.described,
                block.filters[1:],
                self._recall if average else block.filters[0],
                self._firsts,
                self._seconds,
                block.patches,
                self._state,
                self._recalled,
                self._scratch,
                (self._heads, self._thirds, readout),
                steps,
                place,
            )


# Single steps, with gradient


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
        ctx.kernels = kernels
        ctx.layers = layers
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels: HopperKernels = ctx.kernels
        layout = kernels.layout
        layers = ctx.layers
        saved = ctx.saved_tensors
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
