"""A CUDA graph's twin on the CPU, and a count of what would make a host wait."""

import collections
import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from imr_fast.evaluation import loop
from imr_fast.kernels import graphs


def is_read(func, args):
    if func is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))


@contextlib.contextmanager
def on_conversion(action):
    """On the CPU, tolist and numpy go past the dispatcher."""

    def noting(name):
        real = getattr(torch.Tensor, name)
        return mock.patch.object(torch.Tensor, name, lambda *a, **k: action(name) or real(*a, **k))

    with noting("tolist"), noting("numpy"):
        yield


class Counted(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.reads = collections.Counter(), collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operators[func] += 1
        self.reads[func] += is_read(func, args)
        return func(*args, **(kwargs or {}))


def counted(work):
    """The operators and the reads."""
    with Counted() as count, on_conversion(lambda name: count.reads.update([name])):
        work()
    return count.operators.total(), count.reads.total()


def _refuse(what):
    raise RuntimeError(f"operation not permitted when stream is capturing: {what}")


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Recording(TorchDispatchMode):
    """Like a graph it keeps addresses and numbers, runs no Python, and its capture does no work."""

    def __init__(self, launches, sharing=None):
        super().__init__()
        self._calls, self._older, random = [], {}, torch.get_rng_state()
        try:
            with self, on_conversion(_refuse):
                launches()
        finally:
            for storage, values in self._older.values():
                storage.copy_(values)
            self._older = {}
            torch.set_rng_state(random)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if is_read(func, args):
            _refuse(func)
        given = tree_map_only(torch.Tensor, lambda tensor: tensor.data, (args, kwargs or {}))
        for storage in (tensor.untyped_storage() for tensor in _tensors(given)):
            if storage.data_ptr() not in self._older:
                self._older[storage.data_ptr()] = storage, storage.clone()
        out = func(*args, **(kwargs or {}))
        if not (func.is_view or torch.Tag.inplace_view in func.tags):
            self._calls.append((func, *given, [tensor.data for tensor in _tensors(out)]))
        return out

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, outputs in self._calls:
                for place, found in zip(outputs, _tensors(func(*args, **kwargs)), strict=True):
                    if place.data_ptr() != found.data_ptr():
                        place.copy_(found)


def stand_in(monkeypatch):
    """The CPU does as a GPU would: it replays graphs, and reads a window late."""
    monkeypatch.setattr(graphs, "possible", lambda _: True)
    monkeypatch.setattr(graphs, "capture", Recording)
    monkeypatch.setattr(loop, "runs_ahead", lambda _: True)


class AlwaysReplayed:
    """For `graphs.Replayed`: it records the very first run."""

    def __init__(self, state):
        self.graph = None

    def run(self, launches, times):
        for _ in range(times):
            self.graph = self.graph or Recording(launches)
            self.graph.replay()
