"""(1 - damping) h + damping out, plus noise (eq. 16), with gradient.

A variant builds a function of (h, out, the internal update's index) from (damping, noise).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from imr_fast.core.noise import START_STREAMS, Noise
from imr_fast.core.state import wide
from imr_fast.kernels.check.scratch import Scratch, Trial
from imr_fast.kernels.noise import normal
from imr_fast.kernels.operators import like, operator
from imr_fast.kernels.swiglu import has_tensor_cores
from imr_fast.kernels.variants import Choice, Lazy, Operation, Tiles, Variant

Damp = Callable[[Tensor, Tensor, int], Tensor]


def plain(damping: float, noise: Noise, backend: str = "reference") -> Damp:
    def damped(h: Tensor, out: Tensor, index: int) -> Tensor:
        mixed = torch.lerp(h.to(wide(h.dtype)), out.to(wide(h.dtype)), damping)
        return noise.add_to(mixed, index, backend, normal=normal).to(h.dtype)

    return damped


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
    kernel = Lazy("damping.kernel:damp")
    return kernel(h.contiguous(), out.contiguous(), seeds, stream, damping, noise, approximate)


damp.register_fake(like)
damp.register_autograd(
    lambda ctx, grad: (grad * (1 - ctx.damping), grad * ctx.damping, *[None] * 5),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "damping", inputs[4]),
)


def _fused(damping: float, noise: Noise, approximate: bool) -> Damp:
    def damped(h: Tensor, out: Tensor, index: int) -> Tensor:
        seeds = noise.seeds(h) if noise.scale else None
        return damp(h, out, seeds, START_STREAMS + index, damping, noise.scale, approximate)

    return damped


def _fast_noise(_: Tiles, damping: float, noise: Noise) -> Damp:
    return _fused(damping, noise, True)


def _series_noise(_: Tiles, damping: float, noise: Noise) -> Damp:
    return _fused(damping, noise, False)


def _reference(_: Tiles, damping: float, noise: Noise) -> Damp:
    return plain(damping, noise)


def _trial(choice: Choice, scratch: Scratch) -> Trial:
    h, out = (scratch.states().requires_grad_() for _ in range(2))
    function = choice.build(0.95, Noise(0.25, seeds=scratch.seeds()))
    return scratch.with_gradient(lambda: function(h, out, 5), [h, out], [])


DAMPING = Operation(
    "damping",
    (
        Variant("fast_noise", "triton", _fast_noise, has_tensor_cores),
        Variant("series_noise", "triton", _series_noise, ran_on=(90,)),
        Variant("reference", "reference", _reference),
    ),
    _trial,
)
