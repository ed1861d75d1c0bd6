"""What stays the same throughout an evaluation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from imr_fast.core.answers import Answers
from imr_fast.core.devices import precise
from imr_fast.core.loop import Rule
from imr_fast.core.reasoner import Reasoner, Trainable
from imr_fast.core.task import Task, overrides
from imr_fast.errors import InputError
from imr_fast.evaluation.options import Options
from imr_fast.evaluation.voting import Election

Metric = Callable[[Tensor, Tensor], Any]  # from logits and targets to (batch,)
WRONG, LOSS, FIRST_METRIC = range(3)  # the places of an example's measures


@dataclass(frozen=True)
class Job:
    model: Reasoner
    task: Task
    options: Options
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    has_loss: bool = True
    election: Election | None = None

    @property
    def burn_in(self) -> int:
        asked = self.options.burn_in
        own = getattr(self.model, "burn_in", 0) if asked is None else asked
        return min(own if isinstance(own, int) else 0, self.options.depth - 1)

    @property
    def stability_window(self) -> int:
        return min(self.options.depth, self.options.stability_window or self.task.stability_window)

    @property
    def rule(self) -> Rule | None:
        """By which a kernel's scoring would mean the same as `measure`."""
        task = self.task
        if self.metrics or not self.has_loss:
            return None
        if task._fused:
            return "pixels"
        predicts = getattr(task.predict, "__func__", None) in (Task.predict, Trainable.predict)
        is_own = any(overrides(task, name) for name in ("loss", "scored", "weights", "matches"))
        is_plain = predicts and task.class_axis == -1 and not (is_own or task._stablemax)
        return "classes" if is_plain else None

    def measure(self, answers: Answers, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The prediction, and (batch, measures): wrong cells, the weighted loss, each metric."""
        prediction = answers.predict(logits)
        wrong = answers.differences(prediction).to(precise(logits))
        measures = [wrong, answers.loss(logits) if self.has_loss else torch.zeros_like(wrong)]
        for name, metric in self.metrics.items():
            value = torch.as_tensor(metric(logits, answers.target), device=wrong.device)
            if value.shape != wrong.shape:
                raise InputError(
                    f"the metric {name!r} must return one value for each example, "
                    f"{tuple(wrong.shape)}, and returned {tuple(value.shape)}"
                )
            measures.append(value)
        return prediction, torch.stack([values.to(wrong.dtype) for values in measures], 1)
