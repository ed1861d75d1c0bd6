"""A caller's own functions of the state: their means under the empirical measure, and series."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from imr_fast.core.devices import precise
from imr_fast.core.state import State, wide
from imr_fast.engine.recompute import no_gradient
from imr_fast.errors import InputError, check_count

Observables = Mapping[str, Callable[[State], Tensor]]


class Recorder:
    """For one rollout. It holds a sum for each function, and the rows that were asked for."""

    def __init__(
        self, functions: Observables | None, every: int | None, depth: int, burn_in: int
    ) -> None:
        pairs = functions.items() if isinstance(functions, Mapping) else [(None, None)]
        if not all(isinstance(name, str) and callable(function) for name, function in pairs):
            raise InputError("observe must map names to functions of the state")
        if every is not None:
            check_count("record_every", every, 1)
        self._functions, self._every = dict(functions or {}), every
        self._depth, self._burn_in, self._seen = depth, burn_in, 0
        self._sums: dict[str, Tensor] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        self.series: dict[str, Tensor] = {}

    def see(self, depth: int, state: State) -> None:
        if depth <= self._seen:  # the backward pass is recomputing
            return
        self._seen = depth
        row, rest = divmod(depth, self._every) if self._every else (0, 1)
        if depth <= self._burn_in and rest:
            return
        with no_gradient():
            for name, function in self._functions.items():
                value = self._checked(name, function(state))
                if depth > self._burn_in:
                    self._sums[name] += value
                if not rest:
                    self.series[name][row - 1] = value

    def _checked(self, name: str, value: object) -> Tensor:
        if not isinstance(value, Tensor):
            raise InputError(
                f"the observable {name!r} must return a tensor, not a {type(value).__name__}"
            )
        if name not in self._sums:
            dtype = torch.promote_types(value.dtype, precise(value))
            self._sums[name] = value.new_zeros(value.shape, dtype=dtype)
            self._dtypes[name] = wide(value.dtype)
            if self._every:
                self.series[name] = value.new_empty(self._depth // self._every, *value.shape)
        if value.shape != self._sums[name].shape:
            raise InputError(
                f"the observable {name!r} must keep its shape, and went from "
                f"{tuple(self._sums[name].shape)} to {tuple(value.shape)}"
            )
        return value

    def means(self) -> dict[str, Tensor]:
        terms = self._depth - self._burn_in
        return {name: (sum_ / terms).to(self._dtypes[name]) for name, sum_ in self._sums.items()}
