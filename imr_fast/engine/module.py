"""ImR: the drop-in module around anyone's step and head."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from imr_fast.core import trees
from imr_fast.core.dynamics import Dynamics
from imr_fast.core.loop import Loop, PlainLoop
from imr_fast.core.noise import Noise
from imr_fast.core.reasoner import Role, Trainable, weights_beside
from imr_fast.core.state import State, by_example, per_example
from imr_fast.engine import closures
from imr_fast.engine.capture.loop import GraphedLoop, System
from imr_fast.engine.output import Output
from imr_fast.engine.rollout import check_depths, rollout
from imr_fast.engine.starting import seeded_start
from imr_fast.errors import InputError
from imr_fast.kernels import backends, graphs
from imr_fast.kernels.noise import normal
from imr_fast.kernels.sums import adder

_PARTS = ("encode", "start", "step", "head", "halt")


class ImR(Trainable):
    """Runs `step(state, x) -> state` to a depth, and averages `head(state) -> logits`.

    x and the state are tensors or pytrees of them, dataclasses included. Each part may be a module,
    which is registered, or any other callable.

    Args:
        start: start(x) -> state serves calls that give no state.
        encode: encode(x) runs once a rollout, with gradient. `start` and `step` get its result.
        halt: halt(state) -> (batch,) is averaged like the head, and gives `halt_logit`.
        cuda_graph: On a GPU, replay the steps without gradient, and whole training updates.
    """

    cuda_graph = True  # for release 1's pickles

    def __init__(
        self,
        step: Callable[[State, Any], State],
        head: Callable[[State], Tensor],
        *,
        depth: int = 36,
        grad_steps: int | None = 4,
        burn_in: int = 0,
        start: Callable[[Any], State] | None = None,
        lean: bool = True,
        encode: Callable[[Any], Any] | None = None,
        halt: Callable[[State], Tensor] | None = None,
        cuda_graph: bool = True,
    ) -> None:
        super().__init__()
        if not (callable(step) and callable(head)):
            raise InputError("step and head must be modules or other callables")
        for name, part in (("encode", encode), ("halt", halt)):
            if part is not None and not callable(part):
                raise InputError(f"{name} must be a module or another callable")
        # The default of 4 must not get in the way of a depth under 4.
        check_depths(depth, burn_in, None if grad_steps == 4 else grad_steps)
        self.step, self.head, self.start, self.encode, self.halt = step, head, start, encode, halt
        self.depth, self.grad_steps, self.burn_in, self.lean = depth, grad_steps, burn_in, lean
        self.cuda_graph = cuda_graph

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 1's pickles have neither of these two."""
        absent = [name for name in ("encode", "halt") if name not in state["_modules"]]
        super().__setstate__(dict.fromkeys(absent) | state)

    def forward(self, x: Any, state: State | None = None, **options: Any) -> Output:
        """Any option of `rollout` can be given, and overrides the module's for this call."""
        depth, grad_steps = options.get("depth", self.depth), self.grad_steps
        if grad_steps is not None and isinstance(depth, int):
            grad_steps = min(grad_steps, depth)
        own = {"depth": depth, "grad_steps": grad_steps, "burn_in": self.burn_in, "lean": self.lean}
        return rollout(self, x, state=state, **(own | options))

    def bind(self, x: Any, noise: Noise, backend: str) -> Dynamics:
        return _Wrapped(self, x, noise, backend)

    def parameter_roles(self) -> Mapping[Role, Iterable[Tensor]]:
        head, block = map(closures.parameters_behind, (self.head, self.step))
        return {"head": head, "block": block}

    def _beside_head(self) -> tuple[object, dict[str, Tensor]]:
        """Between two modules of one factory, all that decides the trajectory."""
        others = (getattr(self, part) for part in ("encode", "start", "step"))
        tied = {weight for part in others for weight in closures.parameters_behind(part)}
        return None, weights_beside(self, set(self.parameter_roles()["head"]) - tied)

    def _adopt_closures(self) -> None:
        """Register what the parts close over, so that it is trained and saved."""
        for part in _PARTS:
            for name, item in closures.held_by(getattr(self, part)).items():
                is_owner = isinstance(item, nn.Module) and self in item.modules()
                if not is_owner and item not in {*self.modules(), *self.parameters()}:
                    setattr(self, f"{part}_{name}", item)

    def extra_repr(self) -> str:
        return f"depth={self.depth}, grad_steps={self.grad_steps}, burn_in={self.burn_in}"


def _kinds(state: State) -> list[str]:
    return [type(leaf).__name__ for leaf in trees.named_leaves(state).values()]


class _Wrapped(Dynamics):
    def __init__(self, module: ImR, x: Any, noise: Noise, backend: str) -> None:
        self._module, self._x, self._noise = module, x, noise
        self._encode, self._step = module.encode, module.step
        self._head, self._halt = module.head, module.halt
        self.backend, self._may_replay = backend, module.cuda_graph

    def compile_with(self, wrap: Callable[[Any], Any]) -> None:
        self._may_replay = False  # the caller's compiler may make graphs of its own
        self._step, self._head = wrap(self._step), wrap(self._head)
        self._encode, self._halt = (f if f is None else wrap(f) for f in (self._encode, self._halt))

    def start(self, state: State | None) -> State:
        module = self._module
        if self._encode is not None:
            self._x, self._encode = self._encode(self._x), None
        if state is None:
            if module.start is None:
                raise InputError("no starting state: call module(x, state), or give ImR a `start`")
            state = seeded_start(module.start, self._x, self._noise)
        parts = [leaf for leaf in trees.named_leaves(state).values() if leaf is not None]
        if not parts or not all(isinstance(part, Tensor) for part in parts):
            raise InputError(
                "the state must be a tensor or a tuple, dict or dataclass of tensors; "
                f"it holds {_kinds(state)}"
            )
        self._parts = len(parts)
        self.backend = backends.choose("module", self.backend, parts[0])
        self.modules = closures.modules_behind(module.step, module.head, module.halt)
        if torch.is_grad_enabled():
            recomputed = (module.step, module.head, module.halt)
            weights = [w for part in recomputed for w in closures.parameters_behind(part)]
            self._reads = [*weights, *trees.tensors(self._x)]
        return state

    def substep(self, state: State, index: int) -> State:
        return self._apply(state, (self._x, self._noise), index)

    def _apply(self, state: State, inputs: tuple[Any, Noise], index: Any) -> State:
        """In a graph, `index` is a tensor."""
        x, noise = inputs
        if torch.is_grad_enabled():
            # A step may write to its argument, which the caller or recomputation still needs.
            state = trees.map_tensors(Tensor.clone, state)
        state = self._step(state, x)
        parts = [leaf for leaf in trees.named_leaves(state).values() if leaf is not None]
        if len(parts) != self._parts or not all(isinstance(part, Tensor) for part in parts):
            raise InputError(
                f"step must return a state like the one it is given, {self._parts} tensor(s); "
                f"it returned {_kinds(state)}"
            )
        if not noise.scale:
            return state
        streams = (index * len(parts) + place for place in range(len(parts)))

        def noisy(part: Tensor) -> Tensor:
            stream = next(streams)
            if not part.is_floating_point():
                return part
            return noise.add_to(part, stream, normal=normal)

        return trees.map_tensors(noisy, state)

    def observe(self, state: State) -> Tensor:
        logits = self._head(state)
        if not isinstance(logits, Tensor):
            raise InputError(f"head must return one tensor, not a {type(logits).__name__}")
        if self._halt is None:
            return logits
        halt = self._halt(state)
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
        parts, add, scale = trees.tensors(state), adder(self.backend), self._noise.scale
        is_small = sum(part.numel() for part in parts) <= graphs.MOST_VALUES
        if not (self._may_replay and is_small and graphs.allowed(parts[0].device)):
            return PlainLoop(self.step, self.observe, state, add)

        def step(state: State, inputs: tuple[Any, Tensor | None], index: Any) -> State:
            return self._apply(state, (inputs[0], Noise(scale, seeds=inputs[1])), index)

        inputs = self._x, self._noise.seeds(parts[0]) if scale else None
        roots = {"step": self._step, "head": self._head, "halt": self._halt}
        roots["x"] = trees.map_tensors(lambda _: None, self._x)
        system = System(step, self.observe, inputs, bool(scale), roots, self.modules or ())
        return GraphedLoop(self._module, system, state, add)
