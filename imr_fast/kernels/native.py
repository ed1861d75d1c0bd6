"""Access to the compiled extension, whose source is in csrc/."""

import functools
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from imr_fast.core.loop import StateDistances
from imr_fast.errors import BackendError

# A native call returns to Python after about this much arithmetic, so that Ctrl-C is seen.
FLOPS_PER_CALL = 1e11


@functools.cache
def extension() -> Any:
    """Import the extension. Where it is missing, raise BackendError with the likely cause."""
    try:
        return importlib.import_module("imr_fast._native")
    except ModuleNotFoundError as error:
        if (Path(__file__).parents[2] / "setup.py").exists():
            cause = (
                "Python is importing the source checkout, not an installed copy; "
                "run `pip install -e .` there, or start Python elsewhere"
            )
        else:
            cause = (
                "imr_fast was installed without a C++ compiler that works; get one and reinstall"
            )
        raise BackendError(f"the compiled extension is missing: {cause}") from error
    except ImportError as error:
        raise BackendError(f"the compiled extension does not load: {error}") from error


def cpu_build() -> tuple[str, Any]:
    """Return the name and the kernels of the fastest build, or of the one in IMR_FAST_CPU."""
    builds = dict(extension().cpu_builds())
    name = os.environ.get("IMR_FAST_CPU") or next(iter(builds))
    if name not in builds:
        raise BackendError(f"IMR_FAST_CPU is {name!r}, but this processor runs {list(builds)}")
    return name, builds[name]


def require_cpu(dtype: torch.dtype) -> None:
    cpu_build()
    if dtype != torch.float32:
        raise BackendError(f"the CPU kernels compute in float32, not {dtype}")


def cuda_build() -> Any:
    if not hasattr(extension(), "cuda"):
        raise BackendError("imr_fast was built without CUDA; put nvcc on the PATH and reinstall")
    return extension().cuda


def require_cuda(device: torch.device, dtype: torch.dtype) -> None:
    build = cuda_build()
    if dtype not in (torch.bfloat16, torch.float16):
        raise BackendError(f"the CUDA kernels compute in bfloat16 or float16, not {dtype}")
    with torch.cuda.device(device):
        cause = _cuda_failure(build, torch.cuda.current_device())
    if cause:
        raise BackendError(cause)


@functools.cache
def _cuda_failure(build: Any, index: int) -> str | None:
    try:
        build.check_device(index)
    except RuntimeError as error:
        return f"the CUDA kernels, which need sm_80 or newer, do not load: {error}"
    return None


@contextmanager
def cuda_place(like: Tensor) -> Iterator[tuple[int, int, bool]]:
    """Enter a tensor's GPU, and yield its index, its stream, and whether the dtype is bfloat16."""
    with torch.cuda.device(like.device):
        stream = torch.cuda.current_stream().cuda_stream
        yield like.device.index, stream, like.dtype == torch.bfloat16


def distance_arguments(distances: StateDistances | None, first: int = 0) -> tuple[Any, ...]:
    """Lay out the struct Watch of csrc/cpu/api.h, for a call that begins `first` steps on."""
    if distances is None:
        return *[None] * 7, 0
    buffers = distances.before, distances.anchor, distances.norms, distances.row, distances.shares
    means = [*distances.sums, distances.observed, None][:2]
    return *buffers, *means, first


def split_steps(steps: int, flops_per_step: float) -> list[range]:
    """Cut `steps` into consecutive runs, one for each native call."""
    size = max(1, int(FLOPS_PER_CALL / flops_per_step))
    return [range(at, min(steps, at + size)) for at in range(0, steps, size)]
