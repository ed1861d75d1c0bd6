"""Deep Thinking's convolutions."""

from collections.abc import Sequence

from torch import Tensor

from imr_fast.kernels.dt.cpu import CpuKernels
from imr_fast.kernels.dt.cuda import CudaKernels, CudnnKernels
from imr_fast.kernels.dt.reference import Kernels
from imr_fast.kernels.noise import Noise


def build(backend: str, weights: Sequence[Tensor], x: Tensor, noise: Noise) -> Kernels:
    kind: type[Kernels] = CudnnKernels if backend == "cudnn" else Kernels
    if backend == "native":
        kind = CudaKernels if x.is_cuda else CpuKernels
    return kind(backend, weights, x, noise)
