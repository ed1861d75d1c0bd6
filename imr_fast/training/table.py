"""Sparse signSGD for a table with an embedding for each puzzle.

The table is never copied and has no gradient of its own, since ARC's holds gigabytes. Each slot of
the batch has a gradient, which the processes add up along with the other weights'.
"""

from typing import Any, cast

from torch import Tensor

from imr_fast.core.reasoner import Trainable
from imr_fast.models.base import WithPrefix
from imr_fast.training.settings import Settings
from imr_fast.training.slots import own_slots


def table_of(model: Trainable) -> Tensor | None:
    return cast(Tensor, model.prefix) if getattr(model, "_puzzles", 1) > 1 else None


class Table:
    """`shared` is (batch, 1 + an embedding's values): each slot's identifier and gradient."""

    def __init__(self, weight: Tensor, settings: Settings, shared: Tensor) -> None:
        self._weight, self._settings = weight, settings
        self._identifiers, self._gradient = shared[:, 0], shared[:, 1:]
        slots = own_slots(settings.batch)
        self._mine = slice(slots[0], slots[-1] + 1)
        self._probe = weight.new_zeros(self._gradient[self._mine].shape, requires_grad=True)

    def looked_up(self, x: Any, rows: slice) -> WithPrefix:
        """The input of those of this process's slots."""
        tokens, identifiers = x
        self._identifiers[self._mine][rows] = identifiers
        return WithPrefix(tokens, self._weight.detach()[identifiers] + self._probe[rows])

    def collect(self) -> None:
        """After a backward pass."""
        if self._probe.grad is not None:
            self._gradient[self._mine] += self._probe.grad
        self.forget()

    def forget(self) -> None:
        self._probe.grad = None

    def step(self, rate_factor: Tensor, is_sound: Tensor) -> None:
        """Only the batch's rows change, each once, by the sign of its slots' summed gradient."""
        weight, identifiers = self._weight.detach(), self._identifiers.long()
        same = (identifiers[:, None] == identifiers).to(self._gradient.dtype)
        # A puzzle's slots all take the first one's sum, so that they write the same values.
        sums = (same @ self._gradient.where(is_sound, 0))[same.argmax(1)]
        rate = (self._settings.prefix_lr * rate_factor * is_sound).to(weight.dtype)
        rows = weight[identifiers] * (1 - rate * self._settings.weight_decay) - rate * sums.sign()
        weight.index_copy_(0, identifiers, rows.to(weight.dtype))
