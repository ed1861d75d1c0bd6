"""Replaying a fixed sequence of launches as a CUDA graph."""

from collections.abc import Callable

import torch

EAGER_RUNS = 2  # compile the kernels, and spare the shortest rollouts a capture


class Replayed:
    """`launches` must allocate nothing, and launch the same arguments every time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._runs = device, 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def run(self, launches: Callable[[], None], times: int) -> None:
        if self._device.type != "cuda":
            for _ in range(times):
                launches()
            return
        with torch.cuda.device(self._device):
            for _ in range(times):
                # Inside a caller's capture the launches go straight into the caller's graph.
                if self._runs < EAGER_RUNS or torch.cuda.is_current_stream_capturing():
                    launches()
                else:
                    self._graph = self._graph or _capture(launches)
                    self._graph.replay()
                self._runs += 1


def _capture(launches: Callable[[], None]) -> torch.cuda.CUDAGraph:
    # Not torch.cuda.graph, which synchronises and empties the allocator's cache each time.
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launches()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(side)
    return graph
