"""Reading results a window late, so that a GPU has the next window to work on meanwhile."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import torch

from imr_fast.core.devices import mark

T = TypeVar("T")


def runs_ahead(device: torch.device) -> bool:
    """Tests put a stand-in here."""
    return device.type == "cuda"


def fitting_size(examples: int, full: int, device: torch.device) -> int:
    """A GPU's batch shrinks only by halves, since each shape costs plans and graphs of its own."""
    if not runs_ahead(device):
        return examples
    while full > 1 and (half := -(-full // 2)) >= examples:
        full = half
    return full


@functools.cache
def _reading_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def _after(event: torch.cuda.Event | None, device: torch.device) -> Iterator[None]:
    """A read in here waits for the work up to `event`, and for none that was queued later."""
    if event is None:
        yield
        return
    stream = _reading_stream(device)
    stream.wait_event(event)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()  # before the other stream gets the results' memory back


class Lag(Generic[T]):
    """Each reader uses only tensors that no later work writes to."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._waiting: collections.deque[tuple[Callable[[], list[T]], torch.cuda.Event | None]]
        self._waiting = collections.deque()

    def put(self, reader: Callable[[], list[T]]) -> list[T]:
        """Returns what the readers whose turn has come have found."""
        self._waiting.append((reader, mark(self._device)))
        return self.catch_up(leaving=runs_ahead(self._device))

    def catch_up(self, leaving: int = 0) -> list[T]:
        found = []
        while len(self._waiting) > leaving:
            reader, event = self._waiting.popleft()
            with _after(event, self._device):
                found += reader()
        return found
