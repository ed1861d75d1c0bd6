"""Many recurrent updates without gradient, with the running sum behind eq. 6."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from imr_fast.core.state import State, copy_state, wide


class Scores(NamedTuple):
    """By step and example. `wrong` and `loss` end in an axis for the mean and the last readout."""

    flags: Tensor  # int32
    wrong: Tensor  # int32: the cells that differ from the target
    loss: Tensor  # float64: cross-entropy, summed over the open cells

    @classmethod
    def zeros(cls, like: Tensor, *shape: int) -> "Scores":
        flags, wrong = (like.new_zeros(size, dtype=torch.int32) for size in (shape, (*shape, 2)))
        return cls(flags, wrong, like.new_zeros(*shape, 2, dtype=torch.float64))


class Loop(abc.ABC):
    """Updates under way. It owns its buffers, and the next `advance` may overwrite them."""

    state: State
    total: Tensor | None = None  # the sum of the observations so far, in at least float32
    last: Tensor | None = None  # the newest of them

    @abc.abstractmethod
    def advance(self, steps: int, *, average: bool = True) -> None:
        """Take `steps` updates, and with `average` add each state's observation to the sum."""

    def resume(self, total: Tensor | None, last: Tensor | None) -> None:
        """Go on from the sum of an earlier loop, whose buffers become this one's."""
        self.total, self.last = total, last

    def score(self, steps: int, target: Tensor, terms: Tensor) -> Scores | None:
        """Advance and score against a binary target; or do nothing, if no kernel scores.

        `terms` is each example's depth less the burn-in. Until it is positive, the sum starts anew.
        """
        return None


class PlainLoop(Loop):
    """Calls step(state, updates so far) and observe(state) from Python."""

    def __init__(
        self,
        step: Callable[[State, int], State],
        observe: Callable[[State], Tensor],
        state: State,
        add: Callable[[Tensor, Tensor], object] = Tensor.add_,
    ) -> None:
        self.state = copy_state(state)
        self._step, self._observe, self._add, self._depth = step, observe, add, 0

    def advance(self, steps: int, *, average: bool = True) -> None:
        for _ in range(steps):
            self.state = self._step(self.state, self._depth)
            self._depth += 1
            if not average:
                continue
            self.last = self._observe(self.state)
            if self.total is None:
                self.total = self.last.new_zeros(self.last.shape, dtype=wide(self.last.dtype))
            self._add(self.total, self.last)
