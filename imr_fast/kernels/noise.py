"""The draws of core/noise.py, by each backend."""

import math

import torch
from torch import Tensor

from imr_fast.core.noise import plain_normal
from imr_fast.kernels import native


def normal(seeds: Tensor, stream: int, rows: int, width: int, backend: str) -> Tensor:
    """(examples, rows, width) standard normal draws in float32."""
    if torch.compiler.is_compiling():  # only then, since an operator's first call takes seconds
        return _normal_operator(seeds, stream, rows, width, backend)
    return _normal(seeds, stream, rows, width, backend)


def _normal(seeds: Tensor, stream: int, rows: int, width: int, backend: str) -> Tensor:
    if backend == "triton":
        from imr_fast.kernels.damping import kernel

        return kernel.normal(seeds, stream, rows, width)
    if backend == "native" and seeds.device.type == "cpu":
        out = torch.empty(len(seeds), rows, width, dtype=torch.float32, device="cpu")
        native.cpu_build()[1].fill_normal(out, seeds, out.shape, stream, torch.get_num_threads())
        return out
    return plain_normal(seeds, stream, rows, width)


_normal_operator = torch.library.custom_op("imr_fast::normal", _normal, mutates_args=())


@_normal_operator.register_fake
def _(seeds: Tensor, stream: int, rows: int, width: int, backend: str) -> Tensor:
    return seeds.new_empty(len(seeds), rows, width, dtype=torch.float32)


def truncate(draws: Tensor, wanted: float = 1) -> Tensor:
    """Map standard normal draws to a normal cut at ±2 and rescaled to the `wanted` sd."""
    mass = math.erf(math.sqrt(2))
    deviation = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(math.tau) / mass)
    return torch.erfinv(torch.erf(draws / math.sqrt(2)) * mass) * (
        wanted * math.sqrt(2) / deviation
    )
