"""ImR: the drop-in module around anyone's step and head."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from imr_fast.core import closures, torch_compat
from imr_fast.core.loop import Loop, PlainLoop
from imr_fast.core.model import Dynamics, ModelInfo, Role, Trainable, caches_of
from imr_fast.core.noise import Noise, OwnDraws
from imr_fast.core.tensors import (
    State,
    by_example,
    map_tensors,
    named_leaves,
    per_example,
    tensors_in,
)
from imr_fast.engine.cuda_graphs import GraphedLoop, Steps
from imr_fast.engine.observables import takes_input
from imr_fast.engine.rollout import Output, check_depths, rollout
from imr_fast.errors import InputError, check_count
from imr_fast.kernels import graphs, select
from imr_fast.kernels.common import adder, normal

GRAD_STEPS = 4  # the default, which a smaller depth cuts short


class OwningModule(torch_compat.ConvertibleModule):
    """A module that owns all that its functions close over, as core/closures.py finds it.

    Those layers, parameters and plain tensors are in `parameters()` and `state_dict()`, follow
    `to()` and `eval()`, and are copied by copy.deepcopy. A subclass calls `closures.adopt` at the
    end of its constructor.
    """

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(_before_loading)
        self.register_load_state_dict_post_hook(_after_loading)

    def _catch_up(self) -> None:
        """Follow variables that were assigned after construction."""
        if not torch.compiler.is_compiling():
            closures.catch_up(self)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        self._catch_up()
        return super().named_children()

    def named_modules(self, *arguments: Any, **options: Any) -> Any:
        self._catch_up()
        return super().named_modules(*arguments, **options)

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        closures.adopt(self)
        return super().state_dict(*arguments, **options)

    def convert(self, convert_tensors: Callable[[], object]) -> None:
        caches_of(self)  # while its last call can still be repeated
        closures.adopt(self)
        convert_tensors()
        closures.rejoin(self)

    def __repr__(self) -> str:
        self._catch_up()
        return super().__repr__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        caches_of(self)  # a copy could not tell
        closures.adopt(self)
        copier = closures.CodeCopier(self, memo)
        twin = object.__new__(memo.get(id(type(self)), type(self)))
        memo[id(self)] = twin
        copier.fill()
        vars(twin).update(copy.deepcopy(super().__getstate__(), memo))
        return copier.finish(twin)

    def __getstate__(self) -> dict[str, Any]:
        caches_of(self)
        for name in sorted(closures.owned_by(self).global_weights):
            raise InputError(
                "the module cannot be pickled, since its code would go on using the global "
                f"variable behind {name}; use imr_fast.save or state_dict()"
            )
        return super().__getstate__()


def _before_loading(module: nn.Module, *_: Any) -> None:
    closures.adopt(module)


def _after_loading(module: nn.Module, *_: Any) -> None:
    closures.rejoin(module)


class ImR(OwningModule, Trainable):
    """Runs a step to a depth, and averages a head over the states on the way.

    x and the state are tensors, or tuples, lists, dicts and dataclasses of them. Each part may be a
    module or any other callable. The ImR owns all layers, parameters and plain tensors that its
    parts use, as if they were its attributes: a function `step` that closes over `layer` gives it
    the child `step_layer`.

    Args:
        step: step(state, x) returns the next state.
        head: head(state) or head(state, x) returns the logits.
        depth: The number of recurrent updates in a call, the paper's L.
        grad_steps: The last updates that carry gradient, the paper's K. A call takes at most its
            depth. None builds no graph.
        burn_in: The first updates, which the mean leaves out.
        start: start(x) returns the state for calls that give none.
        lean: Recompute activations in the backward pass. False keeps them, which is faster.
        encode: encode(x) runs once a rollout, with gradient. The other parts, apart from `mask`,
            get its result in place of x.
        halt: halt(state) or halt(state, x) returns (batch,) logits. Their mean is `halt_logit`.
        mask: mask(x) returns (batch, length) bool, false at padding. Sequences of different
            lengths may then share a batch, and padding counts in no residual or exponent.
        cuda_graph: On a GPU, replay the steps without gradient, and whole training updates, as
            CUDA graphs. A graph runs no Python, so the parts must have no side effects.
    """

    def __init__(
        self,
        step: Callable[[State, Any], State],
        head: Callable[..., Tensor],
        *,
        depth: int = 36,
        grad_steps: int | None = GRAD_STEPS,
        burn_in: int = 0,
        start: Callable[[Any], State] | None = None,
        lean: bool = True,
        encode: Callable[[Any], Any] | None = None,
        halt: Callable[..., Tensor] | None = None,
        mask: Callable[[Any], Tensor] | None = None,
        cuda_graph: bool = False,
    ) -> None:
        super().__init__()
        if not (callable(step) and callable(head)):
            raise InputError("step and head must be modules or other callables")
        for name, part in {"start": start, "encode": encode, "halt": halt, "mask": mask}.items():
            if part is not None and not callable(part):
                raise InputError(f"{name} must be a module or another callable")
        check_depths(depth, burn_in, None)
        if grad_steps is not None:
            check_count(f"grad_steps (for depth {depth})", grad_steps, 0, max(depth, GRAD_STEPS))
        self.step = step
        self.head = head
        self.start = start
        self.encode = encode
        self.halt = halt
        self.padding_mask = mask  # a subclass may well have a `mask` of its own
        self.depth = depth
        self.grad_steps = grad_steps
        self.burn_in = burn_in
        self.lean = lean
        self.cuda_graph = cuda_graph
        closures.adopt(self)

    def __setattr__(self, name: str, value: Any) -> None:
        owned = closures.owned_by(self)
        if name in closures.PARTS and owned.at_first_call is not None:
            caches_of(self)
            owned.at_first_call = None  # a new part brings tensors that are no caches
        super().__setattr__(name, value)

    @property
    def model_info(self) -> ModelInfo:
        """What the trainer and the evaluator may know about it."""
        return ModelInfo(
            title=type(self).__name__,
            takes_padding=self.padding_mask is not None,
            depth=self.depth,
            grad_steps=self._grad_steps_at(self.depth),
            burn_in=self.burn_in,
            has_compute_in=hasattr(self, "compute_in"),
            has_confidence=hasattr(self, "confidence"),
            cuda_graph=self.cuda_graph,
        )

    def _grad_steps_at(self, depth: object) -> int | None:
        if self.grad_steps is None or not isinstance(depth, int):
            return self.grad_steps
        return min(self.grad_steps, depth)

    def forward(self, x: Any, state: State | None = None, **options: Any) -> Output:
        """Run a rollout from `state`, or else from the module's `start`.

        Any option of `rollout` can be given, and overrides the module's own for this call.
        """
        depth = options.get("depth", self.depth)
        own = {
            "depth": depth,
            "grad_steps": self._grad_steps_at(depth),
            "burn_in": self.burn_in,
            "lean": self.lean,
        }
        return rollout(self, x, state=state, **(own | options))

    def bind(self, x: Any, noise: Noise, backend: str) -> Dynamics:
        if not torch.compiler.is_compiling():
            closures.catch_up(self)
            closures.check_joined(self)
        return _ImRDynamics(self, x, noise, backend)

    def parameter_roles(self) -> Mapping[Role, Iterable[Tensor]]:
        head = closures.find(nn.Parameter, self.head)
        return {"head": head, "block": closures.find(nn.Parameter, self.step)}

    def extra_repr(self) -> str:
        return f"depth={self.depth}, grad_steps={self.grad_steps}, burn_in={self.burn_in}"


class _ImRDynamics(Dynamics):
    """An ImR's parts, bound to one batch."""

    def __init__(self, module: ImR, x: Any, noise: Noise, backend: str) -> None:
        self.backend = backend
        self.encoded = x  # until `start` has encoded it
        self._module = module
        self._noise = noise
        self._encode = module.encode
        self._step = module.step
        self._head = module.head
        self._halt = module.halt
        self._head_takes_input = takes_input(module.head)
        self._halt_takes_input = module.halt is not None and takes_input(module.halt)
        self._may_replay = module.cuda_graph
        self._depth = 0  # before the newest update
        if module.padding_mask is not None:
            self.mask = mask = module.padding_mask(x)
            if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.dim() < 2:
                raise InputError("mask must return a bool tensor of shape (batch, length)")

        # The seeds always decide a random start. They decide the other parts' draws in eval mode
        # alone: in train mode those are dropout's, and BatchNorm needs the whole batch.
        inputs = tensors_in(x)
        self._draws = OwnDraws(noise, inputs[0].device if inputs else torch.device("cpu"))
        if not module.training:
            self._draws.cover("encode", "step")
            if not torch.is_grad_enabled():  # recomputation would not know a head's depth
                self._draws.cover("head", "halt")
        self._draws.cover("start")

    @property
    def draws(self) -> bool:  # type: ignore[override]
        return self._draws.depend_on_depth

    def compile_with(self, wrap: Callable[[Any], Any]) -> None:
        self._may_replay = False  # the caller's compiler may make graphs of its own
        self._step = wrap(self._step)
        self._head = wrap(self._head)
        if self._encode is not None:
            self._encode = wrap(self._encode)
        if self._halt is not None:
            self._halt = wrap(self._halt)

    def start(self, state: State | None) -> State:
        module = self._module
        if self._encode is not None:
            self.encoded = self._draws.seeded("encode", self._encode)(self.encoded)
            self._encode = None
        if state is None:
            if module.start is None:
                raise InputError("no starting state: call module(x, state), or give ImR a `start`")
            state = self._draws.seeded("start", module.start)(self.encoded)
        parts = tensors_in(state)
        if not parts or len(parts) != len(_kinds_in(state)):
            raise InputError(
                "the state must be a tensor or a tuple, dict or dataclass of tensors; "
                f"it holds {_kinds_in(state)}"
            )
        self._part_count = len(parts)
        self.backend = select.choose("module", self.backend, parts[0]).backend
        self._draws.normal = functools.partial(normal, backend=self.backend)
        if torch.is_grad_enabled():
            self._find_what_is_recomputed()
        return state

    def _find_what_is_recomputed(self) -> None:
        parts = (self._module.step, self._module.head, self._module.halt)
        reached = [found.thing for found in closures.walk({"": parts}, enter_modules=False)]
        self.modules = [thing for thing in reached if isinstance(thing, nn.Module)]
        self.reads = [
            *(weight for module in self.modules for weight in module.parameters()),
            *(thing for thing in reached if isinstance(thing, Tensor)),
            *tensors_in(self.encoded),
        ]

    def substep(self, state: State, index: int) -> State:
        self._depth = index
        if torch.is_grad_enabled():
            # A step may write to its argument, which the caller or recomputation still needs.
            state = map_tensors(Tensor.clone, state)
        state = self._draws.seeded("step", self._step, index)(state, self.encoded)
        if not self._part_count == len(tensors_in(state)) == len(_kinds_in(state)):
            raise InputError(
                f"step must return a state like the one it is given, {self._part_count} "
                f"tensor(s); it returned {_kinds_in(state) or None}"
            )
        return self._with_noise(state, self._noise, index)

    def _with_noise(self, state: State, noise: Noise, depth: Any) -> State:
        """Add the noise of the update after `depth` others. In a graph, `depth` is a tensor."""
        if not noise.scale:
            return state
        places = iter(range(self._part_count))

        def noisy(part: Tensor) -> Tensor:
            place = next(places)
            if not (part.is_floating_point() or part.is_complex()):
                return part
            return noise.add_to(part, depth * self._part_count + place, normal=normal)

        return map_tensors(noisy, state)

    def observe(self, state: State) -> Tensor:
        return self._observe(state, self.encoded)

    def _observe(self, state: State, encoded: Any) -> Tensor:
        arguments = (state, encoded) if self._head_takes_input else (state,)
        logits = self._draws.seeded("head", self._head, self._depth)(*arguments)
        if not isinstance(logits, Tensor):
            raise InputError(f"head must return one tensor, not a {type(logits).__name__}")
        if self._halt is None:
            return logits
        arguments = (state, encoded) if self._halt_takes_input else (state,)
        halt = self._draws.seeded("halt", self._halt, self._depth)(*arguments)
        if not isinstance(halt, Tensor) or halt.shape not in ((len(logits),), (len(logits), 1)):
            found = tuple(halt.shape) if isinstance(halt, Tensor) else type(halt).__name__
            raise InputError(f"halt must return one logit for each example, not {found}")
        # It rides in a further column, so that one sum serves both.
        logits = logits.unsqueeze(1)
        column = per_example(halt.flatten(), logits).expand(*logits.shape[:-1], 1)
        return torch.cat([logits, column], -1)

    def readout(self, mean: Tensor) -> tuple[Tensor, Tensor | None]:
        if self._halt is None:
            return mean, None
        return mean[..., :-1].squeeze(1).contiguous(), by_example(mean)[:, -1].contiguous()

    def loop(self, state: State) -> Loop:
        parts = tensors_in(state)
        add = adder(self.backend)
        is_small = sum(part.numel() for part in parts) <= graphs.MOST_VALUES
        if not (self._may_replay and is_small and graphs.allowed(parts[0].device)):
            return PlainLoop(self.substep, self.observe, state, add)
        scale = self._noise.scale

        def step(state: State, inputs: tuple[Any, Tensor | None], depth: Tensor) -> State:
            encoded, seeds = inputs
            return self._with_noise(self._step(state, encoded), Noise(scale, seeds=seeds), depth)

        def observe(state: State, inputs: tuple[Any, Tensor | None]) -> Tensor:
            return self._observe(state, inputs[0])

        inputs = (self.encoded, self._noise.seeds(parts[0]) if scale else None)
        return GraphedLoop(self._module, self, Steps(step, observe, inputs, scale), state, add)


def _kinds_in(state: State) -> list[str]:
    return [type(leaf).__name__ for leaf in named_leaves(state).values() if leaf is not None]
