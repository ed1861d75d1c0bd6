"""A caller's own functions of the state: their means under the empirical measure, and series."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from imr_fast.core import torch_compat
from imr_fast.core.tensors import State, accumulate_dtype, metric_dtype
from imr_fast.engine.recompute import no_gradient
from imr_fast.errors import InputError, check_count

Observables = Mapping[str, Callable[..., Tensor]]


def takes_input(function: Callable[..., Any]) -> bool:
    """Tell whether a head or an observable requires the encoded input as well as the state."""
    function = torch_compat.uncompiled(function)
    try:
        signature = inspect.signature(
            function.forward if isinstance(function, nn.Module) else function
        )
    except ValueError:  # torch's own functions have none
        return False
    required = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    return len(required) > 1


class Recorder:
    """The observables of one rollout: a sum for each, and the rows that were asked for."""

    def __init__(
        self, functions: Observables | None, every: int | None, depth: int, burn_in: int
    ) -> None:
        if not isinstance(functions, Mapping) or not all(
            isinstance(name, str) and callable(function) for name, function in functions.items()
        ):
            raise InputError("observe must map names to functions of the state")
        if every is not None:
            check_count("record_every", every, 1)
        self.series: dict[str, Tensor] = {}
        self.encoded: Any = None  # what a function of two arguments gets beside the state
        self._functions = dict(functions)
        self._taking_input = {name for name in functions if takes_input(functions[name])}
        self._every = every
        self._depth = depth
        self._burn_in = burn_in
        self._seen = 0
        self._sums: dict[str, Tensor] = {}
        self._dtypes: dict[str, torch.dtype] = {}

    def see(self, depth: int, state: State) -> None:
        """Take in the state at `depth`."""
        if depth <= self._seen:  # the backward pass is recomputing
            return
        self._seen = depth
        is_averaged = depth > self._burn_in
        row = None
        if self._every and depth % self._every == 0:
            row = depth // self._every - 1
        if not is_averaged and row is None:
            return
        with no_gradient():
            for name, function in self._functions.items():
                arguments = (state, self.encoded) if name in self._taking_input else (state,)
                value = self._checked(name, function(*arguments))
                if is_averaged:
                    self._sums[name] += value
                if row is not None:
                    self.series[name][row] = value

    def _checked(self, name: str, value: object) -> Tensor:
        if not isinstance(value, Tensor):
            raise InputError(
                f"the observable {name!r} must return a tensor, not a {type(value).__name__}"
            )
        if name not in self._sums:
            dtype = torch.promote_types(value.dtype, metric_dtype(value))
            self._sums[name] = value.new_zeros(value.shape, dtype=dtype)
            self._dtypes[name] = accumulate_dtype(value.dtype)
            if self._every:
                self.series[name] = value.new_empty(self._depth // self._every, *value.shape)
        if value.shape != self._sums[name].shape:
            raise InputError(
                f"the observable {name!r} must keep its shape, and went from "
                f"{tuple(self._sums[name].shape)} to {tuple(value.shape)}"
            )
        return value

    def means(self) -> dict[str, Tensor]:
        """Return each observable's mean over the depths after the burn-in."""
        terms = self._depth - self._burn_in
        return {name: (total / terms).to(self._dtypes[name]) for name, total in self._sums.items()}
