"""Trying a model on its data and task, before any work is spent on them."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from imr_fast import randomness
from imr_fast.core import trees
from imr_fast.core.answers import Answers
from imr_fast.core.reasoner import Reasoner, device_of, modules_of, tensors_of
from imr_fast.core.task import Task, overrides
from imr_fast.data.dataset import DataSet, Dtypes, Part
from imr_fast.data.hashing import seeds_for
from imr_fast.engine.trajectory import Trajectory
from imr_fast.errors import BackendError, InputError
from imr_fast.kernels import cards


@dataclass(frozen=True)
class Fit:
    data: DataSet  # in the dtypes that the model takes
    task: Task  # with the model's own `predict`, unless the user's task has one
    samples: list[Trajectory]  # for each part, one example after one update
    classes: int | None  # None where the logits are not those of classes
    has_loss: bool


@contextlib.contextmanager
def evaluating(model: object) -> Iterator[None]:
    """Eval mode and no gradient, for a while."""
    modes = {module: module.training for module in modules_of(model)}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def check_values(
    model: Reasoner, x: Any, target: Tensor | None = None, classes: int | None = None
) -> None:
    """Of a batch on the host, so that the device need not be asked."""
    tokens = getattr(model, "_input_tokens", None)
    if tokens and isinstance(x, tuple | list):
        x, identifiers = x
        count = getattr(model, "_puzzles", 1) if getattr(model, "prefix", None) is not None else 0
        if count and len(outside := identifiers[(identifiers < 0) | (identifiers >= count)]):
            raise InputError(
                f"holds the puzzle identifier {int(outside[0])}, but the model knows identifiers "
                f"0 to {count - 1}; a new trm or hrm has an embedding for each"
            )
    none = torch.zeros((), dtype=torch.int64)
    largest = none if target is None or classes is None else target.max()
    least, most, largest = torch.stack([*(x.aminmax() if tokens else [none] * 2), largest]).tolist()
    if tokens and not 0 <= least <= most < tokens:
        raise InputError(
            f"holds the token {least if least < 0 else most}, but the model knows tokens "
            f"0 to {tokens - 1}"
        )
    if classes is not None and largest >= classes:
        raise InputError(f"holds the target {largest}, and the model has only {classes} classes")


def _sample(model: Reasoner, part: Part, backend: str) -> Trajectory:
    if backend == "auto" and cards.card_of(device_of(model)):
        backend = "reference"  # it would check the kernels for a batch of one, for seconds
    x = trees.to(part.batch([0])[0], device_of(model))
    sample = Trajectory(model, x, seeds=seeds_for(0), backend=backend)
    sample.advance(1)
    return sample


def try_out(
    model: Reasoner, data: DataSet, backend: str, real_targets: bool = False
) -> tuple[DataSet, list[Trajectory]]:
    """The data in the usual dtypes; or in its own, if the model refuses those."""
    weights = [w for w in tensors_of(model) if isinstance(w, torch.nn.Parameter)]
    floats = torch.float64 if any(w.dtype == torch.float64 for w in weights) else torch.float32

    def attempt(floats: torch.dtype | None) -> tuple[DataSet, list[Trajectory]]:
        typed = data.for_model(model).with_dtypes(Dtypes(floats, real_targets))
        with evaluating(model), randomness.seeded(0, device_of(model)):
            return typed, [_sample(model, part, backend) for part in typed.parts]

    try:
        try:
            return attempt(floats)
        except (RuntimeError, IndexError, TypeError) as error:
            with contextlib.suppress(Exception):
                return attempt(None)
            raise error
    except (InputError, RuntimeError, IndexError) as error:
        is_ours = isinstance(error, BackendError | torch.OutOfMemoryError)
        if is_ours or str(error).startswith("backend"):
            raise
        raise InputError(f"{data.name}: the model does not fit this data: {error}") from error


def with_prediction(
    task: Task, model: Reasoner, logits: Tensor, x: Any, shape: torch.Size | None
) -> Task:
    """The task, with the model's `predict` where the user's task leaves that open and it fits."""
    if task._name is None and (overrides(task, "predict") or task.class_axis != Task.class_axis):
        return task
    if shape is not None and model.predict(logits, x).shape != shape:
        return task
    task = copy.copy(task)
    vars(task)["predict"] = model.predict
    if shape is not None and _classes(task, logits, shape) is None and logits.dim() > 2:
        task.class_axis = 1 if task.class_axis == -1 else -1
    return task


def _classes(task: Task, logits: Tensor, shape: torch.Size) -> int | None:
    if logits.dim() != len(shape) + 1:
        return None
    *cells, classes = logits.movedim(task.class_axis, -1).shape
    return classes if tuple(cells) == shape and classes > 1 else None


def _check(task: Task, sample: Trajectory, target: Tensor, data: DataSet) -> int | None:
    logits = sample.last_logits()
    if (shape := task.predict(logits, sample.x).shape) != target.shape:
        raise InputError(
            f"it predicts {tuple(shape[1:])} from logits {tuple(logits.shape[1:])}, and labels "
            f"are {tuple(target.shape[1:])}; a Task can set class_axis, or its own predict"
        )
    classes = None if overrides(task, "loss") else _classes(task, logits, shape)
    if None not in (classes, data.classes) and classes != data.classes:
        raise InputError(f"the model has {classes} classes, and the data {data.classes}")
    if overrides(task, "loss"):
        Answers(task, sample.x, target).loss(logits)
    return classes


def fit(model: Reasoner, data: DataSet, task: Task, backend: str) -> Fit:
    """Refuse a model that does not fit the data."""
    real_targets = overrides(task, "loss")
    with randomness.seeded(0):
        labels = data.parts[0].read(data.parts[0].sample())[1]
    if labels.is_floating_point() and not real_targets and (labels != labels.round()).any():
        raise InputError(
            f"{data.name}: its targets are not whole numbers, and so not classes; for regression, "
            "pass a Task with its own loss and predict"
        )
    data, samples = try_out(model, data, backend, real_targets)
    with evaluating(model), randomness.seeded(0):
        targets = [part.batch([0])[1].to(device_of(model)) for part in data.parts]
        first = samples[0]
        task = with_prediction(task, model, first.last_logits(), first.x, targets[0].shape)
        try:
            classes = [_check(task, *pair, data) for pair in zip(samples, targets, strict=True)]
        except InputError as error:
            raise InputError(f"{data.name}: the model does not fit this data: {error}") from error
    return Fit(data, task, samples, classes[0], real_targets or None not in classes)
