"""ImR: the drop-in module around anyone's step and head."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from imr_fast.engine.output import Output
from imr_fast.engine.reasoner import Dynamics
from imr_fast.engine.rollout import check_depths, rollout
from imr_fast.errors import InputError
from imr_fast.kernels import backends
from imr_fast.kernels.loop import State
from imr_fast.kernels.noise import Noise


class ImR(nn.Module):
    """Runs `step(state, x) -> state` to a depth, and averages `head(state) -> logits`.

    The state is a tensor or a tuple of them. `step` and `head` may be modules, which are
    registered, or any other callables. `start(x) -> state` serves calls that give no state.
    """

    noise = 0.0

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
    ) -> None:
        super().__init__()
        if not (callable(step) and callable(head)):
            raise InputError("step and head must be modules or other callables")
        # The default of 4 must not get in the way of a depth under 4.
        check_depths(depth, burn_in, None if grad_steps == 4 else grad_steps)
        self.step, self.head, self.start = step, head, start
        self.depth, self.grad_steps, self.burn_in, self.lean = depth, grad_steps, burn_in, lean

    def forward(self, x: Any, state: State | None = None, **options: Any) -> Output:
        """Any option of `rollout` can be given, and overrides the module's for this call."""
        depth, grad_steps = options.get("depth", self.depth), self.grad_steps
        if grad_steps is not None and isinstance(depth, int):
            grad_steps = min(grad_steps, depth)
        own = {"depth": depth, "grad_steps": grad_steps, "burn_in": self.burn_in, "lean": self.lean}
        return rollout(self, x, state=state, **(own | options))

    def bind(self, x: Any, noise: Noise, backend: str) -> Dynamics:
        return _Wrapped(self, x, noise, backend)

    def predict(self, logits: Tensor, x: Any) -> Tensor:
        return logits.argmax(-1)

    def extra_repr(self) -> str:
        return f"depth={self.depth}, grad_steps={self.grad_steps}, burn_in={self.burn_in}"


def _modules_behind(function: object) -> list[nn.Module]:
    """The modules that a callable is, is a method of, or names."""
    if isinstance(function, nn.Module):
        return [function]
    held: list[object] = []
    if isinstance(function, functools.partial):
        held = [*_modules_behind(function.func), *function.args, *function.keywords.values()]
    elif inspect.ismethod(function):
        held = [function.__self__]
    elif inspect.isfunction(function):
        names = inspect.getclosurevars(function)
        held = [*names.nonlocals.values(), *names.globals.values(), *(function.__defaults__ or ())]
    return [item for item in tree_leaves(held) if isinstance(item, nn.Module)]


class _Wrapped(Dynamics):
    def __init__(self, module: ImR, x: Any, noise: Noise, backend: str) -> None:
        self._module, self._x, self._noise = module, x, noise
        self._step, self._head = module.step, module.head
        self.backend = backend

    def compile_with(self, wrap: Callable[[Any], Any]) -> None:
        step, head = self._step, self._head
        self._step, self._head = wrap(step), wrap(head)

    def start(self, state: State | None) -> State:
        if state is None:
            if self._module.start is None:
                raise InputError("no starting state: call module(x, state), or give ImR a `start`")
            state = self._module.start(self._x)
        parts = tree_leaves(state)
        if not parts or not all(isinstance(part, Tensor) for part in parts):
            raise InputError("the state must be a tensor or a tuple of tensors")
        self._parts = len(parts)
        self.backend = backends.choose("module", self.backend, parts[0])
        self.modules = _modules_behind(self._module.step) + _modules_behind(self._module.head)
        return state

    def substep(self, state: State, index: int) -> State:
        if torch.is_grad_enabled():
            # A step may write to its argument, which the caller or recomputation still needs.
            state = tree_map_only(Tensor, Tensor.clone, state)
        parts, layout = tree_flatten(self._step(state, self._x))
        if len(parts) != self._parts or not all(isinstance(p, Tensor) for p in parts):
            raise InputError(
                f"step must return a state like the one it is given, {self._parts} tensor(s); "
                f"it returned {[type(part).__name__ for part in parts]}"
            )
        if self._noise.scale:
            parts = [
                self._noise.add_to(part, index * len(parts) + i)
                if part.is_floating_point()
                else part
                for i, part in enumerate(parts)
            ]
        return tree_unflatten(parts, layout)

    def observe(self, state: State) -> Tensor:
        logits = self._head(state)
        if not isinstance(logits, Tensor):
            raise InputError(f"head must return one tensor, not a {type(logits).__name__}")
        return logits
