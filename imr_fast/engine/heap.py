"""Handing freed memory back to the system, on a CPU with glibc.

Autograd leaves small, long-lived nodes between the activations that recomputation frees. glibc
cannot fit an aligned tensor of the same size into such a hole, so without this the process would
grow as if nothing had been freed.
"""

import ctypes
import functools
import mmap
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

_STATM = Path("/proc/self/statm")
_resident_after_trim = 0


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if _STATM.exists() else None


def _resident() -> int:
    return int(_STATM.read_bytes().split()[1]) * mmap.PAGESIZE


def release_holes(state: list[Tensor | None]) -> None:
    """Trim the heap if the process has grown by many states since the last time."""
    global _resident_after_trim
    size = sum(part.nbytes for part in state if part is not None and part.is_cpu)
    if size < 2**16 or (trim := _malloc_trim()) is None:
        return
    resident = _resident()
    _resident_after_trim = min(_resident_after_trim, resident)
    if resident - _resident_after_trim > max(2**25, 16 * size):
        trim(0)
        _resident_after_trim = _resident()
