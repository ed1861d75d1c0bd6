"""What an evaluation measures after each update of a window, with no help from the host."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from imr_fast.core import trees
from imr_fast.core.state import State, measured_parts, wide

# Of (now, before, anchor, norms, row). It writes the L∞ norms of now, now - before and now - anchor
# to norms[row], and now to before. The first three are (batch, size).
Measure = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]


class Watch:
    """The distances behind the residual (eq. 23) and the period, and the window's means.

    Its buffers stay in place from window to window, so `look` may be part of a graph.
    """

    def __init__(
        self,
        watched: Callable[[State], Tensor],
        measure: Measure,
        state: State,
        window: int,
        means: bool,
    ) -> None:
        self._watched, self._measure = watched, measure
        now = watched(state)
        self.before, self.anchor = (now.new_empty(now.shape) for _ in range(2))
        self.norms = now.new_empty(window, len(now), 3, dtype=wide(now.dtype))
        self.row = now.new_empty(1, dtype=torch.int64)  # the updates of this window so far
        self.shares: Tensor | None = None
        self.sums: list[Tensor] = []  # of the state's measured parts
        self.observed: Tensor | None = None  # the observation's, unless that is the first of them
        if means:
            # Weights that fade in and out average an oscillation far better than equal ones.
            steps = torch.arange(1, window + 1, dtype=self.norms.dtype, device=now.device)
            self.shares = 2 * (steps * (math.pi / (window + 1))).sin().square() / (window + 1)
            self.sums = [torch.empty_like(p, dtype=wide(p.dtype)) for p in measured_parts(state)]

    def begin(self, state: State) -> None:
        self.anchor.copy_(self.before.copy_(self._watched(state)))
        for values in trees.tensors((self.norms, self.row, self.sums, self.observed)):
            values.zero_()

    def look(self, loop: Any) -> None:
        state = loop.state
        self._measure(self._watched(state), self.before, self.anchor, self.norms, self.row)
        if self.shares is not None:
            share = self.shares.index_select(0, self.row)
            for total, part in zip(self.sums, measured_parts(state), strict=True):
                total.addcmul_(part, share)
            if not loop.observes_state:
                if self.observed is None:
                    self.observed = torch.zeros_like(loop.last, dtype=wide(loop.last.dtype))
                self.observed.addcmul_(loop.last, share)
        self.row += 1

    def distances(self, steps: int) -> Tensor:
        """(steps, batch, 2): to the state before, and to the one at `begin`. Both are relative."""
        return self.norms[:steps, :, 1:] / (self.norms[:steps, :, :1] + 1e-8)
