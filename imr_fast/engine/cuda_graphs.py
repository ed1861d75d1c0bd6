"""CUDA graphs of whole training updates, and of a user's own steps where the user asks for them.

A graph replays the launches that it captured, and runs no Python. So work is first warmed up, then
captured, and one replay is compared with the eager result. If any of that fails, the work goes on
eagerly. kernels/graphs.py does the capture itself.
"""

import collections
import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from imr_fast import startup
from imr_fast.core import torch_compat
from imr_fast.core.identity import model_identity
from imr_fast.core.loop import PlainLoop
from imr_fast.core.model import Dynamics
from imr_fast.core.noise import RandomState, stream_marks
from imr_fast.core.tensors import (
    State,
    as_real,
    copy_state,
    map_tensors,
    named_leaves,
    tensors_in,
)
from imr_fast.kernels import FallbackWarning, graphs
from imr_fast.kernels.check import torch_settings

WARM_UPS = 2  # eager runs that compile kernels and fill caches, before the one that is compared
MOST_GRAPHS = 128  # in one cache; further work runs eagerly
TOLERANCE = 1e-2  # relative L2. A GPU's sums have no fixed order, and a wrong graph is far off.

UNROLLED = 8  # steps in one graph, which spreads the cost of its launch and of copying the state
MOST_SHAPES = 8  # whose graphs a model keeps


class GraphCache:
    """A graph for each key, all in one pool of memory. It keeps no reference to the work.

    Args:
        what: The work's name, for the line that shows the progress.
        large: Empty the allocator's cache before a capture, since the graph needs that memory.

    Attributes:
        obstacle: Why a graph could not be used, as in "could not be captured". From then on all
            work is eager. It is the caller's to warn of it.
    """

    def __init__(self, device: torch.device, what: str, *, large: bool = False) -> None:
        self.obstacle: str | None = None
        self._device = device
        self._what = what
        self._large = large
        self._eager_runs: dict[Hashable, int] = {}
        self._graphs: dict[Hashable, Any] = {}

    def clear(self) -> None:
        """Drop all graphs, and so free their memory."""
        self._eager_runs.clear()
        self._graphs.clear()

    def run(
        self, key: Hashable, work: Callable[[], None], written: Callable[[], Iterable[Tensor]]
    ) -> None:
        """Do the work once: by a replay if there is a graph for `key`, and otherwise eagerly.

        Args:
            key: Equal for work that runs the same operators on the same tensors.
            work: It leaves its results in tensors that are older than it, and keeps none that it
                makes.
            written: Returns every such older tensor that the work may write to. The comparison
                does the work twice from one start, and can undo only these.
        """
        if key in self._graphs:
            return self._graphs[key].replay()
        is_full = key not in self._eager_runs and len(self._eager_runs) >= MOST_GRAPHS
        if self.obstacle or is_full or not graphs.allowed(self._device):
            return work()

        runs = self._eager_runs.setdefault(key, 0)
        on_gpu = self._device.type == "cuda"
        with torch.cuda.device(self._device if on_gpu else -1), startup.counted(self._device):
            before = _SavedTensors(written(), self._device) if runs >= WARM_UPS else None
            host = [torch.device("cpu")] if on_gpu else []  # a graph advances only its own stream
            marks = stream_marks(*host)
            # What libraries set up for a new stream must not happen during the capture.
            stream = graphs.on_capture_stream() if on_gpu else contextlib.nullcontext()
            with stream, _as_in_a_graph():
                work()
            if before is not None and stream_marks(*host) != marks:
                self.obstacle = "draws random numbers on the host"
            elif before is not None:
                self.obstacle = self._capture(key, work, before)
        self._eager_runs[key] = runs + 1
        if len(self._eager_runs) == 1:
            startup.report(f"capturing {self._what}", runs + 1, WARM_UPS + 1)
        if self.obstacle:
            self.clear()

    def _capture(
        self, key: Hashable, work: Callable[[], None], before: "_SavedTensors"
    ) -> str | None:
        """Capture the work that was just done, and replay it from the same start.

        The eager result is kept either way. Returns the obstacle, if there is one.
        """
        sharing = next(iter(self._graphs.values()), None)
        after = None
        try:
            after = _SavedTensors(before.tensors, self._device)
            if self._large and self._device.type == "cuda":
                torch.cuda.empty_cache()
            with _as_in_a_graph():
                graph = graphs.capture(work, sharing)
            before.restore()
            graph.replay()
            if not after.still_hold():
                return "gives other results when it is replayed"
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            return f"could not be captured ({cause})"
        finally:
            if after is not None:
                after.restore()
        self._graphs[key] = graph
        return None


@contextlib.contextmanager
def _as_in_a_graph() -> Iterator[None]:
    """Turn off inner graphs, and autocast's cache, whose weights would be stale in a replay."""
    was_cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with graphs.enclosed():
            yield
    finally:
        torch.set_autocast_cache_enabled(was_cached)


class _SavedTensors:
    """The values of some tensors, and the device's random state, at one moment."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        dense = [t for t in tensors if t.device == device and t.layout == torch.strided]
        self.tensors = list({t.untyped_storage().data_ptr(): t for t in dense}.values())
        # As storages, whose changes autograd does not take for changes of a saved tensor.
        self._storages = [tensor.untyped_storage().clone() for tensor in self.tensors]
        self._random_state = RandomState(device)

    def restore(self) -> None:
        """Write the values and the random state back."""
        for tensor, storage in zip(self.tensors, self._storages, strict=True):
            tensor.untyped_storage().copy_(storage)
        self._random_state.restore()

    def still_hold(self) -> bool:
        """Tell whether the tensors have these values now, to within the tolerance."""
        for tensor, storage in zip(self.tensors, self._storages, strict=True):
            if isinstance(tensor, nn.Parameter):  # Adam magnifies the rounding of a tiny gradient
                continue
            now = _values_in(tensor.untyped_storage(), tensor)
            then = _values_in(storage, tensor)
            if (now - then).norm() > TOLERANCE * then.norm():
                return False
        return True


def _values_in(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    return as_real(like.detach().new_empty(0).set_(storage)).float().nan_to_num(1, 1, 1)


# A user's steps without gradient


class Steps(NamedTuple):
    """A model's step and head, as functions of every tensor of a batch that they read."""

    step: Callable[[State, Any, Tensor], State]  # of the state, the inputs and the depth
    observe: Callable[[State, Any], Tensor]  # of the state and the inputs
    inputs: Any
    noise: float  # with any, the step reads the depth


@dataclass
class _Stage:
    """The graphs for one shape. They read fixed addresses, so a loop copies its tensors here."""

    graphs: GraphCache
    inputs: Any
    carried: Any  # the state; and if the steps are averaged, the running sum and its last term
    depth: Tensor
    user: object = None  # stands for the loop whose inputs are here
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass
class _ModelGraphs:
    stages: collections.OrderedDict[Hashable, _Stage] = field(  # the least recently used first
        default_factory=collections.OrderedDict
    )
    has_given_up: bool = False


# Nothing in a value leads back to its model, so the graphs are freed with it.
_graphs_of: weakref.WeakKeyDictionary[nn.Module, _ModelGraphs] = weakref.WeakKeyDictionary()


class GraphedLoop(PlainLoop):
    """A loop that replays a module's steps as CUDA graphs, which later loops use again.

    Its first updates are eager. They show the shapes and dtypes that the graphs will carry.
    """

    def __init__(
        self,
        model: nn.Module,
        dynamics: Dynamics,
        steps: Steps,
        state: State,
        add: Callable[[Tensor, Tensor], object],
    ) -> None:
        super().__init__(dynamics.substep, dynamics.observe, state, add)
        self._model = model
        self._dynamics = dynamics
        self._steps = steps
        self._device = tensors_in(state)[0].device
        self._kept = _graphs_of.setdefault(model, _ModelGraphs())
        self._token = object()
        self._eager_updates = 0
        self._stages: dict[bool, _Stage] = {}  # by whether the steps are averaged

    def advance(self, steps: int, *, average: bool = True) -> None:
        while steps and self._may_replay() and not self._knows_shapes(average):
            self._try_eagerly(average)
            steps -= 1
        if not (steps and self._may_replay()):
            return super().advance(steps, average=average)
        if average not in self._stages:
            self._stages[average] = self._find_stage(average)
        stage = self._stages[average]
        if not stage.lock.acquire(blocking=False):  # another thread is using it
            return super().advance(steps, average=average)
        try:
            self._replay(stage, steps, average)
        finally:
            stage.lock.release()
        if stage.graphs.obstacle:
            self._give_up(stage.graphs.obstacle)

    def _may_replay(self) -> bool:
        # Draws that follow each example's seed need the host, which knows the depth.
        if self._kept.has_given_up or self._dynamics.draws:
            return False
        return graphs.allowed(self._device) and not torch_compat.operators_are_observed()

    def _knows_shapes(self, average: bool) -> bool:
        return self._eager_updates >= 2 and not (average and self.total is None)

    def _try_eagerly(self, average: bool) -> None:
        """Take one update, and give up if its tensors could not stay at fixed addresses."""
        inputs = tensors_in(self._steps.inputs)
        versions = list(map(torch_compat.tensor_version, inputs))
        layout = _layout(self.state)
        super().advance(1, average=average)
        self._eager_updates += 1
        carried = [*inputs, *tensors_in((self.state, self.total))]
        if any(type(t) not in (Tensor, nn.Parameter) or t.layout != torch.strided for t in carried):
            self._give_up("gets a tensor that is sparse or of a subclass")
        elif any(tensor.device != self._device for tensor in carried):
            self._give_up("has tensors on several devices")
        elif list(map(torch_compat.tensor_version, inputs)) != versions:
            self._give_up("writes to its input")
        elif self._eager_updates > 1 and _layout(self.state) != layout:  # the start may differ
            self._give_up("changes the shape or the dtype of its state")

    def _give_up(self, obstacle: str) -> None:
        self._kept.has_given_up = True
        self._kept.stages.clear()
        self._stages.clear()
        warnings.warn(
            f"running without a CUDA graph, since the step or the head {obstacle}; "
            "cuda_graph=False turns graphs and this warning off",
            FallbackWarning,
            stacklevel=2,
        )

    def _carried(self, average: bool) -> tuple[Any, ...]:
        return (self.state, self.total, self.last) if average else (self.state,)

    def _find_stage(self, average: bool) -> _Stage:
        """Return the stage for these shapes. All that its graphs have fixed is in its key."""
        model = self._model
        tensors = (self._steps.inputs, self._carried(average))
        weights = [*model.parameters(), *model.buffers()]
        key = (
            _layout(tensors),
            self._steps.noise,
            model_identity(model, weights=False),
            tuple((id(module), module.training) for module in model.modules()),
            tuple(w.data_ptr() if w.layout == torch.strided else id(w) for w in weights),
            _layout(weights),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled(self._device.type),
            torch.get_autocast_dtype(self._device.type),
            repr(torch_settings()),
        )
        stages = self._kept.stages
        if key not in stages:
            depth = torch.zeros((), dtype=torch.int64, device=self._device)
            inputs, carried = copy_state(tensors)
            stages[key] = _Stage(GraphCache(self._device, "the step"), inputs, carried, depth)
        stages.move_to_end(key)
        if len(stages) > MOST_SHAPES:
            stages.popitem(last=False)
        return stages[key]

    def _replay(self, stage: _Stage, steps: int, average: bool) -> None:
        if stage.user is not self._token:
            _copy(stage.inputs, self._steps.inputs)
            stage.user = self._token
        _copy(stage.carried, self._carried(average))
        if self._steps.noise:
            stage.depth.fill_(self.depth)

        def written() -> list[Tensor]:
            return [*tensors_in(stage.carried), stage.depth, *self._model.buffers()]

        for count in [UNROLLED] * (steps // UNROLLED) + [1] * (steps % UNROLLED):
            stage.graphs.run(count, partial(self._take_staged, stage, count), written)
        self.depth += steps
        self.state, *sums = copy_state(stage.carried)
        if average:
            self.total, self.last = sums

    def _take_staged(self, stage: _Stage, count: int) -> None:
        """Take `count` updates on the stage's tensors. This is what a graph captures."""
        state, *sums = stage.carried
        for _ in range(count):
            state = self._steps.step(state, stage.inputs, stage.depth)
            if self._steps.noise:
                stage.depth += 1
            if sums:
                sums[1] = self._steps.observe(state, stage.inputs)
                self._add(sums[0], sums[1])
        _copy(stage.carried, (state, *sums))


def _layout(tree: Any) -> tuple[Any, ...]:
    """Return all about a tree but its tensors' values."""
    described = map_tensors(lambda t: f"{t.shape} {t.dtype} {t.device}", tree)
    return tuple((path, repr(leaf)) for path, leaf in named_leaves(described).items())


def _copy(targets: Any, sources: Any) -> None:
    """Copy each tensor of one tree into that of another, in one launch."""
    by_path = named_leaves(sources)
    pairs = [
        (target, by_path[path].detach())
        for path, target in named_leaves(targets).items()
        if isinstance(target, Tensor) and target is not by_path[path]
    ]
    if not pairs:
        return
    # A step may hand back one part of its argument in the place of another.
    held = {target.untyped_storage().data_ptr() for target, _ in pairs}
    values = [s.clone() if s.untyped_storage().data_ptr() in held else s for _, s in pairs]
    torch_compat.foreach_copy_([target for target, _ in pairs], values)
