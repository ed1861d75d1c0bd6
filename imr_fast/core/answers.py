"""Judging logits and predictions against the targets of one batch."""

import functools
from typing import Any

import torch
from torch import Tensor

from imr_fast.core import trees
from imr_fast.core.state import by_example
from imr_fast.core.task import Task
from imr_fast.errors import InputError


class Answers:
    """All results are (batch,)."""

    def __init__(self, task: Task, x: Any, target: Tensor) -> None:
        self.task, self.x, self.target = task, x, target
        self.scored = task.scored(target)

    def select(self, rows: Any) -> "Answers":
        return Answers(self.task, *trees.select((self.x, self.target), rows))

    @functools.cached_property
    def _weights(self) -> Tensor:
        return self.task.weights(self.target, self.x)

    @property
    def weight(self) -> Tensor:
        return by_example(self._weights).sum(1)

    def predict(self, logits: Tensor) -> Tensor:
        return self.task.predict(logits, self.x)

    def differences(self, prediction: Tensor, other: Tensor | None = None) -> Tensor:
        """How many scored cells differ from another prediction's, or else from the target."""
        same = self.task.matches(prediction, self.target if other is None else other)
        return by_example(self.scored & ~same).sum(1)

    def loss(self, logits: Tensor) -> Tensor:
        """Weighted. A mean loss is the sum of these over the sum of `weight`."""
        target = self.target
        if target.is_floating_point():  # a NaN would reach the gradient even with no weight
            target = torch.where(self.scored, target, 0)
        losses = self.task.loss(logits, target, self.x)
        if not isinstance(losses, Tensor) or losses.shape[:1] != target.shape[:1]:
            raise InputError(
                "a task's loss must return a value for each example or each cell, "
                'as torch\'s losses do with reduction="none"'
            )
        if losses.shape != target.shape:
            return by_example(losses).mean(1) * self.weight
        return by_example(torch.where(self._weights > 0, losses, 0) * self._weights).sum(1)
