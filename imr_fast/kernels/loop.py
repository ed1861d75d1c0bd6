"""Many recurrent updates without gradient, with the running sum behind eq. 6."""

import abc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

State = Any  # a tensor, or a tuple of tensors


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype for sums and norms: 1,024 ones add up to 256 in bfloat16."""
    return torch.promote_types(dtype, torch.float32)


def copy_state(state: State) -> State:
    return tree_map_only(Tensor, lambda part: part.detach().clone(), state)


class Loop(abc.ABC):
    """A trajectory under way. It owns its buffers, and the next `advance` may overwrite them."""

    state: State
    total: Tensor | None = None  # the sum of the observations so far, in at least float32
    last: Tensor | None = None  # the newest of them

    @abc.abstractmethod
    def advance(self, steps: int, *, average: bool = True) -> None:
        """Take `steps` updates, and with `average` add each state's observation to the sum."""

    def resume(self, total: Tensor | None, last: Tensor | None) -> None:
        """Go on from the sum of an earlier loop, whose buffers become this one's."""
        self.total, self.last = total, last

    def score(self, steps: int, target: Tensor) -> Tensor | None:
        """Advance, and return (steps, batch) flags; or do nothing, if no kernel scores."""
        return None


class PlainLoop(Loop):
    """Calls step(state, updates so far) and observe(state) from Python."""

    def __init__(
        self,
        step: Callable[[State, int], State],
        observe: Callable[[State], Tensor],
        state: State,
        backend: str = "reference",
    ) -> None:
        self.state = copy_state(state)
        self._step, self._observe, self._depth = step, observe, 0
        self._add: Callable[[Tensor, Tensor], object] = Tensor.add_
        if backend == "triton":
            from imr_fast.kernels.triton.running_sum import add_into

            self._add = add_into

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
