"""What a model's logits mean, and when they are right."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast.core.tensors import by_example, metric_dtype, per_example, select_rows
from imr_fast.errors import InputError


class Task:
    """Classification of whole examples, or of each of their cells. Override what differs.

    The first five methods take a batch on the model's device, and the last four one example on
    the CPU. `x` is the input, and a prediction has the shape of its target.

    Attributes:
        class_axis: The axis of the logits that holds the classes.
        tolerance: How far a real-valued prediction may be from its target.
        stability_window: The number of last predictions that decide stability.
        scoring_rule: The name of a kernel's scoring that gives the same figures as this task's
            methods. Leave it None: the evaluator finds the kernel for plain classes by itself.
    """

    class_axis = -1
    tolerance = 0.01
    stability_window = 64
    scoring_rule: str | None = None

    def predict(self, logits: Tensor, x: Any) -> Tensor:
        """Return the prediction: by default the class with the largest logit."""
        return logits.argmax(self.class_axis)

    def loss(self, logits: Tensor, target: Tensor, x: Any) -> Tensor:
        """Return the loss of each cell or each example, unreduced: by default the cross-entropy."""
        log_p = logits.movedim(self.class_axis, -1).log_softmax(-1)
        classes = log_p.shape[-1]
        chosen = log_p.gather(-1, target.clamp(0, classes - 1).unsqueeze(-1)).squeeze(-1)
        return torch.where(target < classes, -chosen, torch.inf)

    def scored(self, target: Tensor) -> Tensor:
        """Mark the cells that count: all but negative classes, and NaN among real values."""
        return ~target.isnan() if target.is_floating_point() else target >= 0

    def weights(self, target: Tensor, x: Any) -> Tensor:
        """Return each cell's weight in the mean loss. By default every example counts alike."""
        scored = self.scored(target).to(metric_dtype(target))
        return scored / per_example(by_example(scored).sum(1).clamp(min=1), scored)

    def matches(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Mark the cells that are right. An example is solved when all that count are."""
        if target.is_floating_point():
            return (prediction - target).abs() <= self.tolerance
        return prediction == target

    def figures_from_loss(self, loss: float) -> dict[str, float]:
        """Return figures that follow from a mean loss, such as {"perplexity": exp(loss)}."""
        return {}

    def is_valid(self, x: Any, prediction: Tensor) -> bool | None:
        """Tell whether an answer obeys the rules, whatever its label. None if there are none."""
        return None

    def augment(self, x: Any, target: Tensor, rng: np.random.Generator) -> tuple[Any, Tensor]:
        """Return a random variant of a training example."""
        return x, target

    def groups(self, x: Any, target: Tensor) -> dict[str, Any]:
        """Return traits, such as {"length": 12}. A report has figures for each of their values."""
        return {}

    def draw(self, axes: Any, x: Any, prediction: Tensor, target: Tensor) -> None:
        """Show a prediction on matplotlib's axes, for the report. By default none is drawn."""


def overrides(task: Task, method: str) -> bool:
    """Tell whether the task has a method of its own in place of Task's."""
    return getattr(getattr(task, method), "__func__", None) is not getattr(Task, method)


def targets_are_classes(task: Task, logits: Tensor, x: Any) -> bool:
    """Tell whether the task's whole-numbered targets are classes, and not quantities.

    Only a negative class means "not scored". Quantities are given to the task as real numbers, so
    that all of them count. A task with its own loss has classes if its predictions are classes:
    integers that are never negative, chosen among several.

    Args:
        logits: Those of any batch, for their shape.
        x: That batch's input.
    """
    if not overrides(task, "loss"):
        return True
    # Both signs and a wide range, since one batch's predictions might be positive by chance.
    probes = [sign * size * (logits.abs() + 1) for sign in (1, -1) for size in (1, 100)]
    predictions = torch.stack([task.predict(probe, x) for probe in probes])
    if predictions.is_floating_point() or bool((predictions < 0).any()):
        return False
    is_choice = predictions[0].dim() == logits.dim() - 1 and not bool(predictions.any())
    return not (is_choice and logits.shape[task.class_axis] == 1)


def stablemax_scores(logits: Tensor) -> Tensor:
    """Return float64 scores whose softmax is ∝ x + 1 where x ≥ 0, and else 1 / (1 − x).

    The cross-entropy of these scores is the stablemax loss (Prieto et al., 2025) of the logits.
    """
    x = logits.to(metric_dtype(logits))
    sign = torch.where(x >= 0, 1.0, -1.0)  # not x.sign(), which has no slope at 0
    return sign * (sign * x).log1p()


class LabelledBatch:
    """One batch's inputs and targets, against which logits and predictions are judged."""

    def __init__(self, task: Task, x: Any, target: Tensor) -> None:
        self.task = task
        self.x = x
        self.target = target
        self.scored = task.scored(target)

    def select(self, rows: Any) -> "LabelledBatch":
        """Return the batch of those rows."""
        return LabelledBatch(self.task, *select_rows((self.x, self.target), rows))

    @functools.cached_property
    def _cell_weights(self) -> Tensor:
        return self.task.weights(self.target, self.x)

    @property
    def weight(self) -> Tensor:
        """(batch,): each example's weight in the mean loss."""
        return by_example(self._cell_weights).sum(1)

    def predict(self, logits: Tensor) -> Tensor:
        """Return the task's prediction, which has the shape of the targets."""
        return self.task.predict(logits, self.x)

    def differences(self, prediction: Tensor, other: Tensor | None = None) -> Tensor:
        """Return (batch,): the scored cells that differ from `other`, or else from the target."""
        same = self.task.matches(prediction, self.target if other is None else other)
        return by_example(self.scored & ~same).sum(1)

    def loss(self, logits: Tensor) -> Tensor:
        """Return (batch,) weighted losses. Their sum over the sum of `weight` is the mean loss."""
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
        weights = self._cell_weights
        return by_example(torch.where(weights > 0, losses, 0) * weights).sum(1)
