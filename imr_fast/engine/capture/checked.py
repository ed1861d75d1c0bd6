"""A graph takes over only once it has been shown to do what the eager work does."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from imr_fast import startup
from imr_fast.engine.capture import python_state
from imr_fast.engine.capture.trace import Trace
from imr_fast.kernels import graphs

REHEARSALS = 3  # one to compile and to fill caches, and two to compare
MOST_GRAPHS = 128
TOLERANCE = 1e-2  # relative L2. A GPU's sums have no fixed order, and a wrong graph is far off.


@dataclass(frozen=True)
class Work:
    """`run` leaves its results in tensors that are older than it, and keeps none that it makes."""

    run: Callable[[], None]
    roots: Mapping[str, Any]  # the other people's code in it, by name
    modules: Sequence[nn.Module]  # whose buffers it may write to
    results: Sequence[Tensor] = ()  # that a kernel of its own may write to, unseen by a trace


@contextlib.contextmanager
def _as_in_a_graph() -> Iterator[None]:
    """Weights in autocast's cache would be stale in a replay, and then freed."""
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with graphs.enclosed():
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


def rehearse(
    work: Work, device: torch.device, inputs: Iterable[Tensor] = ()
) -> tuple[Trace, python_state.Facts]:
    """Do the work eagerly. The trace has an obstacle if a graph could not."""
    facts, streams = python_state.reachable(work.roots, device), python_state.random_streams(device)
    with _as_in_a_graph(), Trace(device, inputs) as trace:
        work.run()
    after = python_state.reachable(work.roots, device) | python_state.random_streams(device)
    trace.obstacle = trace.obstacle or python_state.change(facts | streams, after)
    return trace, facts


class _Moment:
    """The values of some tensors, and the device's random state."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self._tensors, self._device = tensors, device
        # As storages, whose changes autograd does not take for changes of a saved tensor.
        self._values = [tensor.untyped_storage().clone() for tensor in tensors]
        is_cpu = device.type == "cpu"
        self._random = torch.get_rng_state() if is_cpu else torch.cuda.get_rng_state(device)

    def restore(self) -> None:
        for tensor, values in zip(self._tensors, self._values, strict=True):
            tensor.untyped_storage().copy_(values)
        if self._device.type == "cpu":
            torch.set_rng_state(self._random)
        else:
            torch.cuda.set_rng_state(self._random, self._device)

    def holds(self) -> bool:
        """Adam and signSGD magnify the rounding of a gradient near 0, so weights are left out."""
        for tensor, values in zip(self._tensors, self._values, strict=True):
            if not isinstance(tensor, nn.Parameter):
                now, then = (
                    torch.view_as_real(part) if part.is_complex() else part.float()
                    for part in (
                        tensor.new_empty(0).set_(s) for s in (tensor.untyped_storage(), values)
                    )
                )
                now, then = now.nan_to_num(1, 1, 1), then.nan_to_num(1, 1, 1)
                if (now - then).norm() > TOLERANCE * then.norm():
                    return False
        return True


@dataclass
class _Entry:
    runs: int = 0
    trace: Trace | None = None
    graph: Any = None


class Graphs:
    """One for each key, all in one pool of memory. It keeps no reference to the work.

    After the first obstacle all work is eager. `large` work gets the allocator's cached memory.
    """

    def __init__(self, device: torch.device, what: str, large: bool = False) -> None:
        self.obstacle: str | None = None
        self._device, self._what, self._large = device, what, large
        self._entries: dict[Hashable, _Entry] = {}

    def clear(self) -> None:
        self._entries.clear()

    def run(self, key: Hashable, work: Work) -> None:
        entry = self._entries.get(key)
        if entry is not None and entry.graph is not None:
            return entry.graph.replay()
        is_full = entry is None and len(self._entries) >= MOST_GRAPHS
        if self.obstacle or is_full or not graphs.allowed(self._device):
            return work.run()
        entry = self._entries.setdefault(key, _Entry())
        on_gpu = self._device.type == "cuda"
        with torch.cuda.device(self._device if on_gpu else -1), startup.counted(self._device):
            self.obstacle = self._prepare(entry, work)
        entry.runs += 1
        if len(self._entries) == 1:
            done = REHEARSALS if self.obstacle else entry.runs
            startup.report(f"capturing {self._what}", done, REHEARSALS)
        if self.obstacle:
            self.clear()

    def _prepare(self, entry: _Entry, work: Work) -> str | None:
        """Do the work, and take a step towards its graph."""
        device, earlier = self._device, entry.trace
        touched = [] if earlier is None else self._touched(earlier, work)
        before = _Moment(touched, device)
        # What libraries set up for a new stream must not happen during the capture.
        with graphs.on_capture_stream() if device.type == "cuda" else contextlib.nullcontext():
            if not entry.runs:
                with _as_in_a_graph():
                    work.run()
                return None
            entry.trace = trace = rehearse(work, device)[0]
        if trace.obstacle or earlier is None:
            return trace.obstacle
        entry.trace = None
        return trace.difference(earlier) or self._capture(entry, work, before, touched)

    def _touched(self, trace: Trace, work: Work) -> list[Tensor]:
        """Buffers too, since BatchNorm's operator does not declare that it writes to them."""
        known = [t for module in work.modules for t in (*module.buffers(), *module.parameters())]
        known, found = [*known, *work.results], dict(trace.written)
        for tensor in (t for t in known if t.device == self._device and t.layout == torch.strided):
            address = tensor.untyped_storage().data_ptr()
            if address in found or not isinstance(tensor, nn.Parameter):
                found[address] = tensor
        return list(found.values())

    def _capture(
        self, entry: _Entry, work: Work, before: _Moment, touched: list[Tensor]
    ) -> str | None:
        """Replay the work that was just done, from the same start. The eager result is kept."""
        sharing = next((each.graph for each in self._entries.values() if each.graph), None)
        after = None
        try:
            after = _Moment(touched, self._device)
            if self._large and self._device.type == "cuda":
                torch.cuda.empty_cache()
            with _as_in_a_graph():
                graph = graphs.capture(work.run, sharing)
            before.restore()
            graph.replay()
            if not after.holds():
                return "gives other results when it is replayed"
        except RuntimeError as error:
            return f"could not be captured ({str(error).strip().splitlines()[0]})"
        finally:
            if after is not None:
                after.restore()
        entry.graph = graph
        return None
