"""Opening the model and the task that a command names."""

import sys
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from imr_fast import names, randomness, tasks
from imr_fast.checkpoints.loading import load, training_record
from imr_fast.core.reasoner import Trainable, device_of, trainable
from imr_fast.core.task import Task
from imr_fast.errors import InputError
from imr_fast.kernels import cards
from imr_fast.models.base import Model

Precision = Literal["auto", "float32", "bfloat16", "float16", "float64"]


def find_code_here(*given: object) -> None:
    """As `python -m` does, for the flags that name code."""
    if any(map(names.is_code, given)) and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def open_model(
    checkpoint: str,
    factory: str | None,
    device: torch.device | str,
    dtype: torch.dtype | None,
    ema: bool = True,
) -> Trainable:
    """`dtype` is the precision that was asked for, which the weights must not fall short of."""
    dtype = dtype if dtype == torch.float64 else None
    if factory is None:
        return load(checkpoint, device=device, dtype=dtype, ema=ema)
    find_code_here(factory)
    with randomness.seeded(0):
        module = trainable(names.build(factory, nn.Module))
    return load(checkpoint, device=device, ema=ema, model=module.to(dtype))


def open_task(checkpoint: str, asked: str | None) -> Task | None:
    """None lets the data tell."""
    earlier = training_record(checkpoint).get("task") if asked is None else None
    if names.is_code(earlier):
        raise InputError(
            f"{checkpoint}: was trained on the task {earlier!r}, and nothing that a file names is "
            "imported. Pass --task package.module:name, or --task auto for a built-in one"
        )
    find_code_here(asked)
    return tasks.named(asked)


def named_dtype(precision: Precision) -> torch.dtype | None:
    return None if precision == "auto" else getattr(torch, precision)


def fastest_dtype(model: Trainable) -> torch.dtype | None:
    """16 bits on a GPU; or None for another's model, which stays as it is."""
    if not isinstance(model, Model):
        return None
    card = cards.card_of(device_of(model))
    if card is None or (model._gpu_dtype == torch.bfloat16 and card.capability < 80):
        return torch.float32
    return model._gpu_dtype
