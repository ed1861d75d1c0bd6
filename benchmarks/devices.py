"""Timing and graph capture on a GPU, and their twins for a dry run on the CPU."""

import time

import torch


class Gpu:
    name = "cuda"

    def __init__(self):
        self.memory = torch.cuda.mem_get_info()[1]
        # The graphs never run at once and nobody reads their results, so they can share memory.
        self._pool = torch.cuda.graph_pool_handle()

    def milliseconds(self, work):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        work()
        end.record()
        torch.cuda.synchronize()
        return start.elapsed_time(end)

    def peak_bytes(self, work):
        """All that is allocated at the worst moment: inputs, weights and kept buffers too."""
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated()

    def capture(self, work):
        """A function that replays `work` as a CUDA graph."""
        # What libraries set up for a new stream must not happen during the capture.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with torch.cuda.stream(torch.cuda.Stream()):
            work()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool):
            work()
        return graph.replay


class DryRun:
    name = "cpu"
    memory = 2**30  # so little that the training baselines take micro-batches

    def milliseconds(self, work):
        began = time.perf_counter()
        work()
        return 1000 * (time.perf_counter() - began)

    def peak_bytes(self, work):
        work()
        return 0

    def capture(self, work):
        return work
