"""Replaying a fixed sequence of launches as a CUDA graph."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

EAGER_RUNS = 2  # compile the kernels, and spare the shortest rollouts a capture
# On a larger state the kernels outlast their launches, and a graph would only hold memory.
MOST_VALUES = 2**24

# The graphs of one stream never run at once, so each takes over the temporaries of the one before.
_latest: dict[torch.cuda.Stream, torch.cuda.CUDAGraph] = {}


def pays(state: Tensor) -> bool:
    return state.is_cuda and state.numel() <= MOST_VALUES


class Replayed:
    """`launches` must be the same every time, and keep no tensor that it allocates."""

    def __init__(self, state: Tensor) -> None:
        self._device, self._pays, self._runs = state.device, pays(state), 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def run(self, launches: Callable[[], None], times: int) -> None:
        if not self._pays:
            for _ in range(times):
                launches()
            return
        with torch.cuda.device(self._device):
            for _ in range(times):
                # Inside a caller's capture the launches go straight into the caller's graph.
                if self._runs < EAGER_RUNS or torch.cuda.is_current_stream_capturing():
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


def capture(
    launches: Callable[[], None], sharing: torch.cuda.CUDAGraph | None = None
) -> torch.cuda.CUDAGraph:
    # Not torch.cuda.graph, which synchronises and empties the allocator's cache each time.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    side = _beside(stream)
    side.wait_stream(stream)
    with torch.cuda.stream(side):
        pool = None if sharing is None else sharing.pool()
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            launches()
        finally:
            graph.capture_end()
    stream.wait_stream(side)
    return graph
