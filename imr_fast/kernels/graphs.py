"""Replaying a fixed sequence of launches as a CUDA graph.

Tests put stand-ins for `possible` and `capture` here, so call them as `graphs.possible`.
"""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from imr_fast.core.devices import is_capturing

EAGER_RUNS = 2  # compile the kernels, and spare the shortest rollouts a capture
# On a larger state the kernels outlast their launches, and a graph would only hold memory.
MOST_VALUES = 2**24

# The graphs of one stream never run at once, so each takes over the temporaries of the one before.
_latest: dict[torch.cuda.Stream, torch.cuda.CUDAGraph] = {}
_enclosures = 0  # not for one thread alone, since a backward pass runs in another


def possible(device: torch.device) -> bool:
    """Within another graph, the launches go straight into that one."""
    return device.type == "cuda" and not is_capturing(device)


def allowed(device: torch.device) -> bool:
    return not _enclosures and possible(device)


@contextlib.contextmanager
def enclosed() -> Iterator[None]:
    """For work that is to become one graph, and so must make none of its own."""
    global _enclosures
    _enclosures += 1
    try:
        yield
    finally:
        _enclosures -= 1


def pays(state: Tensor) -> bool:
    return state.is_cuda and state.numel() <= MOST_VALUES


class Replayed:
    """For our own launches, which are the same every time and keep nothing that they allocate."""

    def __init__(self, state: Tensor) -> None:
        self._device, self._pays, self._runs = state.device, pays(state), 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def run(self, launches: Callable[[], None], times: int) -> None:
        if not (self._pays and allowed(self._device)):
            for _ in range(times):
                launches()
            return
        with torch.cuda.device(self._device):
            for _ in range(times):
                if self._runs < EAGER_RUNS:
                    launches()
                else:
                    if self._graph is None:
                        stream = torch.cuda.current_stream()
                        self._graph = _latest[stream] = capture(launches, _latest.get(stream))
                    self._graph.replay()
                self._runs += 1


@functools.cache
def _beside(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(stream.device)


@contextlib.contextmanager
def on_capture_stream() -> Iterator[None]:
    """In order with the current stream's work, both before and after."""
    stream = torch.cuda.current_stream()
    side = _beside(stream)
    side.wait_stream(stream)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        stream.wait_stream(side)


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """A graph that the collector destroyed would spoil the capture of another."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def capture(
    launches: Callable[[], None], sharing: torch.cuda.CUDAGraph | None = None
) -> torch.cuda.CUDAGraph:
    # Not torch.cuda.graph, which synchronises and empties the allocator's cache each time.
    graph = torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle() if sharing is None else sharing.pool()
    with on_capture_stream(), _uncollected():
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            launches()
        except BaseException:
            _abandon(graph, pool)
            raise
        graph.capture_end()
    return graph


def _abandon(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    with warnings.catch_warnings(action="ignore"):  # that a graph is empty
        try:
            graph.capture_end()
        except RuntimeError:
            # torch 2.11 then takes the allocator and the random generator to be capturing still.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
