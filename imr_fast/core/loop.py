"""Many recurrent updates without gradient, with the running sum behind eq. 6."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor

from imr_fast.core import trees
from imr_fast.core.state import State, copy_state, wide
from imr_fast.core.watch import Watch

# What a kernel scores: the path on a maze's open pixels, or each cell's likeliest class.
Rule = Literal["pixels", "classes"]
Head = Sequence[Tensor]  # the weights of a built-in model's head


class Scores(NamedTuple):
    """By step and example. `wrong` and `loss` end in an axis for the mean and the last readout.

    With several heads, all the examples of one come before those of the next.
    """

    flags: Tensor  # int32
    wrong: Tensor  # int32: the cells that differ from the target
    loss: Tensor  # float64: cross-entropy, summed over the cells that count

    @classmethod
    def zeros(cls, like: Tensor, *shape: int) -> "Scores":
        flags, wrong = (like.new_zeros(size, dtype=torch.int32) for size in (shape, (*shape, 2)))
        return cls(flags, wrong, like.new_zeros(*shape, 2, dtype=torch.float64))

    @classmethod
    def of_heads(cls, each: Sequence["Scores"]) -> "Scores":
        """A copy."""
        return cls(*(torch.cat(values, 1) for values in zip(*each, strict=True)))


class Loop(abc.ABC):
    """Updates under way. It owns its buffers, and the next `advance` may overwrite them."""

    state: State
    total: Tensor | None = None  # the sum of the observations so far, in at least float32
    last: Tensor | None = None  # the newest of them
    observes_state = False  # whether that is the first part of the state
    rule: Rule | None = None  # by which it can `score`

    @abc.abstractmethod
    def advance(self, steps: int, *, average: bool = True) -> None:
        """Take `steps` updates, and with `average` add each state's observation to the sum."""

    def resume(self, total: Tensor | None, last: Tensor | None) -> None:
        """Go on from the sum of an earlier loop, whose buffers become this one's."""
        self.total, self.last = total, last

    def add_heads(self, heads: Sequence[Head]) -> None:
        """Before the first update: `score` these too. Every loop that has a rule can."""
        raise NotImplementedError

    def sums(self, head: int) -> tuple[Tensor | None, Tensor | None]:
        """`total` and `last` under the loop's own head, 0, or under one that was added."""
        return self.total, self.last

    def score(self, steps: int, target: Tensor, terms: Tensor) -> Scores | None:
        """Advance and score by its `rule`; or do nothing, if it has none.

        `terms` is each example's depth less the burn-in. Until it is positive, the sum starts anew.
        """
        return None

    def score_watched(self, steps: int, target: Tensor, terms: Tensor, watch: Watch) -> Scores:
        """`score`, with a look at every state."""
        scores = []
        for step in range(steps):
            scores.append(self.score(1, target, terms + step))
            watch.look(self)
        return trees.join(cast(list[Scores], scores))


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
            self._take_step(self._depth, average)

    def _take_step(self, depth: Any, average: bool) -> None:
        self.state = self._step(self.state, depth)
        self._depth += 1
        if average:
            self.last = self._observe(self.state)
            if self.total is None:
                self.total = self.last.new_zeros(self.last.shape, dtype=wide(self.last.dtype))
            self._add(self.total, self.last)
