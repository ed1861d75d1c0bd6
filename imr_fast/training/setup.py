"""From the settings to a model, a task and data that are known to fit each other."""

import copy
import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from imr_fast import distributed, names, randomness, tasks
from imr_fast.checkpoints import own
from imr_fast.checkpoints.loading import load
from imr_fast.core import trees
from imr_fast.core.reasoner import Trainable
from imr_fast.core.state import State
from imr_fast.core.task import Task
from imr_fast.data.dataset import SAMPLE, DataSet
from imr_fast.data.hashing import seeds_for
from imr_fast.engine.output import Output
from imr_fast.engine.replay import leaves_behind
from imr_fast.engine.rollout import rollout
from imr_fast.errors import InputError, naming
from imr_fast.evaluation.checking import unscored_examples
from imr_fast.evaluation.fitting import Fit, evaluating, fit
from imr_fast.evaluation.precision import compute_in
from imr_fast.models import FAMILIES
from imr_fast.models.base import Model
from imr_fast.models.family import Inputs
from imr_fast.tasks.overlap import seen_after
from imr_fast.tasks.sources import first_that_fits
from imr_fast.training.memory import check_room
from imr_fast.training.settings import Settings
from imr_fast.training.splits import Splits, for_validation, training_splits
from imr_fast.training.supplied import Supplied, not_imported

BYTES_A_WEIGHT = 16  # at the least, with its gradient and two moments

Stored = tuple[own.Sections, dict[str, Any]]


@dataclass(frozen=True)
class Setup:
    model: Trainable  # on its device
    precision: AbstractContextManager[Any]  # the model runs within this
    task: Task
    is_assumed: bool
    assumption: str
    train: Fit  # its task has the run's loss
    validation: DataSet
    start_only: set[Tensor]  # weights that an update reaches only through a new example's start
    digest: str  # of the training data


def dtype_of(settings: Settings, model: Trainable, device: torch.device) -> torch.dtype | None:
    """None for another's model, which by default stays as it is."""
    if settings.precision != "auto":
        return getattr(torch, settings.precision)
    if not isinstance(model, Model):
        return None
    native_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if native_bfloat16 else torch.float32


def _values(splits: tuple[DataSet, ...], pick: Callable[[Any, Tensor], Any]) -> int:
    """How many different values the data may hold, among those that `pick` takes."""
    largest = 0
    for part in (part for data in splits for part in data.parts):
        for first in range(0, len(part), SAMPLE):
            values = trees.tensors(pick(*part.read(slice(first, first + SAMPLE))))
            largest = max(largest, *(int(each.long().max()) for each in values))
    return largest + 1


def _inputs(*splits: DataSet) -> Inputs:
    """A second input with one number for each example is the puzzle's identifier."""
    x = trees.tensors(splits[0].parts[0].read([0])[0])
    stated = [part.puzzles.count for data in splits for part in data.parts if part.puzzles]
    is_pair = len(x) == 2 and x[1].dim() == 1

    @cache
    def tokens() -> int:
        with torch.device("cpu"):
            return splits[0].classes or _values(splits, lambda x, y: (trees.tensors(x)[0], y))

    puzzles = _values(splits, lambda x, _: trees.tensors(x)[-1]) if is_pair else 1
    return Inputs(tuple(x[0].shape[1:]), tokens, max([puzzles, *stated]))


def _model(
    settings: Settings,
    supplied: Supplied,
    stored: Stored | None,
    device: torch.device,
    *splits: DataSet,
) -> Trainable:
    if stored is not None:
        with naming(settings.out):
            if supplied.model is None:
                return own.restore(*stored, ema=False)
            return own.restore_into(supplied.model, stored[0], ema=False)
    if settings.init_config and not settings.init:
        raise InputError("init_config changes the model of --init, and there is none")
    if supplied.model is None and names.is_code(settings.model):
        raise not_imported("model", settings.model)
    if settings.init is not None:
        return load(settings.init, config=settings.init_config, model=supplied.model)
    if supplied.model is not None:
        return supplied.model
    sizes = dataclasses.asdict(settings), _inputs(*splits)
    with torch.device("meta"):
        weights = sum(w.numel() for w in FAMILIES[settings.model].build(*sizes).parameters())
    check_room(f"a model with {weights:,} weights", BYTES_A_WEIGHT * weights, device, "--width")
    with randomness.seeded(settings.seed):
        return FAMILIES[settings.model].build(*sizes)


def _task(
    settings: Settings, supplied: Supplied, stored: Stored | None, data: DataSet, model: Trainable
) -> tuple[Task, str]:
    asked = supplied.task or tasks.named(settings.task)  # which names no code by now
    if stored is None:
        return tasks.choose(asked, data, model)
    run = stored[1]["run"]
    if (earlier := run.get("task") or tasks.as_in_release_1(data)) is None:
        return tasks.choose(asked, data, model)
    if asked is None and names.is_code(earlier):
        raise not_imported("task", earlier)
    # Only the class counts, since a script is __main__ in one run and a module in the next.
    if asked is not None and tasks.name_of(asked).split(":")[-1] != earlier.split(":")[-1]:
        raise InputError(
            f"{settings.out}: the run has the task {earlier!r}, and cannot be resumed with "
            f"{tasks.name_of(asked)!r}"
        )
    return asked or tasks.TASKS[earlier](), f"task {earlier}, as before"


def try_rollout(
    model: Trainable,
    fitted: Fit,
    precision: AbstractContextManager[Any],
    batch: int,
    depth: int = 1,
    grad_steps: int = 1,
    state: State | None = None,
) -> Output:
    """With plain autograd, on copies of one example. It changes nothing."""
    device = trees.tensors(fitted.samples[0].x)[0].device
    options: dict[str, Any] = {"backend": "reference", "lean": False, "state": state}
    with evaluating(model), randomness.seeded(0, device), torch.enable_grad(), precision:
        x, seeds = (
            trees.to(fitted.data.parts[0].batch([0] * batch)[0], device),
            seeds_for(range(batch)),
        )
        return rollout(model, x, depth=depth, grad_steps=grad_steps, seeds=seeds, **options)


def _weights_behind(out: Output) -> set[Tensor]:
    outputs = trees.tensors((out.mean_logits, out.halt_logit))
    return {weight for z in outputs for weight in leaves_behind(z)}


def _check_trainable(
    model: Trainable, fitted: Fit, precision: AbstractContextManager[Any]
) -> Output:
    """What only training needs: a loss, states that slots can carry, and no stray weights."""
    data = fitted.data
    if not fitted.has_loss:
        raise InputError(
            f"{data.name}: the model's logits have no axis of classes; pass a Task with a loss"
        )
    out = try_rollout(model, fitted, precision, 3)
    if any(part.shape[:1] != (3,) for part in trees.tensors(out.state)):
        raise InputError("to be trained, every tensor of the state must begin with the batch axis")
    if stray := list(_weights_behind(out) - set(model.parameters())):
        raise InputError(
            f"the model uses a weight of shape {tuple(stray[0].shape)} that is not among its "
            "parameters, and would be neither trained nor saved; make its owner an attribute"
        )
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("the model has no parameter to train")
    return out


def set_up(
    settings: Settings,
    supplied: Supplied,
    device: torch.device,
    stored: Stored | None = None,
    splits: Splits = training_splits,
) -> Setup:
    attempt = partial(_set_up, settings, supplied, device, stored, splits)
    return first_that_fits(settings.data, attempt)


def _set_up(
    settings: Settings,
    supplied: Supplied,
    device: torch.device,
    stored: Stored | None,
    splits: Splits,
    source: str,
) -> Setup:
    train, candidates = splits(settings, supplied.data, source)
    model = _model(settings, supplied, stored, device, train, candidates).to(device)
    train, candidates = train.for_model(model), candidates.for_model(model)
    digest = train.digest()
    distributed.check_same("training data", digest)
    if stored is not None and stored[1]["run"]["data_sha256"] != digest:
        raise InputError(f"{settings.data}: is not the data that this run was trained on")
    precision = compute_in(model, dtype_of(settings, model, device))
    task, assumption = _task(settings, supplied, stored, train, model)
    # The caller's own examples are taken as they are.
    seen = None if {"data", "validation_data"} & supplied.data.keys() else train
    validation = for_validation(candidates, seen, task, settings.validation_examples)
    with precision:
        fitted, checked = (fit(model, data, task, "reference") for data in (train, validation))
    unscored_examples(checked.data, checked.task)
    earlier = getattr(model, "_trained_on", {})
    vars(model)["_trained_on"] = seen_after(earlier, task, train.parts[0])
    out, start_only = _check_trainable(model, fitted, precision), set()
    if settings.method == "deep-supervision" and settings.grad_steps == settings.depth:
        carried = try_rollout(model, fitted, precision, 3, state=out.state)
        start_only = _weights_behind(out) - _weights_behind(carried)
    distributed.share(own.storable(model).values())  # each process may have drawn its own
    trained = copy.copy(fitted.task)
    trained._stablemax = settings.loss == "stablemax"
    fitted = dataclasses.replace(fitted, task=trained)
    is_assumed = supplied.task is None and settings.task == "auto"
    return Setup(
        model, precision, task, is_assumed, assumption, fitted, checked.data, start_only, digest
    )
