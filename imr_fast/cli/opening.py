"""Opening the model and the task that a command names."""

import itertools
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import tyro
from torch import nn

from imr_fast import names, randomness, tasks
from imr_fast.checkpoints.finding import locate
from imr_fast.checkpoints.loading import load, training_record
from imr_fast.core.reasoner import Trainable, device_of, trainable
from imr_fast.core.task import Task
from imr_fast.errors import InputError
from imr_fast.files import path_of
from imr_fast.kernels import cards
from imr_fast.models.base import Model, title_of
from imr_fast.models.overrides import overrides_of

Precision = Literal["auto", "float32", "bfloat16", "float16", "float64"]
Config = Annotated[
    tuple[tuple[str, ...], ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="NAME=VALUE...")
]


def find_code_here(*given: object) -> None:
    """As `python -m` does, for the flags that name code."""
    if any(map(names.is_code, given)) and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def overrides_in(config: Config) -> dict[str, Any]:
    return {k: v for each in itertools.chain(*config) for k, v in overrides_of(each).items()}


def open_model(
    checkpoint: str,
    factory: str | None,
    device: torch.device | str,
    dtype: torch.dtype | None,
    config: Config,
    ema: bool = True,
) -> Trainable:
    """`dtype` is the precision that was asked for, which the weights must not fall short of."""
    dtype = dtype if dtype == torch.float64 else None
    options: dict[str, Any] = {"device": device, "ema": ema, "config": overrides_in(config)}
    if factory is None:
        return load(checkpoint, dtype=dtype, **options)
    find_code_here(factory)
    with randomness.seeded(0):
        module = trainable(names.build(factory, nn.Module))
    return load(checkpoint, model=module.to(dtype), **options)


def introduction(checkpoint: str, model: Trainable) -> str:
    file = locate(checkpoint).name if path_of(checkpoint).is_dir() else ""
    line = f"{Path(checkpoint, file) if file else checkpoint}: {title_of(model)}."
    if depths := getattr(model, "_upstream_depths", None):
        line += " Upstream's outer step is depth {}, and it evaluates at depth {}.".format(*depths)
    return line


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
