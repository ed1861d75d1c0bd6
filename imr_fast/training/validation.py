"""Validation by the paper's protocol (appendix B.3)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast import distributed
from imr_fast.core import trees
from imr_fast.core.answers import Answers
from imr_fast.core.devices import upload
from imr_fast.core.reasoner import Reasoner, device_of
from imr_fast.core.state import by_example
from imr_fast.core.task import Task
from imr_fast.data.dataset import DataSet
from imr_fast.data.hashing import seeds_for
from imr_fast.engine.output import Output
from imr_fast.engine.rollout import rollout
from imr_fast.training.relay import read_last
from imr_fast.training.sampler import Stream
from imr_fast.training.settings import Settings


def validation_window(settings: Settings) -> dict[str, Any]:
    if settings.validation_depth is not None:
        return settings.averaging(settings.validation_depth, 0)
    depth = settings.outer_steps * settings.depth
    return settings.averaging(depth, depth - settings.depth + settings.burn_in)


@torch.no_grad()
def validate(
    models: Sequence[Reasoner], task: Task, data: DataSet, settings: Settings, size: int
) -> list[dict[str, float]]:
    """Accuracies and task loss. Each example has the same start and noise at every validation.

    Models after the first are other heads on its block, and read its last state.
    """
    (part,), device = data.parts, device_of(models[0])
    mine = np.arange(distributed.rank(), len(part), distributed.world_size())
    sums = upload(np.zeros((len(models), 6)), device)
    for first in range(0, len(mine), size):
        rows = mine[first : first + size]
        x, target = trees.to(part.batch(rows), device)
        out = rollout(
            models[0],
            x,
            **validation_window(settings),
            noise=settings.noise,
            seeds=seeds_for(settings.seed, Stream.VALIDATION, rows),
            backend=settings.backend,
        )
        outs = [out, *(read_last(model, x, out.state, settings.backend) for model in models[1:])]
        answers = Answers(task, x, target)
        sums += torch.stack([_sums(answers, each, sums.dtype) for each in outs])
    return [_shares(*each) for each in distributed.add_up(sums).tolist()]


def _sums(answers: Answers, out: Output, dtype: torch.dtype) -> Tensor:
    cells = by_example(answers.scored).sum(1)
    wrong = answers.differences(answers.predict(out.mean_logits))
    solved, right = (wrong == 0) & out.finite & (cells > 0), (cells - wrong) * out.finite
    figures = solved, right, cells, answers.loss(out.mean_logits), answers.weight, cells > 0
    return torch.stack([each.sum(dtype=dtype) for each in figures])


def _shares(
    solved: float, right: float, cells: float, loss: float, weight: float, examples: float
) -> dict[str, float]:
    loss, share = loss / max(1, weight), right / max(1, cells)
    return {"accuracy": solved / max(1, examples), "cell_accuracy": share, "loss": loss}


def merit(figures: dict[str, float], settings: Settings) -> list[float]:
    """Higher is better. A tie keeps the initial head in fine-tuning, and else goes by the loss."""
    loss = figures["loss"] if np.isfinite(figures["loss"]) else 1e300
    if settings.select == "loss":
        return [-loss]
    return [figures["accuracy"]] if settings.method == "finetune" else [figures["accuracy"], -loss]
