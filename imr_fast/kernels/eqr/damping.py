"""The end of an internal update: (1 - damping) h + damping out, plus noise (eq. 16).

Without gradient it is the *epilogue* of the last sub-layer's kernel, in place. With gradient it is
the operation DAMPING, whose variants build a function of (h, out, the internal update's index)
from (damping, noise).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from imr_fast.core.noise import START_STREAMS, Noise
from imr_fast.kernels import triton_utils
from imr_fast.kernels.check import Scratch, Trial
from imr_fast.kernels.eqr.ops import Epilogue, cover, has_tensor_cores, plain_damping
from imr_fast.kernels.registry import Choice, Operation, Tiles, Variant
from imr_fast.kernels.triton_utils import (
    counted,
    kernel,
    launch,
    like_first,
    lines_of,
    locate,
    norm_scale,
    normal_tile,
    numbered,
    operator,
)

Damp = Callable[[Tensor, Tensor, int], Tensor]
DAMP_ROWS = tl.constexpr(16)


# The epilogue


@triton.jit
def finish_update(
    out: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    first_column: tl.tensor,
    epilogue: tl.tuple,
    S: tl.constexpr,
) -> None:
    """Turn a tile of the layers' output into the new h, its sum, and the next input in x."""
    at, mask = locate(rows, count, first_column + tl.arange(0, out.shape[1]), S)
    share = tl.cast(epilogue.damping, tl.float32)
    new = (1.0 - share) * tl.load(epilogue.h + at, mask, 0.0).to(tl.float32) + share * out
    rest = tl.load(epilogue.other + at, mask, 0.0).to(tl.float32)
    # A mask and not a branch, so that this load is under way beside the others.
    injects = rows < count * tl.cast(epilogue.injects, tl.int64)
    rest += tl.load(epilogue.injected + at, mask & injects[:, None], 0.0).to(tl.float32)
    if epilogue.noise != 0.0:
        stream = tl.load(epilogue.stream)
        draws = normal_tile(
            epilogue.seeds, stream, rows, rows < count, first_column, out.shape[1], S
        )
        new += tl.cast(epilogue.noise, tl.float32) * draws
        if tl.program_id(0) == 0:
            tl.store(epilogue.next_stream, stream + 1)
    rounded = new.to(x.dtype.element_ty)
    tl.store(epilogue.h + at, rounded, mask)
    tl.store(x + at, (rounded.to(tl.float32) + rest).to(x.dtype.element_ty), mask)
    if epilogue.sums != 0.0:
        total = tl.load(epilogue.total + at, mask, 0.0)
        tl.store(epilogue.total + at, total + rounded.to(tl.float32), mask)


@triton.jit
def finish_strips(
    x: tl.tensor, count: tl.tensor, epilogue: tl.tuple, S: tl.constexpr, T: tl.constexpr
) -> None:
    """End the update for the lines that this program has just stored in x.

    They come back from the cache in strips: the noise would not fit beside a whole tile.
    """
    STRIP: tl.constexpr = min(T.lines, 512 * T.warps // S.padded)
    tl.debug_barrier()
    for first in range(0, T.lines, STRIP):
        rows = tl.program_id(0).to(tl.int64) * T.lines + first + tl.arange(0, STRIP)
        at, mask = locate(rows, count, tl.arange(0, S.padded), S)
        finish_update(tl.load(x + at, mask, 0.0).to(tl.float32), x, rows, count, 0, epilogue, S)


@kernel
def _finish_rows(
    x: tl.tensor,
    scales: tl.tensor,
    examples: tl.tensor,
    eps: tl.tensor,
    epilogue: tl.tuple,
    S: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = numbered(tl.program_id(0), ROWS)
    count = counted(examples, S)
    at, mask = locate(rows, count, tl.arange(0, S.padded), S)
    out = tl.load(x + at, mask, 0.0).to(tl.float32)
    scale = norm_scale(tl.sum(out * out, 1), eps, S)
    if scales is not None:
        tl.store(scales + rows, scale, rows < count)
    if epilogue is None:
        tl.store(x + at, (out * scale[:, None]).to(x.dtype.element_ty), mask)
    else:
        finish_update(out * scale[:, None], x, rows, count, 0, epilogue, S)


def over_rows(kernel: object, x: Tensor, *arguments: object) -> None:
    """Launch a kernel whose programs hold whole rows of x, with eight values for each thread."""
    sizes = lines_of(x, padded=cover(x.shape[2]), inner=0, approximate=x.dtype.itemsize == 2)
    rows = max(1, triton_utils.VALUES // sizes.padded)
    warps = min(16, max(4, sizes.padded // 256))
    programs = triton.cdiv(len(x) * sizes.each, rows)
    launch(kernel, programs, x, *arguments, S=sizes, ROWS=rows, num_warps=warps)


def finish_rows(
    x: Tensor, eps: float, epilogue: Epilogue | None, scales: Tensor | None = None
) -> None:
    """Set x = norm(x) in one pass, after a library's product. `scales` gets each row's factor."""
    over_rows(_finish_rows, x, scales, len(x), eps, epilogue)


# The damped update on its own, and the noise on its own


@triton.jit(do_not_specialize=["stream", "examples"])
def _damp(
    new: tl.tensor,
    h: tl.tensor,
    out: tl.tensor,
    seeds: tl.tensor,
    stream: tl.tensor,
    damping: tl.tensor,
    noise: tl.tensor,
    examples: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Store the damped update, or without h the noise alone."""
    rows = numbered(tl.program_id(0), DAMP_ROWS)
    count = counted(examples, S)
    share = tl.cast(damping, tl.float32)
    for first in range(0, S.size, S.padded):
        at, mask = locate(rows, count, first + tl.arange(0, S.padded), S)
        value = tl.zeros((DAMP_ROWS, S.padded), tl.float32)
        if h is not None:
            value = (1.0 - share) * tl.load(h + at, mask).to(tl.float32)
            value += share * tl.load(out + at, mask).to(tl.float32)
        if seeds is not None:
            number = tl.cast(stream, tl.int64)
            draws = normal_tile(seeds, number, rows, rows < count, first, S.padded, S)
            value += tl.cast(noise, tl.float32) * draws
        tl.store(new + at, value.to(new.dtype.element_ty), mask)


def _fill(new: Tensor, *arguments: object, approximate: bool) -> Tensor:
    sizes = lines_of(new, padded=min(128, cover(new.shape[2])), inner=0, approximate=approximate)
    programs = triton.cdiv(len(new) * sizes.each, DAMP_ROWS.value)
    launch(_damp, programs, new, *arguments, len(new), S=sizes)
    return new


def normal(seeds: Tensor, stream: int, rows: int, width: int) -> Tensor:
    """Draw what `common.normal` draws."""
    draws = seeds.new_empty(len(seeds), rows, width, dtype=torch.float32)
    return _fill(draws, None, None, seeds, stream, 0.0, 1.0, approximate=False)


@operator
def damp(
    h: Tensor,
    out: Tensor,
    seeds: Tensor | None,
    stream: int,
    damping: float,
    noise: float,
    approximate: bool,
) -> Tensor:
    h = h.contiguous()
    arguments = h, out.contiguous(), seeds, stream, damping, noise
    return _fill(torch.empty_like(h), *arguments, approximate=approximate)


def _save_damping(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.damping = inputs[4]


damp.register_fake(like_first)
damp.register_autograd(
    lambda ctx, grad: (grad * (1 - ctx.damping), grad * ctx.damping, *[None] * 5),
    setup_context=_save_damping,
)


def _fused(damping: float, noise: Noise, *, approximate: bool) -> Damp:
    def damped(h: Tensor, out: Tensor, index: int) -> Tensor:
        seeds = noise.seeds(h) if noise.scale else None
        return damp(h, out, seeds, START_STREAMS + index, damping, noise.scale, approximate)

    return damped


def _fast_noise(_: Tiles, damping: float, noise: Noise) -> Damp:
    return _fused(damping, noise, approximate=True)


def _series_noise(_: Tiles, damping: float, noise: Noise) -> Damp:
    return _fused(damping, noise, approximate=False)


def _reference(_: Tiles, damping: float, noise: Noise) -> Damp:
    return partial(plain_damping, damping=damping, noise=noise)


def _trial(choice: Choice, scratch: Scratch) -> Trial:
    h, out = (scratch.states().requires_grad_() for _ in range(2))
    function = choice.build(0.95, Noise(0.25, seeds=scratch.seeds()))
    return scratch.with_gradient(lambda: function(h, out, 5), [h, out], [])


DAMPING = Operation(
    "damping",
    (
        Variant("fast_noise", "triton", _fast_noise, has_tensor_cores),
        Variant("series_noise", "triton", _series_noise),
        Variant("reference", "reference", _reference),
    ),
    _trial,
)
