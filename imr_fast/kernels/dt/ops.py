"""Deep Thinking's two operations: the loop without gradient, and the step and head with it.

Each variant keeps the images in a layout of its own, so it runs all the convolutions. It builds
`Kernels` from (weights, x, noise).
"""

import importlib.util
import itertools
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from imr_fast import startup
from imr_fast.core.loop import LAST_CHANGED, MEAN_CHANGED, MEAN_WRONG, Loop
from imr_fast.core.noise import Noise
from imr_fast.core.tensors import accumulate_dtype
from imr_fast.kernels.check import Scratch, Trial
from imr_fast.kernels.dt import hopper
from imr_fast.kernels.dt.library import CudnnKernels, Kernels
from imr_fast.kernels.dt.native import CpuKernels, CudaKernels
from imr_fast.kernels.registry import Case, Choice, KernelPlan, Operation, Tiles, Variant

# Other rounding flips a few ReLUs, and each flip moves the gradient.
RELU_GRADIENT_SLACK = 5e-2


class Sizes(NamedTuple):
    """A model's width. No kernel is compiled for an image's size, so one image stands for all."""

    width: int
    image: tuple[int, int] = (24, 23)

    @property
    def positions(self) -> int:
        return self.image[0] * self.image[1]

    @property
    def flops_per_position(self) -> int:
        """The arithmetic of the block's five convolutions and of the head's first."""
        return 18 * self.width * (5 * self.width + 32)


# The variants


def _wgmma(tiles: Tiles, weights: Sequence[Tensor], x: Tensor, noise: Noise) -> Kernels:
    return hopper.HopperKernels("native", weights, x, noise, tile=tiles.lines)


def _mma(_: Tiles, weights: Sequence[Tensor], x: Tensor, noise: Noise) -> Kernels:
    return CudaKernels("native", weights, x, noise)


def _winograd(_: Tiles, weights: Sequence[Tensor], x: Tensor, noise: Noise) -> Kernels:
    return CpuKernels("native", weights, x, noise)


def _cudnn(_: Tiles, weights: Sequence[Tensor], x: Tensor, noise: Noise) -> Kernels:
    return CudnnKernels("cudnn", weights, x, noise)


def _cudnn_scored(_: Tiles, weights: Sequence[Tensor], x: Tensor, noise: Noise) -> Kernels:
    from imr_fast.kernels.dt.scored import ScoredCudnnKernels  # it imports Triton

    return ScoredCudnnKernels("triton", weights, x, noise)


def _scored(_: Tiles, weights: Sequence[Tensor], x: Tensor, noise: Noise) -> Kernels:
    from imr_fast.kernels.dt.scored import ScoredKernels  # it imports Triton

    return ScoredKernels("triton", weights, x, noise)


def _reference(_: Tiles, weights: Sequence[Tensor], x: Tensor, noise: Noise) -> Kernels:
    return Kernels("reference", weights, x, noise)


def _on_cpu(case: Case) -> bool:
    return case.gpu is None


def _has_mma(case: Case) -> bool:
    return case.half and case.gpu is not None and case.gpu.capability >= 80


def _has_wgmma(case: Case) -> bool:
    fits = case.half and case.sizes.width <= hopper.MAX_WIDTH
    if not (fits and case.gpu is not None and case.gpu.capability == 90):
        return False
    hopper.require(case.device)
    return True


def _has_triton(case: Case) -> bool:
    return importlib.util.find_spec("triton") is not None


# Their trials


def _problem(scratch: Scratch) -> tuple[list[Tensor], Tensor, Tensor]:
    width, image = scratch.sizes
    state, x = (scratch.batch(*image, channels).permute(0, 3, 1, 2) for channels in (width, 3))
    pairs = [(width + 3, width), *[(width, width)] * 4, *itertools.pairwise((width, 32, 8, 2))]
    return [scratch.weight(outputs, inputs, 3, 3) for inputs, outputs in pairs], x.relu(), state


def _loop_trial(choice: Choice, scratch: Scratch) -> Trial:
    weights, x, state = _problem(scratch)
    kernels = choice.build(weights, x, Noise(0.0))
    is_open = (x != 0).any(1)
    loop = kernels.loop(state)

    def path(logits: Tensor) -> Tensor:
        return is_open & (logits[:, 1] > logits[:, 0])

    def scores_rightly() -> Tensor:
        """Return 1 for each example whose scores fit the loop's own logits, and 2 for the rest."""
        first = path(loop.total)
        loop.advance(1)
        mean = path(loop.total)
        last = path(loop.last)
        terms = x.new_zeros(len(x), dtype=torch.int64)
        found = kernels.loop(state).score(2, last.long(), terms)
        if found is None:
            return x.new_ones(len(x), dtype=torch.float32)
        flags = MEAN_WRONG * (mean != last).flatten(1).any(1)
        flags += MEAN_CHANGED * (mean != first).flatten(1).any(1)
        flags += LAST_CHANGED * (last != first).flatten(1).any(1)
        wrong = (mean != last).sum((1, 2))
        entropy = F.cross_entropy(loop.total / 2, last.long(), reduction="none")
        loss = (entropy * is_open).sum((1, 2))
        is_right = (found.loss[1, :, 0] - loss).abs() <= 1e-3 * loss
        is_right &= (found.flags[1] == flags) & (found.wrong[1, :, 0] == wrong)
        return 2.0 - is_right.float()

    def of_third_head() -> Tensor:
        """Return the sum under an added head whose logits are the opposite of the others'."""
        other = kernels.loop(state)
        head = weights[5:]
        if other.rule is None:
            return -loop.total
        other.add_heads([head, [*head[:2], -head[2]]])
        other.score(1, is_open.long(), x.new_zeros(len(x), dtype=torch.int64))
        return cast(Tensor, other.sums(2)[0])

    def results() -> list[Tensor]:
        loop.advance(1)
        return [loop.total.clone(), loop.state.clone(), of_third_head(), scores_rightly()]

    return Trial(lambda: loop.advance(4), results, replayable=False)


def _step_trial(choice: Choice, scratch: Scratch) -> Trial:
    weights, x, state = _problem(scratch)
    state.requires_grad_()
    with torch.enable_grad():
        kernels = choice.build(weights, x, Noise(0.0))
    trial = scratch.with_gradient(lambda: kernels.head(kernels.step(state, 0)), [state], weights)
    trial.slack = [0.0, *[RELU_GRADIENT_SLACK] * (1 + len(weights))]
    return trial


_WGMMA = Variant("wgmma", "native", _wgmma, _has_wgmma)
_MMA = Variant("mma", "native", _mma, _has_mma)
_WINOGRAD = Variant("winograd", "native", _winograd, _on_cpu)
_REFERENCE = Variant("reference", "reference", _reference)
DT_LOOP = Operation(
    "dt_loop",
    (
        _WGMMA,
        Variant("cudnn_scored", "cudnn", _cudnn_scored, _has_triton),
        Variant("cudnn", "cudnn", _cudnn),
        Variant("scored", "triton", _scored),
        _MMA,
        _WINOGRAD,
        _REFERENCE,
    ),
    _loop_trial,
)
DT_STEP = Operation("dt_step", (_WGMMA, _MMA, _WINOGRAD, _REFERENCE), _step_trial)


def operations(sizes: Sizes, *, gradient: bool) -> list[Operation]:
    return [DT_STEP if gradient else DT_LOOP]


def build(
    plan: KernelPlan, weights: Sequence[Tensor], x: Tensor, noise: Noise
) -> tuple[Kernels, Kernels]:
    """Return a plan's kernels for the loop, and those for single steps."""
    looping = plan.choice(DT_LOOP)
    stepping = looping if plan.entry(DT_STEP.name) is None else plan.choice(DT_STEP)
    kernels = stepping.build(weights, x, noise)
    if str(stepping) == str(looping):
        return kernels, kernels
    with torch.no_grad():
        return looping.build(weights, x, noise), kernels


# To torch.export, any number of updates is one operator.


@torch.library.custom_op("imr_fast::dt_advance", mutates_args=())
def advance(
    state: Tensor,
    x: Tensor,
    weights: list[Tensor],
    seeds: Tensor | None,
    noise: float,
    depth: int,
    steps: int,
    average: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Take `steps` updates after `depth` others. Returns the state, the sum and the last logits.

    The kernels are chosen when it runs, so an exported program suits the machine that it is on.
    """
    from imr_fast.kernels import select  # which imports this module

    with torch.no_grad(), startup.job(examples=len(x), depth=steps):
        plan = select.choose("dt", backend, x, (len(weights[0]),))
        loop = build(plan, weights, x, Noise(noise, seeds=seeds))[0].loop(state)
        loop.resume(None, None, depth)
        loop.advance(steps, average=average)
    out = _advance_outputs(state, x)
    for buffer, values in zip(out, (loop.state, loop.total, loop.last), strict=True):
        if values is None:
            buffer.zero_()
        else:
            buffer.copy_(values)
    return out


def _advance_outputs(state: Tensor, x: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    shape = (x.shape[0], 2, *x.shape[2:])
    dtype = accumulate_dtype(x.dtype)
    return torch.empty_like(state), x.new_empty(shape, dtype=dtype), x.new_empty(shape, dtype=dtype)


advance.register_fake(_advance_outputs)


class OpaqueLoop(Loop):
    """The loop of an exported program. `backend` is a backend's name."""

    def __init__(
        self, backend: str, weights: Sequence[Tensor], x: Tensor, noise: Noise, state: Tensor
    ) -> None:
        seeds = noise.seeds(x) if noise.scale else None
        self._network = x.detach(), [weight.detach() for weight in weights], seeds, noise.scale
        self.state = state.detach()
        self._backend = backend

    def advance(self, steps: int, *, average: bool = True) -> None:
        if not steps:
            return
        numbers = self.depth, steps, average, self._backend
        self.state, total, last = advance(self.state, *self._network, *numbers)
        self.depth += steps
        if average:
            self.total = total if self.total is None else self.total + total
            self.last = last
