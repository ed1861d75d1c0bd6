"""What a model's logits mean, and when they are right."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast.core.devices import precise
from imr_fast.core.state import by_example, per_example


def stablemax_scores(logits: Tensor) -> Tensor:
    """Their softmax is ∝ x + 1 where x ≥ 0, else 1 / (1 − x). In float64."""
    x = logits.to(precise(logits))
    sign = torch.where(x >= 0, 1.0, -1.0)  # not x.sign(), which has no slope at 0
    return sign * (sign * x).log1p()


class Task:
    """Classification of whole examples, or of each of their cells. Override what differs.

    The first five methods take a batch on the model's device, and the others one example on the
    CPU. `x` is the input, and a prediction has the shape of its target.
    """

    class_axis = -1  # of the logits
    tolerance = 0.01  # how far a real-valued prediction may be from its target
    stability_window = 64  # the last predictions that decide stability

    _name: str | None = None  # of a built-in task
    _stablemax = False
    _fused = False  # whether a loop's own scoring means the same

    def predict(self, logits: Tensor, x: Any) -> Tensor:
        return logits.argmax(self.class_axis)

    def loss(self, logits: Tensor, target: Tensor, x: Any) -> Tensor:
        """For each cell or each example, unreduced. By default the cross-entropy."""
        logits = logits.movedim(self.class_axis, -1)
        log_p = (stablemax_scores(logits) if self._stablemax else logits).log_softmax(-1)
        classes = log_p.shape[-1]
        chosen = log_p.gather(-1, target.clamp(0, classes - 1).unsqueeze(-1)).squeeze(-1)
        return torch.where(target < classes, -chosen, torch.inf)

    def scored(self, target: Tensor) -> Tensor:
        """The cells that count: all but negative classes, and NaN among real values."""
        return ~target.isnan() if target.is_floating_point() else target >= 0

    def weights(self, target: Tensor, x: Any) -> Tensor:
        """Each cell's weight in the mean loss. By default every example counts alike."""
        scored = self.scored(target).to(precise(target))
        return scored / per_example(by_example(scored).sum(1).clamp(min=1), scored)

    def matches(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The cells that are right. An example is solved when all that count are."""
        if target.is_floating_point():
            return (prediction - target).abs() <= self.tolerance
        return prediction == target

    def is_valid(self, x: Any, prediction: Tensor) -> bool | None:
        """Whether the answer obeys the rules, whatever the label is. None if there are none."""
        return None

    def augment(self, x: Any, target: Tensor, rng: np.random.Generator) -> tuple[Any, Tensor]:
        """A random variant of a training example."""
        return x, target

    def groups(self, x: Any, target: Tensor) -> dict[str, Any]:
        """Traits, such as {"length": 12}. A report gives its figures for each of their values."""
        return {}

    def draw(self, axes: Any, x: Any, prediction: Tensor, target: Tensor) -> None:
        """Show a prediction on matplotlib's axes, for the report. By default none is drawn."""


def overrides(task: Task, method: str) -> bool:
    return getattr(getattr(task, method), "__func__", None) is not getattr(Task, method)
