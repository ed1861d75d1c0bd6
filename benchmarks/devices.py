"""Timing and graph capture on a GPU, and their twins for a dry run on the CPU."""

import time

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


def _time_by_name(work, activity, device_type):
    """Profile `work`. Return [name, calls, milliseconds] for each kernel, the longest first."""
    with profile(activities=[activity]) as profiler:
        work()
    totals = {}
    # The raw events, since key_averages takes minutes for a deep rollout's.
    for event in profiler.profiler.kineto_results.events():
        if event.device_type() == device_type:
            entry = totals.setdefault(event.name(), [event.name()[:100], 0, 0.0])
            entry[1] += 1
            entry[2] += event.duration_ns() / 1e6
    return sorted(totals.values(), key=lambda entry: -entry[2])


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

    def time_by_kernel(self, work):
        return _time_by_name(work, ProfilerActivity.CUDA, DeviceType.CUDA)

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

    def time_by_kernel(self, work):
        return _time_by_name(work, ProfilerActivity.CPU, DeviceType.CPU)

    def capture(self, work):
        return work
