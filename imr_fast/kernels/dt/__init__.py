"""Deep Thinking's two operations: the loop without gradient, and the step and head with it.

Each variant keeps the images in a layout of its own, so it runs all the convolutions. It builds
`Kernels` from (weights, x, noise).
"""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from imr_fast.core.noise import Noise
from imr_fast.kernels import plan as plans
from imr_fast.kernels.dt import hopper, library, tiles, trial
from imr_fast.kernels.dt.cpu import CpuKernels
from imr_fast.kernels.dt.cuda import CudaKernels
from imr_fast.kernels.dt.reference import Kernels
from imr_fast.kernels.variants import Case, Operation, Tiles, Variant


@dataclass(frozen=True)
class _Untiled:
    kind: type[Kernels]
    backend: str  # for the noise and the running sum

    def __call__(self, _: Tiles, weights: Sequence[Tensor], x: Tensor, noise: Noise) -> Kernels:
        return self.kind(self.backend, weights, x, noise)


def _on_cpu(case: Case) -> bool:
    return case.card is None


def _has_mma(case: Case) -> bool:
    return case.half and case.card is not None and case.card.capability >= 80


def _has_wgmma(case: Case) -> bool:
    fits = case.half and case.sizes.width <= hopper.MAX_WIDTH
    if not (fits and case.card is not None and case.card.capability == 90):
        return False
    hopper.require(case.device)
    return True


def _on_hopper(chosen: Tiles, weights: Sequence[Tensor], x: Tensor, noise: Noise) -> Kernels:
    return hopper.HopperKernels("native", weights, x, noise, tile=chosen.lines)


def _has_triton(case: Case) -> bool:
    return importlib.util.find_spec("triton") is not None


_WGMMA = Variant("wgmma", "native", _on_hopper, _has_wgmma)
_WINOGRAD = Variant("winograd", "native", _Untiled(CpuKernels, "native"), _on_cpu)
_MMA = Variant("mma", "native", _Untiled(CudaKernels, "native"), _has_mma, ran_on=(90,))
_REFERENCE = Variant("reference", "reference", _Untiled(Kernels, "reference"))
DT_LOOP = Operation(
    "dt_loop",
    (
        _WGMMA,
        Variant(
            "cudnn_scored", "cudnn", _Untiled(library.ScoredCudnnKernels, "triton"), _has_triton
        ),
        Variant("cudnn", "cudnn", _Untiled(library.CudnnKernels, "cudnn"), ran_on=(90,)),
        Variant("scored", "triton", _Untiled(library.ScoredKernels, "triton")),
        _MMA,
        _WINOGRAD,
        _REFERENCE,
    ),
    trial.looping,
    tiles.DT_LOOP,
)
DT_STEP = Operation("dt_step", (_WGMMA, _MMA, _WINOGRAD, _REFERENCE), trial.stepping, tiles.DT_STEP)


def operations(sizes: trial.Sizes, gradient: bool) -> list[Operation]:
    return [DT_STEP if gradient else DT_LOOP]


def build(plan: str, weights: Sequence[Tensor], x: Tensor, noise: Noise) -> tuple[Kernels, Kernels]:
    """The kernels for the loop, and those for single steps."""
    looping, stepping = plans.choice(plan, DT_LOOP), plans.named(plan, DT_STEP)
    kernels = (stepping or looping).build(weights, x, noise)
    if stepping is None or str(stepping) == str(looping):
        return kernels, kernels
    with torch.no_grad():
        return looping.build(weights, x, noise), kernels
