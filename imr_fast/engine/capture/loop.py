"""Anyone's steps without gradient, replayed as CUDA graphs where that is right."""

import collections
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from imr_fast.core import trees
from imr_fast.core.devices import is_transformed
from imr_fast.core.loop import PlainLoop
from imr_fast.core.state import State, copy_state
from imr_fast.engine.capture.checked import Graphs, Work, rehearse
from imr_fast.kernels import graphs
from imr_fast.kernels.backends import FallbackWarning
from imr_fast.kernels.check import settings

UNROLLED = 8  # steps in one graph, which spreads the cost of its launch and of copying the state
WORTH = 64  # steps with one shape, over all calls, that repay a capture
SHAPES = 8  # whose graphs a model keeps


@dataclass(frozen=True)
class System:
    """`inputs` are all the tensors of one batch that `step(state, inputs, depth)` reads."""

    step: Callable[[State, Any, Any], State]
    observe: Callable[[State], Tensor]
    inputs: Any
    reads_depth: bool
    roots: Mapping[str, Any]
    modules: Sequence[nn.Module]


@dataclass
class _Stage:
    """A graph reads fixed addresses, so a loop copies its tensors here and back."""

    graphs: Graphs
    steps: int = 0
    inputs: Any = None
    carried: Any = None  # the state, the running sum and its last term
    depth: Any = None
    user: object = None  # stands for the loop whose inputs are here
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass
class _Known:
    stages: collections.OrderedDict[Hashable, _Stage] = field(
        default_factory=collections.OrderedDict
    )
    has_warned: bool = False


# Nothing in a value leads back to its model, so the graphs are freed with it.
_known: weakref.WeakKeyDictionary[nn.Module, _Known] = weakref.WeakKeyDictionary()


def _is_unobserved() -> bool:
    """Autograd in either direction, torch.func and dispatch modes must all see every operator."""
    is_dual = forward_ad._current_level >= 0 or is_transformed()
    return not (torch.is_grad_enabled() or is_dual or torch._C._len_torch_dispatch_stack())


def _layout(tree: Any) -> tuple[Any, ...]:
    leaves = trees.named_leaves(tree).items()
    return tuple(
        (path, leaf.shape, leaf.dtype, leaf.device)
        if isinstance(leaf, Tensor)
        else (path, repr(leaf))
        for path, leaf in leaves
    )


def _copy(targets: Any, sources: Any) -> None:
    named = trees.named_leaves(sources)
    pairs = [(t, named[p]) for p, t in trees.named_leaves(targets).items() if isinstance(t, Tensor)]
    pairs = [(target, source) for target, source in pairs if target is not source]
    # A step may hand back one part of its argument in the place of another.
    held = {target.untyped_storage().data_ptr() for target, _ in pairs}
    fresh = [s.clone() if s.untyped_storage().data_ptr() in held else s for _, s in pairs]
    if pairs:
        torch._foreach_copy_([target for target, _ in pairs], fresh)


class GraphedLoop(PlainLoop):
    """Its first steps are eager. They show whether a graph is right, and which one."""

    def __init__(
        self, owner: nn.Module, system: System, state: State, add: Callable[..., object]
    ) -> None:
        super().__init__(
            lambda s, at: system.step(s, system.inputs, at), system.observe, state, add
        )
        self._system, self._device = system, trees.tensors(state)[0].device
        self._known, self._token = _known.setdefault(owner, _Known()), object()
        self._stages: dict[bool, _Stage | None] = {}  # by whether the steps are averaged
        self._is_resumed = False

    def resume(self, total: Tensor | None, last: Tensor | None, depth: int = 0) -> None:
        super().resume(total, last, depth)
        self._is_resumed = total is not None

    def advance(self, steps: int, *, average: bool = True) -> None:
        usable = steps and graphs.allowed(self._device) and _is_unobserved()
        is_long = self._is_resumed or self.depth + steps >= 2 * UNROLLED
        if usable and is_long and average not in self._stages:
            if steps < 2 and (not self.depth or (average and self.total is None)):
                return super().advance(steps, average=average)
            steps -= self._find_stage(steps, average)
        stage = self._stages.get(average) if usable else None
        if stage is not None:
            stage.steps += steps
        if stage is None or stage.steps < WORTH or not stage.lock.acquire(blocking=False):
            return super().advance(steps, average=average)
        try:
            self._replay(stage, steps, average)
        finally:
            stage.lock.release()
        if stage.graphs.obstacle:
            self._give_up(average, stage.graphs.obstacle)

    def _find_stage(self, steps: int, average: bool) -> int:
        """Returns the steps that this took. The first of two fills any caches."""
        system = self._system
        super().advance(min(1, steps - 1), average=average)
        inputs, before = trees.tensors(system.inputs), _layout(self.state)
        versions = [not part.is_inference() and part._version for part in inputs]
        own = [*inputs, *trees.tensors((self.state, self.total))]
        if not all(type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided for t in own):
            self._give_up(average, "gets a tensor that is sparse or of a subclass")
            return min(1, steps - 1)
        depth = torch.full((), self.depth, device=self._device)  # a number would differ
        work = Work(partial(self._take_step, depth, average), system.roots, ())
        trace, facts = rehearse(work, self._device, [*own, depth])

        obstacle = trace.obstacle
        if _layout(self.state) != before:
            obstacle = "changes the shape or the dtype of its state"
        elif versions != [not part.is_inference() and part._version for part in inputs]:
            obstacle = "writes to its input"
        elif any(part.device != self._device for part in own):
            obstacle = "has tensors on several devices"
        if obstacle:
            self._give_up(average, obstacle)
        else:
            self._stages[average] = self._stage_for(trace.calls, facts, average)
        return min(2, steps)

    def _stage_for(self, calls: list[Any], facts: dict[str, Any], average: bool) -> _Stage:
        """Whatever a graph has fixed is in its key, so a change gets a new one."""
        modes = (torch.is_inference_mode_enabled(), settings.read())
        layout = _layout((self._system.inputs, self._carried(average)))
        key = (tuple(calls), tuple(facts.items()), layout, repr(modes))
        stages = self._known.stages
        stage = stages.pop(key, None) or _Stage(Graphs(self._device, "the step"))
        stages[key] = stage
        if len(stages) > SHAPES:
            stages.popitem(last=False)
        return stage

    def _give_up(self, average: bool, obstacle: str) -> None:
        self._stages[average] = None
        if not self._known.has_warned:
            self._known.has_warned = True
            warnings.warn(
                f"running without a CUDA graph, since the step or the head {obstacle}; "
                "ImR(cuda_graph=False) turns graphs and this warning off",
                FallbackWarning,
                stacklevel=2,
            )

    def _carried(self, average: bool) -> tuple[Any, ...]:
        return (self.state, self.total, self.last) if average else (self.state,)

    def _replay(self, stage: _Stage, steps: int, average: bool) -> None:
        system, carried = self._system, self._carried(average)
        if stage.carried is None:
            stage.inputs, stage.carried = copy_state((system.inputs, carried))
            stage.depth = torch.zeros((), dtype=torch.int64, device=self._device)
        if stage.user is not self._token:
            staged = stage.inputs
            stage.inputs = trees.map_tensors(lambda new, old: old.copy_(new), system.inputs, staged)
        stage.user = self._token
        _copy(stage.carried, carried)
        if system.reads_depth:
            stage.depth.fill_(self.depth)
        for count, times in zip((UNROLLED, 1), divmod(steps, UNROLLED), strict=True):
            run, results = partial(self._steps, stage, count), trees.tensors(stage.carried)
            work = Work(run, system.roots, system.modules, results)
            for _ in range(times):
                stage.graphs.run(count, work)
        self.depth += steps
        self.state, *sums = copy_state(stage.carried)
        self.total, self.last = sums or (self.total, self.last)

    def _steps(self, stage: _Stage, count: int) -> None:
        system, (state, *sums) = self._system, stage.carried
        for _ in range(count):
            state = system.step(state, stage.inputs, stage.depth)
            if system.reads_depth:
                stage.depth += 1
            if sums:
                sums[1] = system.observe(state)
                self._add(sums[0], sums[1])
        _copy(stage.carried, (state, *sums))
