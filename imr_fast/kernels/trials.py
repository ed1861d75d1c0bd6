"""A short run of one backend on scratch tensors, for the check at first use."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from imr_fast.kernels import dt, eqr
from imr_fast.kernels.eqr.reference import Network, rotation_table
from imr_fast.kernels.loop import Loop, State
from imr_fast.kernels.noise import Noise

MOST_VALUES = 2**24  # in a trial's state: enough to fill a GPU, and little of its memory


@dataclass(frozen=True)
class Workload:
    """`sizes` for "dt": width, image height, image width. For "eqr": positions, width, layers,
    heads (0 for the mixer), the inner sizes of the mixing and the swiglu, and whether RoPE is on.
    """

    family: str
    sizes: tuple[int, ...]
    batch: int
    dtype: torch.dtype
    device: torch.device
    gradient: bool


@dataclass
class Trial:
    weights: list[Tensor]
    state: State
    loop: Callable[[State], Loop]
    differentiable: Callable[[], Tensor]

    def gradients(self) -> list[Tensor]:
        with torch.enable_grad():
            out = self.differentiable()
        probe = torch.arange(out.numel(), device=out.device).view(out.shape).cos()
        return [out.detach(), *torch.autograd.grad(out, self.weights, probe.to(out))]

    def results(self, gradient: bool) -> list[Tensor]:
        loop = self.loop(self.state)
        loop.advance(1)
        return [
            *tree_leaves(loop.state),
            *tree_leaves(loop.total),
            *(self.gradients() if gradient else []),
        ]


def make_trial(workload: Workload, backend: str, dtype: torch.dtype, noise: float = 0.25) -> Trial:
    """The same numbers for every backend and dtype, from a random stream of the trial's own.

    By default EqR's noise is so large that a wrong stream cannot hide behind the rounding.
    """
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return values.to(workload.device, workload.dtype).to(dtype)

    def weights(*shapes: tuple[int, ...]) -> list[Tensor]:
        # A power of two, so that the weights stay exact in the workload's dtype.
        scales = [2.0 ** -round(math.log2(math.prod(shape[1:])) / 2) for shape in shapes]
        master = torch.promote_types(dtype, torch.float32)
        return [
            (draw(*s).to(master) * k).requires_grad_() for s, k in zip(shapes, scales, strict=True)
        ]

    build = _dt_trial if workload.family == "dt" else partial(_eqr_trial, scale=noise)
    values = math.prod(workload.sizes[: 3 if workload.family == "dt" else 2])
    batch = max(1, min(workload.batch, MOST_VALUES // (8 if workload.gradient else 1) // values))
    return build(workload.sizes, batch, backend, draw, weights)


def _dt_trial(
    sizes: tuple[int, ...],
    batch: int,
    backend: str,
    draw: Callable[..., Tensor],
    weights: Callable[..., list[Tensor]],
) -> Trial:
    width, *image = sizes
    head = [(outputs, inputs, 3, 3) for inputs, outputs in itertools.pairwise((width, 32, 8, 2))]
    filters = weights((width, width + 3, 3, 3), *[(width, width, 3, 3)] * 4, *head)
    x, state = (draw(batch, *image, channels).permute(0, 3, 1, 2) for channels in (3, width))

    def differentiable() -> Tensor:
        kernels = dt.build(backend, filters, x, Noise(0.0))
        return kernels.head(kernels.step(state, 0))

    return Trial(filters, state, dt.build(backend, filters, x, Noise(0.0)).loop, differentiable)


def _eqr_trial(
    sizes: tuple[int, ...],
    batch: int,
    backend: str,
    draw: Callable[..., Tensor],
    weights: Callable[..., list[Tensor]],
    scale: float,
) -> Trial:
    positions, width, layers, heads, mixing_inner, inner, rope = sizes
    mixing = [(2 * mixing_inner, positions), (positions, mixing_inner)]
    if heads:
        mixing = [(3 * width, width), (width, width)]
    matrices = weights(*[*mixing, (2 * inner, width), (width, inner)] * layers)
    injected, high, low = (draw(batch, positions, width) for _ in range(3))
    rotation = rotation_table(positions, width // heads, 10_000.0, high) if rope else None
    noise = Noise(scale, seeds=torch.arange(batch, device=high.device) * 0x1234_5678_9ABC)
    network = Network(matrices, injected, rotation, heads, 1, 0.95, 1e-5, noise)
    return Trial(
        matrices,
        (high, low),
        lambda state: eqr.loop(backend, network, state),
        lambda: eqr.build(backend, network).update(low, high, injected, 0),
    )
