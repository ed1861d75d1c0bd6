"""Capturing a fixed sequence of launches as a CUDA graph, and replaying it.

Tests put stand-ins for `possible` and `capture` here, so call them as `graphs.possible`.
"""

import contextlib
import functools
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from imr_fast.core import torch_compat
from imr_fast.core.tensors import is_capturing
from imr_fast.kernels import warn_once

EAGER_RUNS = 2  # compile the kernels, and spare the shortest rollouts a capture
# On a larger state the kernels outlast their launches, and a graph would only hold memory.
MOST_VALUES = 2**24

# The graphs of one stream never run at once, so each takes over the temporaries of the one before.
_latest: dict[torch.cuda.Stream, torch.cuda.CUDAGraph] = {}
_enclosures: list[None] = []  # shared by all threads, since a backward pass runs in another one
_capture_lock = threading.RLock()  # another thread's work on the stream would enter the graph


def possible(device: torch.device) -> bool:
    """Tell whether a capture can begin. Within another one, launches go straight into that."""
    return device.type == "cuda" and not is_capturing(device)


def allowed(device: torch.device) -> bool:
    """Tell whether a capture can begin, and no caller has `enclosed` the work."""
    return not _enclosures and possible(device)


@contextlib.contextmanager
def enclosed() -> Iterator[None]:
    """Forbid graphs within work that is itself to become one."""
    _enclosures.append(None)
    try:
        yield
    finally:
        _enclosures.pop()


def pays(state: Tensor) -> bool:
    """Tell whether a graph would speed up the updates of this state."""
    return state.is_cuda and state.numel() <= MOST_VALUES


class Replayed:
    """Runs our own launches, first as they are and then as a graph.

    They must be the same every time, and keep nothing that they allocate. If the capture fails,
    they go on running as they are.
    """

    def __init__(self, state: Tensor) -> None:
        self._device = state.device
        self._wants_graph = pays(state)
        self._runs = 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def run(self, launches: Callable[[], None], times: int) -> None:
        if not (self._wants_graph and allowed(self._device)):
            for _ in range(times):
                launches()
            return
        with torch.cuda.device(self._device):
            for _ in range(times):
                if self._runs == EAGER_RUNS:
                    self._capture(launches)
                self._runs += 1
                if self._graph is None:
                    launches()
                else:
                    self._graph.replay()

    def _capture(self, launches: Callable[[], None]) -> None:
        stream = torch.cuda.current_stream()
        try:
            # Popped, since the pool of a failed capture may be unfit for another.
            self._graph = capture(launches, _latest.pop(stream, None))
        except RuntimeError as error:
            self._wants_graph = False
            cause = str(error).strip().partition("\n")[0]
            warn_once(f"running without a CUDA graph, since its capture failed ({cause})")
        else:
            _latest[stream] = self._graph


@functools.cache
def _capture_stream(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """Return the one side stream of `stream`. Graphs share memory only if they share it too."""
    return torch.cuda.Stream(stream.device)


@contextlib.contextmanager
def on_capture_stream() -> Iterator[None]:
    """Run work on the capture stream, in order with the current stream, one thread at a time."""
    with _capture_lock, enclosed():
        stream = torch.cuda.current_stream()
        side = _capture_stream(stream)
        side.wait_stream(stream)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            stream.wait_stream(side)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Keep the collector from destroying an old graph, which would spoil the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Make a capture allocate cuBLAS's workspace in its own pool, which lives as long as it does.

    Otherwise all graphs of a stream share one workspace, and from torch 2.12 the first of them to
    be destroyed frees it under the others.
    """
    torch_compat.clear_cublas_workspaces()
    try:
        yield
    finally:
        torch_compat.clear_cublas_workspaces()


def capture(
    launches: Callable[[], None], sharing: torch.cuda.CUDAGraph | None = None
) -> torch.cuda.CUDAGraph:
    """Record launches as a graph, without running them.

    Args:
        launches: The work. It must not read any value back from the GPU.
        sharing: A graph that never runs at the same time, whose pool of memory this one may use.

    Raises:
        RuntimeError: If the work cannot be captured. The process can go on without a graph.
    """
    # Not torch.cuda.graph, which synchronises and empties the allocator's cache each time.
    graph = torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle() if sharing is None else sharing.pool()
    with on_capture_stream(), _without_garbage_collection(), _own_cublas_workspace():
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            launches()
        except BaseException:
            # The first error is the one to report, and torch would warn of an empty graph.
            with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                _end_capture(graph, pool)
            graph.reset()
            raise
        _end_capture(graph, pool)
    return graph


def _end_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """End a capture, and leave torch fit for further work even if that fails."""
    try:
        graph.capture_end()
    except RuntimeError:
        # torch 2.11 still allocates from the pool, and would never release it. A newer torch has
        # stopped, so the first call raises, and `reset` releases the pool.
        with contextlib.suppress(RuntimeError):
            torch_compat.end_allocating_to_pool(torch.cuda.current_device(), pool)
            torch_compat.release_pool(torch.cuda.current_device(), pool)
        graph.reset()
        # The random generator takes itself to be capturing until a capture ends well.
        with warnings.catch_warnings(action="ignore"):
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
        raise
