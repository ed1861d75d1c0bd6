"""Validation by the paper's protocol (appendix B.3), and the score that picks a checkpoint."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from imr_fast import distributed
from imr_fast.core.model import Trainable, device_of, evaluating
from imr_fast.core.noise import seeds_for
from imr_fast.core.task import LabelledBatch
from imr_fast.core.tensors import by_example, to_device, upload
from imr_fast.engine.rollout import Output, inner_loop
from imr_fast.engine.trajectory import Trajectory
from imr_fast.errors import InputError
from imr_fast.evaluation.job import Metric
from imr_fast.training.algorithms import read_last_state, seeded_for_update
from imr_fast.training.config import Settings
from imr_fast.training.data import Stream
from imr_fast.training.memory import MemoryPlan
from imr_fast.training.prepare import Setup

SUMS = 7  # that `_batch_sums` returns before those of the user's metrics


def validation_window(settings: Settings) -> tuple[int, int]:
    """Return the depth of a validation's rollouts, and their burn-in."""
    if settings.validation_depth is None:
        depth = settings.outer_steps * settings.depth
        burn_in = depth - settings.depth + settings.burn_in
    else:
        depth = settings.validation_depth
        burn_in = min(settings.reading_burn_in, depth - 1)
    return depth, settings.burn_in_for(depth, burn_in)


def selection_score(settings: Settings, figures: dict[str, float]) -> list[float]:
    """Return what picks the best checkpoint: higher is better, and a tie goes by the loss."""
    loss = figures["loss"] if math.isfinite(figures["loss"]) else 1e300
    return [-loss] if settings.select == "loss" else [figures["accuracy"], -loss]


class Validator:
    """Scores a run's validation data. Each example has the same start and noise every time."""

    def __init__(self, setup: Setup, metrics: Mapping[str, Metric]) -> None:
        self._setup = setup
        self._metrics = metrics
        self._device = device_of(setup.model)
        if metrics:
            self._try_metrics()

    def _try_metrics(self) -> None:
        """Let a wrong metric fail now, and not at the first validation."""
        setup = self._setup
        taken = {"accuracy", "cell_accuracy", "loss", *setup.task.figures_from_loss(0.0)}
        for name in taken & self._metrics.keys():
            raise InputError(f"validation has a figure {name!r}; give your metric another name")
        out = setup.probe.rollout(batch=2, grad_steps=None)
        x, target = to_device(setup.train.data.parts[0].batch([0, 0]), self._device)
        self._batch_sums(LabelledBatch(setup.task, x, target), out, torch.float32)

    def validate(
        self,
        models: Sequence[Trainable],
        kernels: Any,
        memory: MemoryPlan,
        free_memory: Callable[[], None],
    ) -> list[dict[str, float]]:
        """Return each model's accuracies, loss and metrics.

        Args:
            models: Those after the first are other heads on its dynamics, and read its last state.
            free_memory: Called after running out of memory. Each later retry also halves the batch.
        """
        for model in models:
            distributed.share(model.buffers())
        batch_size = memory.micro_batch
        has_freed = False
        while True:
            try:
                seeded = seeded_for_update(self._setup.settings, 0, self._device)
                with evaluating(nn.ModuleList(models)), seeded, self._setup.precision:
                    sums = self._sums(models, kernels, batch_size)
                return [self._figures(row) for row in distributed.add_up(sums).tolist()]
            except torch.OutOfMemoryError:
                if has_freed and batch_size == 1:
                    raise
            if has_freed:
                batch_size = (batch_size + 1) // 2
            free_memory()
            has_freed = True

    def _sums(self, models: Sequence[Trainable], kernels: Any, batch_size: int) -> Tensor:
        """Return a row of `_batch_sums` for each model, over this process's examples."""
        settings = self._setup.settings
        (part,) = self._setup.validation.parts
        depth, burn_in = validation_window(settings)
        mine = np.arange(distributed.rank(), len(part), distributed.world_size())
        sums = upload(np.zeros((len(models), SUMS + len(self._metrics))), self._device)
        for first in range(0, len(mine), batch_size):
            rows = mine[first : first + batch_size]
            length = None if part.lengths is None else int(part.lengths[rows].max())
            x, target = to_device(part.batch(rows, length), self._device)
            seeds = seeds_for(settings.seed, Stream.VALIDATION, rows)
            trajectory = Trajectory(
                models[0], x, seeds=seeds, noise=settings.noise, backend=kernels
            )
            out = inner_loop(trajectory, depth=depth, burn_in=burn_in, grad_steps=None)
            outs = [out, *(read_last_state(other, x, out.state, kernels) for other in models[1:])]
            batch = LabelledBatch(self._setup.task, x, target)
            sums += torch.stack([self._batch_sums(batch, each, sums.dtype) for each in outs])
        return sums

    def _batch_sums(self, batch: LabelledBatch, out: Output, dtype: torch.dtype) -> Tensor:
        """Return the sums over one batch that `_figures` takes, in its order."""
        cells = by_example(batch.scored).sum(1)
        wrong = batch.differences(batch.predict(out.mean_logits))
        counts = cells > 0
        values = [
            counts,
            ~out.finite,
            (wrong == 0) & out.finite & counts,
            cells,
            (cells - wrong) * out.finite,
            batch.loss(out.mean_logits),
            batch.weight,
        ]
        for name, metric in self._metrics.items():
            value = metric(out.mean_logits, batch.target)
            if not isinstance(value, Tensor) or value.shape != counts.shape:
                raise InputError(
                    f"the metric {name!r} must return a tensor with one number for each example"
                )
            values.append(torch.where(counts, value.to(counts.device), 0))
        return torch.stack([each.sum(dtype=dtype) for each in values])

    def _figures(self, sums: list[float]) -> dict[str, float]:
        examples, non_finite, solved, cells, right_cells, loss, weight, *metrics = sums
        if non_finite:
            message = "validation examples turned non-finite (NaN or overflow), and count as wrong"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        examples = max(1, examples)
        loss /= max(1, weight)
        return {
            "accuracy": solved / examples,
            "cell_accuracy": right_cells / max(1, cells),
            "loss": loss,
            **self._setup.task.figures_from_loss(loss),
            **{name: total / examples for name, total in zip(self._metrics, metrics, strict=True)},
        }
