"""The one place that picks a backend."""

import importlib.util
import os
import warnings
from collections.abc import Callable

import torch

from imr_fast.errors import BackendError, InputError
from imr_fast.kernels import native

BACKENDS = ("auto", "reference", "native", "triton")
_warned: set[str] = set()


class FallbackWarning(UserWarning):
    """backend="auto" had to pass over a fused path."""


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"imr_fast: {message}", FallbackWarning, stacklevel=2)


def _require_triton(device: torch.device, dtype: torch.dtype) -> None:
    if importlib.util.find_spec("triton") is None:
        raise BackendError("Triton is not installed")
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise BackendError(f"Triton needs a GPU (or TRITON_INTERPRET=1), and x is on {device}")
    if dtype == torch.float64:
        raise BackendError("the Triton kernels do not compute in float64")


def _require_native_cpu(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cpu":
        raise BackendError(f"this model's native kernels run on the CPU, and x is on {device}")
    native.require_cpu(dtype)


_REQUIREMENTS: dict[str, dict[str, Callable[[torch.device, torch.dtype], None]]] = {
    "eqr": {"triton": _require_triton},
    "dt": {"native": _require_native_cpu, "triton": _require_triton},
    "module": {"triton": _require_triton},
}
# What "auto" tries, for each family and kind of device.
_CANDIDATES = {("dt", "cpu"): ["native"], ("eqr", "cuda"): ["triton"]}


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


@torch.compiler.assume_constant_result
def choose(family: str, backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """The backend that will run: the one named, or for "auto" the best that can."""
    if backend not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    if backend != "auto":
        if reason := obstacle(family, backend, device, dtype):
            raise BackendError(f"backend {backend!r} cannot run: {reason}")
        return backend
    for candidate in _CANDIDATES.get((family, device.type), []):
        if not (reason := obstacle(family, candidate, device, dtype)):
            return candidate
        warn_once(f"falling back from the {candidate} backend: {reason}")
    return "reference"
