"""A model that is bound to one batch."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from imr_fast.core.loop import Loop, PlainLoop
from imr_fast.core.state import State, measured_parts


class Dynamics(abc.ABC):
    """The map f_x of eq. 1 for one batch x, with its head. It holds what is constant over depth."""

    backend = "reference"
    _plan = ""  # a built-in model's choice for each operation; `bind` takes it as a backend
    substeps = 1  # the units of recomputation in one recurrent update
    observe_has_weights = True  # False where all of the head is in `readout`
    # None promises that the steps have no side effects. Otherwise recomputation restores the
    # random and autocast state, and the buffers of these modules.
    modules: Sequence[nn.Module] | None = ()
    _reads: Sequence[Tensor] | None = None  # in recomputation; by default, the parameters and x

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
        return measured_parts(state)[0]

    def step(self, state: State, depth: int) -> State:
        for index in range(depth * self.substeps, (depth + 1) * self.substeps):
            state = self.substep(state, index)
        return state

    def loop(self, state: State) -> Loop:
        """Many steps without gradient. Fusion enters by overriding this."""
        return PlainLoop(self.step, self.observe, state)

    def compile_with(self, wrap: Callable[[Any], Any]) -> None:  # noqa: B027
        """Under a caller's torch.compile: pass the callables worth compiling through `wrap`."""
