"""Training a head on the last states of another run's rollouts, which has the same frozen block."""

from typing import Any

import torch
from torch import Tensor

from imr_fast.core import trees
from imr_fast.core.noise import Noise
from imr_fast.core.reasoner import Reasoner
from imr_fast.core.state import State, wide
from imr_fast.engine.output import Output, finite_rows


class Relay:
    """The last state of each update of a stretch. It stays in one place, for a graph's sake."""

    def __init__(self, like: State, stretch: int, slots: int) -> None:
        self._states = trees.map_tensors(
            lambda part: part.new_zeros(stretch, slots, *part.shape[1:]), like
        )

    def put(self, row: Tensor, slots: slice, state: State) -> None:
        """`row` is (1,), the update's place in its stretch."""

        def write(kept: Tensor, new: Tensor) -> None:
            kept[:, slots].index_copy_(0, row, new.detach()[None])

        trees.map_tensors(write, self._states, state)

    def get(self, row: Tensor, slots: slice) -> State:
        return trees.map_tensors(lambda kept: kept[:, slots].index_select(0, row)[0], self._states)


def read_last(model: Reasoner, x: Any, state: State, backend: str) -> Output:
    """What a rollout that ends on `state` gives with the last-state readout."""
    dynamics = model.bind(x, Noise(0.0), backend)
    with torch.no_grad():
        state = dynamics.start(state)
    observed = dynamics.observe(state)
    logits, halt = dynamics.readout(observed.to(wide(observed.dtype)))
    return Output(logits, logits, halt, state, dynamics.backend, finite_rows(logits, state))
