"""Validation by the paper's protocol (appendix B.3)."""

from typing import Any

import numpy as np
import torch

from imr_fast import distributed
from imr_fast.data.dataset import DataSet
from imr_fast.data.hashing import seeds_for
from imr_fast.evaluation.batch import device_of
from imr_fast.training import losses
from imr_fast.training.settings import Settings
from imr_fast.training.slots import Stream


def validation_window(settings: Settings) -> dict[str, Any]:
    if settings.validation_depth is not None:
        return settings.averaging(settings.validation_depth, 0)
    depth = settings.outer_steps * settings.depth
    return settings.averaging(depth, depth - settings.depth + settings.burn_in)


@torch.no_grad()
def validate(model: Any, data: DataSet, settings: Settings) -> dict[str, float]:
    """Accuracy and task loss. Each example has the same start and noise at every validation."""
    (part,), device = data.parts, device_of(model)
    mine = np.arange(distributed.rank(), len(part), distributed.world_size())
    size = settings.micro_batch or -(-settings.batch // distributed.world_size())
    sums = torch.zeros(3, dtype=torch.float64, device=device)
    for first in range(0, len(mine), size):
        rows = mine[first : first + size]
        x, target = (tensor.to(device) for tensor in part.batch(rows))
        out = model(
            x,
            **validation_window(settings),
            noise=settings.noise,
            seeds=seeds_for(settings.seed, Stream.VALIDATION, rows),
            backend=settings.backend,
        )
        sums[0] += (losses.is_solved(model.predict(out.mean_logits, x), target) & out.finite).sum()
        sums[1] += losses.task_loss(out.mean_logits, x, target, settings.loss)
        sums[2] += losses.cell_weights(x, target).sum()
    solved, loss, weight = distributed.add_up(sums).tolist()
    return {"accuracy": solved / len(part), "loss": loss / max(1, weight)}


def merit(figures: dict[str, float], settings: Settings) -> list[float]:
    """Higher is better. A tie keeps the initial head in fine-tuning, and else goes by the loss."""
    loss = figures["loss"] if np.isfinite(figures["loss"]) else 1e300
    if settings.select == "loss":
        return [-loss]
    return [figures["accuracy"]] if settings.method == "finetune" else [figures["accuracy"], -loss]
