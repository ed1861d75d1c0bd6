"""What EqR's operations share: records, buffers, and the plain sub-layers that judge the kernels.

Nothing here needs Triton.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from imr_fast.core.loop import Scores
from imr_fast.core.noise import Noise, plain_normal
from imr_fast.core.tensors import accumulate_dtype
from imr_fast.kernels.check import Scratch
from imr_fast.kernels.registry import Case

NARROW = 128  # the longest line that fits one tile
WIDEST_ROW = 8_192  # the longest row that fits the registers of one program
MOST_CLASSES = 64  # that the kernels score; it mirrors csrc/cpu/api.h

Pair = tuple[Tensor, Tensor]  # the state (high, low), each (batch, positions, width)


class Sizes(NamedTuple):
    """All of an EqR model that its kernels depend on."""

    positions: int
    width: int
    layers: int
    heads: int  # 0 for the mixer
    mixing_inner: int
    inner: int
    rope: bool

    @property
    def flops_per_position(self) -> int:
        """The arithmetic of one pass through the layers."""
        mixing = 8 * self.width + 4 * self.positions if self.heads else 6 * self.mixing_inner
        return self.layers * self.width * (mixing + 6 * self.inner)


class LayerWeights(NamedTuple):
    """One layer's matrices, each (outputs, inputs)."""

    mix_in: Tensor  # qkv, or the gate and up of the swiglu across the positions
    mix_out: Tensor
    gate_up: Tensor
    down: Tensor

    def converted(self, dtype: torch.dtype) -> "LayerWeights":
        """Return the weights in a dtype, without gradient."""
        return LayerWeights(*[weight.detach().to(dtype) for weight in self])


@dataclass
class Network:
    """All that the recurrent block needs for one batch."""

    layers: list[LayerWeights]
    injected: Tensor  # (batch, positions, width), in the dtype of the arithmetic
    rotation: Tensor | None  # RoPE's cosines and sines: (2, positions, head size / 2)
    heads: int  # 0 for the mixer
    low_updates: int
    damping: float
    eps: float
    noise: Noise
    high_layers: int = 0  # the last layers, if the high state has a network of its own, as in HRM

    def stack(self, *, of_high: bool) -> range:
        """Return the numbers of the layers that update one of the two states."""
        shared = len(self.layers) - self.high_layers
        return range(shared, len(self.layers)) if of_high and self.high_layers else range(shared)

    @property
    def weights(self) -> list[Tensor]:
        return [weight for layer in self.layers for weight in layer]

    @property
    def sizes(self) -> Sizes:
        _, positions, width = self.injected.shape
        inner = self.layers[0].mix_out.shape[1], self.layers[0].down.shape[1]
        rope = self.rotation is not None
        return Sizes(positions, width, len(self.layers), self.heads, *inner, rope)


class ScoringSizes(NamedTuple):
    positions: int
    width: int
    classes: int


class ScoringBuffers(NamedTuple):
    """What the scoring of one head reads and writes after each update."""

    high: Tensor  # (batch, prefix + cells, width)
    total: Tensor  # its running sum. While the burn-in lasts, the scoring sets it to `high`
    head: Tensor  # (classes, width), in the dtype of the sum
    target: Tensor  # (batch, cells); negative where a cell is not scored
    predictions: Tensor  # (batch, cells, 2) int32: the newest of each readout, or -1
    terms: Tensor  # (batch,): in the sum before row 0; negative while the burn-in lasts
    row: Tensor  # (1,): the row of `scores` for this update, which is zero
    scores: Scores


# The references: each piece of an update in plain PyTorch.


def norm(h: Tensor, eps: float) -> Tensor:
    return F.rms_norm(h.to(accumulate_dtype(h.dtype)), h.shape[-1:], eps=eps).to(h.dtype)


def plain_swiglu(h: Tensor, gate_up: Tensor, down: Tensor, eps: float, *, across: bool) -> Tensor:
    """Compute norm(h + swiglu(h)) along the channels, or `across` the positions."""
    if across:
        return plain_swiglu(h.mT.contiguous(), gate_up, down, eps, across=False).mT.contiguous()
    gate, up = F.linear(h, gate_up.to(h.dtype)).chunk(2, -1)
    return norm(h + F.linear(F.silu(gate) * up, down.to(h.dtype)), eps)


def _rotate(h: Tensor, rotation: Tensor | None) -> Tensor:
    """Apply RoPE in its rotate-half form to (..., positions, head size)."""
    if rotation is None:
        return h
    cos, sin = rotation
    first, second = h.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(h.dtype)


def plain_attention(
    h: Tensor, qkv: Tensor, out: Tensor, heads: int, rotation: Tensor | None, eps: float
) -> Tensor:
    """Compute norm(h + attention(h))."""
    q, k, v = F.linear(h, qkv.to(h.dtype)).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(_rotate(q, rotation), _rotate(k, rotation), v)
    return norm(h + F.linear(mixed.transpose(1, 2).flatten(2), out.to(h.dtype)), eps)


def plain_damping(h: Tensor, out: Tensor, index: int, damping: float, noise: Noise) -> Tensor:
    """Compute (1 - damping) h + damping out, plus the noise of internal update `index`."""
    dtype = accumulate_dtype(h.dtype)
    return noise.add_to(torch.lerp(h.to(dtype), out.to(dtype), damping), index).to(h.dtype)


# The steps without gradient work in place, on these buffers.


class Epilogue(NamedTuple):
    """What follows the last layer: damping (eq. 16), noise, the sum, and the next update's input.

    Its switches are numbers, so one compiled kernel serves every update, with or without noise.
    """

    h: Tensor  # becomes the new state
    other: Tensor  # the next input is h + other + injects * injected
    injected: Tensor
    total: Tensor  # gains sums * h
    seeds: Tensor
    # The noise's stream is read from the device, and its successor is left there for the next
    # update. So a replayed CUDA graph draws fresh noise with no launch to advance a counter.
    stream: Tensor
    next_stream: Tensor
    damping: float
    noise: float
    injects: float
    sums: float


SubLayer = Callable[[Epilogue | None], None]


class Workspace:
    """Holds x, (batch, positions, width): each sub-layer's input, and then its output."""

    def __init__(self, x: Tensor, eps: float) -> None:
        self.x = x
        self.eps = eps
        self._buffers: dict[tuple[str, tuple[int, ...]], Tensor] = {}

    def buffer(self, name: str, *shape: int) -> Tensor:
        """Return a buffer that all layers share. What no kernel writes stays zero."""
        if (name, shape) not in self._buffers:
            self._buffers[name, shape] = self.x.new_zeros(shape)
        return self._buffers[name, shape]

    def finish(self, out: Tensor, epilogue: Epilogue | None) -> None:
        """Make `out` the sub-layer's result, and run any epilogue, in plain PyTorch."""
        if epilogue is None:
            self.x.copy_(out)
            return
        dtype = accumulate_dtype(out.dtype)
        new = torch.lerp(epilogue.h.to(dtype), out.to(dtype), epilogue.damping)
        if epilogue.noise:
            new += epilogue.noise * plain_normal(epilogue.seeds, epilogue.stream[0], *out.shape[1:])
            torch.add(epilogue.stream, 1, out=epilogue.next_stream)
        epilogue.h.copy_(new)
        if epilogue.sums:
            epilogue.total.add_(epilogue.h)
        other = epilogue.other + epilogue.injected if epilogue.injects else epilogue.other
        torch.add(epilogue.h, other, out=self.x)


class AttentionBuffers:
    """What attention reads and writes. Each head is padded with zeros to a power of two.

    Attributes:
        qkv: (batch, 3, heads, positions, size). q holds the factor `scale`, so the softmax is in
            base 2. A (positions, size) block of ones follows it in memory.
        mixed: (batch * positions, heads * size), with its columns padded to whole tiles.
    """

    def __init__(self, x: Tensor, heads: int) -> None:
        batch, positions, width = x.shape
        size = cover(width // heads)
        self.scale = (width // heads) ** -0.5 / math.log(2)
        blocks = x.new_empty(batch * 3 * heads + 1, positions, size)
        blocks[-1].fill_(1)
        self.qkv = blocks[:-1].view(batch, 3, heads, positions, size)
        self.mixed = x.new_zeros(batch * positions, round_up(heads * size))

    @property
    def outputs(self) -> Tensor:
        """`mixed` as (batch, positions, heads, size)."""
        batch, _, heads, positions, size = self.qkv.shape
        return self.mixed[:, : heads * size].view(batch, positions, heads, size)


def round_up(size: int, multiple: int = 128) -> int:
    """Round a size up, by default to a multiple of every tile size."""
    return size + -size % multiple


def cover(size: int) -> int:
    """Return the power of two that holds `size`, from the 16 that a tensor-core product needs."""
    return max(16, 1 << (size - 1).bit_length())


def pad(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return F.pad(matrix, (0, columns - matrix.shape[1], 0, rows - len(matrix))).contiguous()


# Which cases a variant is designed for.


def has_tensor_cores(case: Case) -> bool:
    """Require 16 bits and sm_80. Older GPUs lack bfloat16 products and the approximate tanh."""
    return case.half and (case.gpu is None or case.gpu.capability >= 80)


def is_short(case: Case) -> bool:
    return has_tensor_cores(case) and case.sizes.positions <= NARROW


def is_narrow(case: Case) -> bool:
    return has_tensor_cores(case) and case.sizes.width <= NARROW


def is_wide(case: Case) -> bool:
    return has_tensor_cores(case) and NARROW < case.sizes.width <= WIDEST_ROW


def split_fits(case: Case) -> bool:
    """Decline 16 bits below sm_80: those tiles need 80 KB of shared memory, and a T4 has 64."""
    return has_tensor_cores(case) or not case.half


# Scratch tensors for the check at first use.


def trial_swiglu_weights(scratch: Scratch, *, across: bool) -> list[Tensor]:
    """Draw gate_up and down."""
    sizes = scratch.sizes
    size = sizes.positions if across else sizes.width
    inner = sizes.mixing_inner if across else sizes.inner
    return [scratch.weight(2 * inner, size), scratch.weight(size, inner)]


def trial_attention_weights(scratch: Scratch) -> tuple[Tensor, Tensor, Tensor | None]:
    """Draw qkv, the output matrix, and a table of rotations."""
    sizes = scratch.sizes
    rotation = None
    if sizes.rope:
        pairs = sizes.width // sizes.heads // 2
        dtype = accumulate_dtype(scratch.dtype)
        angles = torch.arange(sizes.positions * pairs, dtype=dtype, device=scratch.device)
        rotation = torch.stack([angles.cos(), angles.sin()]).view(2, sizes.positions, pairs)
    qkv = scratch.weight(3 * sizes.width, sizes.width)
    return qkv, scratch.weight(sizes.width, sizes.width), rotation


def trial_epilogue(scratch: Scratch) -> Epilogue:
    """Draw an epilogue whose noise is so large that a wrong stream cannot hide in the rounding."""
    h, other, injected = (scratch.states() for _ in range(3))
    stream, following = torch.full((2, 4), 7, device=scratch.device)
    total = scratch.states().to(accumulate_dtype(scratch.dtype))
    tensors = h, other, injected, total, scratch.seeds(), stream, following
    return Epilogue(*tensors, damping=0.95, noise=0.25, injects=1.0, sums=1.0)
