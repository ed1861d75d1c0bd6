"""What a model gives the engine."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from imr_fast.kernels.loop import Loop, PlainLoop, State
from imr_fast.kernels.noise import Noise


class Dynamics(abc.ABC):
    """The map f_x of eq. 1 for one batch x, with its head. It holds what is constant over depth."""

    backend = "reference"
    _plan = ""  # a built-in model's choice for each operation; `bind` takes it as a backend
    substeps = 1  # the units of recomputation in one recurrent update
    observe_has_weights = True  # False where all of the head is in `readout`
    # None promises that the steps have no side effects. Otherwise recomputation restores the
    # random and autocast state, and the buffers of these modules.
    modules: Sequence[nn.Module] | None = ()

    @abc.abstractmethod
    def start(self, state: State | None) -> State:
        """The caller's state, checked; or for None a starting state of the model's own."""

    @abc.abstractmethod
    def substep(self, state: State, index: int) -> State:
        """The next state. `index` counts the sub-steps since the start."""

    @abc.abstractmethod
    def observe(self, state: State) -> Tensor:
        """The quantity to average."""

    def readout(self, mean: Tensor) -> tuple[Tensor, Tensor | None]:
        """The logits and the halting logit, as affine functions of an observation."""
        return mean, None

    def watched(self, state: State) -> Tensor:
        """The tensor whose residual (eq. 23) is measured."""
        return tree_leaves(state)[0]

    def step(self, state: State, depth: int) -> State:
        for index in range(depth * self.substeps, (depth + 1) * self.substeps):
            state = self.substep(state, index)
        return state

    def loop(self, state: State) -> Loop:
        """Many steps without gradient. Fusion enters by overriding this."""
        return PlainLoop(self.step, self.observe, state, self.backend)

    def compile_with(self, wrap: Callable[[Any], Any]) -> None:  # noqa: B027
        """Under a caller's torch.compile: pass the callables worth compiling through `wrap`."""


@runtime_checkable
class Reasoner(Protocol):
    """A looped model that `rollout` and `run_evaluation` can run."""

    training: bool
    noise: float  # the standard deviation of the transition noise in train mode

    def bind(self, x: Any, noise: Noise, backend: str) -> Dynamics:
        """Check the batch x, and return its dynamics."""

    def predict(self, logits: Tensor, x: Any) -> Tensor:
        """The class of each cell."""
