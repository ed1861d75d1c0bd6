"""The one place that picks a backend."""

import importlib.util
import operator
import os
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from imr_fast.errors import BackendError, InputError
from imr_fast.kernels import first_use, native
from imr_fast.kernels.trials import Workload

BACKENDS = ("auto", "reference", "native", "triton", "cudnn")
_warned: set[str] = set()


class FallbackWarning(UserWarning):
    """backend="auto" had to pass over a fused path."""


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=2)


def _require_triton(device: torch.device, dtype: torch.dtype) -> None:
    if importlib.util.find_spec("triton") is None:
        raise BackendError("Triton is not installed")
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise BackendError(f"Triton needs a GPU (or TRITON_INTERPRET=1), and x is on {device}")
    if dtype == torch.float64:
        raise BackendError("the Triton kernels do not compute in float64")


def _require_cpu(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cpu":
        raise BackendError(f"this model has no native kernels for {device}")
    native.require_cpu(dtype)


def _require_cpu_or_cuda(device: torch.device, dtype: torch.dtype) -> None:
    (native.require_cuda if device.type == "cuda" else _require_cpu)(device, dtype)


def _require_cudnn(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cuda" or not torch.backends.cudnn.is_available():
        raise BackendError(f"cuDNN needs an NVIDIA GPU, and x is on {device}")
    if dtype == torch.float64:
        raise BackendError("cuDNN's fused calls do not compute in float64")


_REQUIREMENTS: dict[str, dict[str, Callable[[torch.device, torch.dtype], None]]] = {
    "eqr": {"native": _require_cpu, "triton": _require_triton},
    "dt": {"native": _require_cpu_or_cuda, "triton": _require_triton, "cudnn": _require_cudnn},
    "module": {"triton": _require_triton},
}
# What "auto" tries, for each family and kind of device.
CANDIDATES = {
    ("eqr", "cpu"): ["native"],
    ("eqr", "cuda"): ["triton"],
    ("dt", "cpu"): ["native"],
    ("dt", "cuda"): ["native", "cudnn"],
}
# The CPU kernels are the ones that the tests run. A GPU may be one that we never ran on.
CHECKED_DEVICES = ("cuda",)


def obstacle(family: str, backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why `backend` cannot run, or None if it can."""
    if backend == "reference":
        return None
    if backend not in _REQUIREMENTS[family]:
        return "it has no kernels for this model"
    try:
        _REQUIREMENTS[family][backend](device, dtype)
    except BackendError as error:
        return str(error)
    return None


def choose(family: str, backend: str, x: Tensor, sizes: tuple[int, ...] = ()) -> str:
    """The backend that will run the batch x: the one named, or for "auto" the best that can."""
    bucket = 1
    while (
        backend == "auto"
        and x.device.type in CHECKED_DEVICES
        and sizes
        and bucket < min(len(x), 256)
    ):
        bucket *= 4
    sizes = tuple([operator.index(size) for size in sizes])
    flags = (torch.is_grad_enabled(), torch.compiler.is_compiling())
    return _choose(backend, family, sizes, bucket, x.dtype, x.device, *flags)


def _choose(
    backend: str,
    family: str,
    sizes: tuple[int, ...],
    batch: int,
    dtype: torch.dtype,
    device: torch.device,
    gradient: bool,
    compiling: bool,
) -> str:
    if backend not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    if backend != "auto":
        if reason := obstacle(family, backend, device, dtype):
            raise BackendError(f"backend {backend!r} cannot run: {reason}")
        return backend
    able = []
    for candidate in CANDIDATES.get((family, device.type), []):
        if reason := obstacle(family, candidate, device, dtype):
            warn_once(f"falling back from the {candidate} backend: {reason}")
        else:
            able.append(candidate)
    if not able or device.type not in CHECKED_DEVICES:
        return able[0] if able else "reference"

    busy = compiling or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
    workload = Workload(family, sizes, batch, dtype, device, gradient)
    verdicts = first_use.verdicts(workload, able, may_run=not busy)
    if verdicts is None:
        warn_once(
            "falling back to the reference backend: the fused kernels cannot be checked while a "
            "graph is compiled or captured; call the model once beforehand, or name a backend"
        )
        return "reference"
    best = first_use.winner(verdicts)
    for name, verdict in verdicts.items():
        if name != "reference" and (verdict.problem or best == "reference"):
            reason = verdict.problem or "the library path is faster for this shape"
            warn_once(f"falling back from the {name} backend: {reason}")
    return best


# What torch.compiler.assume_constant_result does, without the seconds that its import takes.
_choose._dynamo_marked_constant = True  # type: ignore[attr-defined]
