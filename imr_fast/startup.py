"""Work that is done once, such as checking kernels and capturing graphs, kept out of the rates."""

import contextlib
import time
from collections.abc import Callable, Iterator

import torch

Listener = Callable[[str, int, int], None]  # what is being done, how much of it, and out of what

_seconds, _depth = 0.0, 0
_listeners: list[Listener] = []


def seconds() -> float:
    """In this process so far."""
    return _seconds


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@contextlib.contextmanager
def counted(device: torch.device) -> Iterator[None]:
    global _seconds, _depth
    began, _depth = _now(device), _depth + 1
    try:
        yield
    finally:
        _depth -= 1
    if not _depth:
        _seconds += _now(device) - began


def report(what: str, done: int, total: int) -> None:
    for listener in _listeners:
        listener(what, done, total)


@contextlib.contextmanager
def heard_by(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
