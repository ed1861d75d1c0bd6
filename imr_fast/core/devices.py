"""Using a GPU without making the host wait for it."""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_thread = threading.local()


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def precise(like: Tensor) -> torch.dtype:
    """The dtype for figures: float64 where the device has it."""
    return torch.float64 if has_float64(like.device) else torch.float32


def upload(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for all queued work, and one from pinned does not."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if tensor.dtype == torch.float64 and not has_float64(device):
        tensor = tensor.float()
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_transformed() -> bool:
    """Whether torch.func's grad, vmap or the like is at work."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def is_exporting() -> bool:
    """Before torch 2.12, torch.compiler.is_exporting() is true under torch.compile too."""
    return torch.compiler._is_exporting_flag


def can_read(tensor: Tensor) -> bool:
    """Whether a check may look at the values: not while a graph is compiled or captured."""
    if torch.compiler.is_compiling() or tensor.is_meta or is_transformed():
        return False
    return not (getattr(_thread, "unread", False) or is_capturing(tensor.device))


@contextlib.contextmanager
def unread() -> Iterator[None]:
    """For inputs that were checked on the host."""
    before, _thread.unread = getattr(_thread, "unread", False), True
    try:
        yield
    finally:
        _thread.unread = before


def mark(device: torch.device) -> torch.cuda.Event | None:
    """The end of the work that is queued so far."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
