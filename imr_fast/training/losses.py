"""The task losses."""

import torch
from torch import Tensor

from imr_fast.data.dataset import IGNORE


def log_stablemax(logits: Tensor) -> Tensor:
    """log p over the last axis, for p ∝ x + 1 where x ≥ 0, else 1 / (1 − x). In float64."""
    x = logits.double()
    sign = torch.where(x >= 0, 1.0, -1.0)  # not x.sign(), which has no slope at 0
    scores = sign * (sign * x).log1p()
    return scores.log_softmax(-1)


def cell_weights(x: Tensor, target: Tensor) -> Tensor:
    """Each cell's weight in the task loss, which is a weighted mean over the whole batch.

    For images every open pixel counts alike. For tokens every example does.
    """
    if x.dim() == 4:
        return (x != 0).any(1).double()
    scored = (target != IGNORE).double()
    return scored / scored.sum(1, keepdim=True).clamp(min=1)


def task_loss(logits: Tensor, x: Tensor, target: Tensor, kind: str) -> Tensor:
    """The weighted sum of the cells' cross-entropies. Divide by the sum of all `cell_weights`."""
    if x.dim() == 4:
        logits = logits.movedim(1, -1)
    log_p = log_stablemax(logits) if kind == "stablemax" else logits.log_softmax(-1)
    chosen = log_p.gather(-1, target.clamp(min=0).unsqueeze(-1)).squeeze(-1)
    return -(chosen * cell_weights(x, target)).sum()


def is_solved(prediction: Tensor, target: Tensor) -> Tensor:
    """(batch,): whether the whole grid is right."""
    return ((prediction == target) | (target == IGNORE)).flatten(1).all(1)
