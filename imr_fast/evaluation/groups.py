"""The user's own groups of examples."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from imr_fast.errors import InputError

Group = Callable[[Any, Tensor], Any] | Sequence[Any] | Tensor | np.ndarray
Value = int | float | str | None


def plain(value: Any) -> Value:
    """As JSON holds it."""
    value = value.item() if isinstance(value, Tensor | np.ndarray | np.generic) else value
    return value if value is None or type(value) in (int, str) else str(value)


class Groups:
    """By name: a value for each example, or a function from (x, target) to (batch,) values."""

    def __init__(self, given: Mapping[str, Group] | Group | None, examples: int) -> None:
        self._given = (
            {} if given is None else given if isinstance(given, Mapping) else {"group": given}
        )
        for name, group in self._given.items():
            if not isinstance(name, str):
                raise InputError(f"groups: a name must be text, not {name!r}")
            if not callable(group) and np.shape(group) != (examples,):
                raise InputError(
                    f"the group {name!r} needs a value for each of the {examples:,} examples, or "
                    f"a function of (x, target); it has shape {tuple(np.shape(group))}"
                )

    @property
    def names(self) -> list[str]:
        return list(self._given)

    def of(self, example: int, x: Any, target: Tensor) -> dict[str, Value]:
        """`x` and `target` are a batch of that one example."""
        found = {}
        for name, group in self._given.items():
            values = group(x, target) if callable(group) else [group[example]]
            if np.shape(values) != (1,):
                raise InputError(f"the group {name!r} must return one value for each example")
            found[name] = plain(values[0])
        return found
