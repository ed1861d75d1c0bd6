"""Many recurrent updates without gradient, with the running sum behind eq. 6.

A `Loop` is where fused kernels enter: it takes many updates in one call, and may score both
readouts after each. `StateDistances` measures how the state moves meanwhile.
"""

import abc
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from imr_fast.core.tensors import (
    State,
    accumulate_dtype,
    copy_state,
    join_rows,
    measured_parts,
    tensors_in,
    without_padding,
)

Rule = str  # the name of a kernel's way to score: see Task.scoring_rule
Head = Sequence[Tensor]  # the weights of a built-in model's head

# measure(now, before, anchor, norms, row) writes the L∞ norms of now, now - before and
# now - anchor to norms[row], and then now to before. The first three are (batch, size).
Measure = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]

# Flags: one bit for each fact about an example at one depth. They mirror csrc/arguments.h.
MEAN_WRONG = 1
LAST_WRONG = 2
MEAN_CHANGED = 4
LAST_CHANGED = 8
NON_FINITE = 16


def flags_of(wrong: Tensor, changed: Tensor, finite: Tensor) -> Tensor:
    """Pack booleans into int32 flags. The first two end in an axis for the two readouts."""
    bits = MEAN_WRONG * wrong[..., 0] + LAST_WRONG * wrong[..., 1] + NON_FINITE * ~finite
    return (bits + MEAN_CHANGED * changed[..., 0] + LAST_CHANGED * changed[..., 1]).int()


class Scores(NamedTuple):
    """A loop's scores, by step and example.

    `wrong` and `loss` end in an axis for the mean and the last readout. With several heads, all
    the examples of one come before those of the next.
    """

    flags: Tensor  # int32
    wrong: Tensor  # int32: the cells that differ from the target
    loss: Tensor  # float64: cross-entropy, summed over the cells that count

    @classmethod
    def zeros(cls, like: Tensor, *shape: int) -> "Scores":
        """Return empty scores of that shape, on the device of `like`."""
        return cls(
            flags=like.new_zeros(shape, dtype=torch.int32),
            wrong=like.new_zeros(*shape, 2, dtype=torch.int32),
            loss=like.new_zeros(*shape, 2, dtype=torch.float64),
        )

    @classmethod
    def of_heads(cls, each: Sequence["Scores"]) -> "Scores":
        """Copy the scores of several heads into one."""
        return cls(*(torch.cat(values, 1) for values in zip(*each, strict=True)))


class Loop(abc.ABC):
    """Updates under way. It owns its buffers, and the next `advance` may overwrite them."""

    state: State
    depth = 0  # the updates so far, which pick the noise of the next
    total: Tensor | None = None  # the sum of the observations so far, in at least float32
    last: Tensor | None = None  # the newest of them
    observes_state = False  # whether that is the first part of the state
    rule: Rule | None = None  # by which it can `score`

    @abc.abstractmethod
    def advance(self, steps: int, *, average: bool = True) -> None:
        """Take `steps` updates, and with `average` add each state's observation to the sum."""

    def resume(self, total: Tensor | None, last: Tensor | None, depth: int = 0) -> None:
        """Go on from an earlier loop's sum and depth. Its buffers become this one's."""
        self.depth = depth
        self.total = total
        self.last = last

    def add_heads(self, heads: Sequence[Head]) -> None:
        """Score these heads too. A loop with a rule can, if it is told before its first update."""
        raise NotImplementedError

    def sums(self, head: int) -> tuple[Tensor | None, Tensor | None]:
        """Return `total` and `last` under the loop's own head, 0, or under one that was added."""
        return self.total, self.last

    def predictions(self, head: int) -> Tensor | None:
        """Return (2, batch, ...): a copy of both readouts' newest predictions, if it keeps them."""
        return None

    def score(self, steps: int, target: Tensor, terms: Tensor) -> Scores | None:
        """Advance and score by the loop's `rule`; or do nothing, if it has none.

        `terms` is each example's depth less the burn-in. Until it is positive, the sum starts anew.
        """
        return None

    def score_watched(
        self, steps: int, target: Tensor, terms: Tensor, watch: "StateDistances"
    ) -> Scores:
        """Do what `score` does, and let `watch` look at every state."""
        scores = []
        for step in range(steps):
            scores.append(self.score(1, target, terms + step))
            watch.look(self)
        return join_rows(cast(list[Scores], scores))


class PlainLoop(Loop):
    """A loop in Python.

    Args:
        substep: substep(state, index) returns the next state; `index` counts its calls.
        observe: observe(state) returns the quantity to average.
        state: Where to start. It is copied.
        add: add(total, term) adds in place.
        substeps: The calls of `substep` in one update.
    """

    def __init__(
        self,
        substep: Callable[[State, int], State],
        observe: Callable[[State], Tensor],
        state: State,
        add: Callable[[Tensor, Tensor], object] = Tensor.add_,
        *,
        substeps: int = 1,
    ) -> None:
        self.state = copy_state(state)
        self._substep = substep
        self._substeps = substeps
        self._observe = observe
        self._add = add

    def advance(self, steps: int, *, average: bool = True) -> None:
        for _ in range(steps):
            for index in range(self.depth * self._substeps, (self.depth + 1) * self._substeps):
                self.state = self._substep(self.state, index)
            self.depth += 1
            if not average:
                continue
            self.last = self._observe(self.state)
            if self.total is None:
                dtype = accumulate_dtype(self.last.dtype)
                self.total = self.last.new_zeros(self.last.shape, dtype=dtype)
            self._add(self.total, self.last)


class StateDistances:
    """The distances behind the residual (eq. 23) and the period, and the means of a window.

    It needs no help from the host, and its buffers stay in place from window to window. So `look`
    may be part of a CUDA graph.

    Args:
        watched: From a state to the (batch, size) values whose distances are measured.
        measure: The kernel that measures them.
        state: Any state of the batch.
        window: The most updates between two calls of `begin`.
        means: Also keep the window's means of the state and of the observation.
        mask: The dynamics' mask. Padding stays zero in the state's means.
    """

    def __init__(
        self,
        watched: Callable[[State], Tensor],
        measure: Measure,
        state: State,
        window: int,
        means: bool,
        mask: Tensor | None = None,
    ) -> None:
        self._watched = watched
        self._measure = measure
        self._mask = mask
        now = watched(state)
        self.before = now.new_empty(now.shape)
        self.anchor = now.new_empty(now.shape)
        self.norms = now.new_empty(window, len(now), 3, dtype=accumulate_dtype(now.dtype))
        self.row = now.new_empty(1, dtype=torch.int64)  # the updates of this window so far
        self.shares: Tensor | None = None
        self.sums: list[Tensor] = []  # of the state's measured parts
        self.observed: Tensor | None = None  # the observation's, unless that is the first of them
        if means:
            # Weights that fade in and out average an oscillation far better than equal ones.
            steps = torch.arange(1, window + 1, dtype=self.norms.dtype, device=now.device)
            self.shares = 2 * (steps * (math.pi / (window + 1))).sin().square() / (window + 1)
            self.sums = [_accumulator_for(part) for part in measured_parts(state)]

    def begin(self, state: State) -> None:
        """Begin a window at `state`."""
        self.before.copy_(self._watched(state))
        self.anchor.copy_(self.before)
        for values in tensors_in((self.norms, self.row, self.sums, self.observed)):
            values.zero_()

    def look(self, loop: Loop) -> None:
        """Measure the loop's newest state."""
        self._measure(self._watched(loop.state), self.before, self.anchor, self.norms, self.row)
        if self.shares is not None:
            share = self.shares.index_select(0, self.row)
            for total, part in zip(self.sums, measured_parts(loop.state), strict=True):
                total.addcmul_(without_padding(part, self._mask), share)
            if not loop.observes_state:
                last = cast(Tensor, loop.last)
                if self.observed is None:
                    self.observed = _accumulator_for(last).zero_()
                self.observed.addcmul_(last, share)
        self.row += 1

    def distances(self, steps: int) -> Tensor:
        """Return (steps, batch, 2): relative distances to the state before, and to the first."""
        return self.norms[:steps, :, 1:] / (self.norms[:steps, :, :1] + 1e-8)


def _accumulator_for(values: Tensor) -> Tensor:
    return torch.empty_like(values, dtype=accumulate_dtype(values.dtype))
