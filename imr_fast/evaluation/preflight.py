"""Trying a model on its data and task before any work is spent, and what a reader must be told."""

import contextlib
import copy
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from imr_fast import names, tasks
from imr_fast.core.model import Reasoner, device_of, evaluating, info_of, provenance_of, tensors_of
from imr_fast.core.noise import seeded, seeds_for
from imr_fast.core.task import LabelledBatch, Task, overrides, targets_are_classes
from imr_fast.core.tensors import by_example, tensors_in, to_device
from imr_fast.data.dataset import IGNORE, SAMPLE, DataSet, Dtypes, Part
from imr_fast.engine.lyapunov import FIXED_BELOW, Tangents, push_forward
from imr_fast.engine.trajectory import Trajectory
from imr_fast.errors import BackendError, InputError, check_count, naming
from imr_fast.evaluation.job import Job, Metric, dtype_of
from imr_fast.kernels import registry
from imr_fast.reports.report import Row
from imr_fast.tasks.text import Text

ROUNDINGS = 8  # by which the updates of a state at rest may still move it


@dataclass(frozen=True)
class Compatible:
    """A model's data and task, once they are known to fit it.

    Attributes:
        data: In the dtypes that the model and the task take.
        task: With the model's own `predict`, unless the user's task has one.
        samples: For each part, its longest example after one update.
        classes: Their number, or None where the logits are not those of classes.
        has_loss: Whether the task's loss can be computed.
    """

    data: DataSet
    task: Task
    samples: list[Trajectory]
    classes: int | None
    has_loss: bool


# The model on its data


def task_asked(model: object, asked: tasks.Asked) -> Task | None:
    """Return the task that the caller names, or None. A model of an own task needs one."""
    trained = provenance_of(model).task
    if asked is None and names.is_code(trained):
        raise InputError(
            f"the model was trained on the task {trained!r}, and nothing that a file names is "
            "imported. Pass it as task= or --task package.module:name, or auto for a built-in one"
        )
    return tasks.named(asked)


def choose_task(
    model: object, data: DataSet, asked: Task | None, *, as_trained: bool
) -> tuple[Task, str]:
    """Return the task to use, and a phrase that says why.

    Args:
        as_trained: If none was `asked`, prefer the model's own to the one that the data suggests.
    """
    trained = provenance_of(model).task
    if asked is None and as_trained and trained in tasks.TASKS:
        with contextlib.suppress(InputError):  # the data has another shape
            return tasks.choose(tasks.named(trained), data, model)[0], f"task {trained}, as trained"
    return tasks.choose(asked, data, model)


def check_compatible(model: Reasoner, data: DataSet, task: Task, backend: str) -> Compatible:
    """Run one example of each part for one update, and refuse a model that does not fit."""
    has_own_loss = overrides(task, "loss")
    if not has_own_loss:
        with seeded(0), naming(data.name):
            check_whole(data.parts[0].read(data.parts[0].sample())[1])
    data, samples = try_out(model, data, backend, real_targets=has_own_loss)
    with evaluating(model), seeded(0):
        logits, x, target = _last_logits(samples[0], data.parts[0])
        task = with_prediction(task, model, logits, x, target.shape)
        if not targets_are_classes(task, logits, x):
            floats = data.parts[0].dtypes.floats
            data = data.with_dtypes(Dtypes(floats, real_targets=True, float_targets=True))
        with naming(f"{data.name}: the model does not fit this data"):
            pairs = zip(samples, data.parts, strict=True)
            classes = [_check_logits(task, *pair, data.classes) for pair in pairs]
    return Compatible(data, task, samples, classes[0], has_own_loss or None not in classes)


def try_out(
    model: Reasoner, data: DataSet, backend: str, *, real_targets: bool = False
) -> tuple[DataSet, list[Trajectory]]:
    """Return the data in dtypes that the model takes, and each part's longest example in flight.

    Those are the usual dtypes; or the data's own, if the model refuses the usual ones.
    """
    device = device_of(model)
    if backend == "auto" and registry.gpu_of(device):
        backend = "reference"  # it would check the kernels for a batch of one, for seconds
    weights = [each for each in tensors_of(model) if isinstance(each, torch.nn.Parameter)]
    is_double = any(weight.dtype == torch.float64 for weight in weights)
    data = data.for_model(model)
    errors: list[Exception] = []
    for floats in (torch.float64 if is_double else torch.float32, None):
        typed = data.with_dtypes(Dtypes(floats, real_targets))
        samples = []
        try:
            with evaluating(model), seeded(0, device):
                for part in typed.parts:
                    x = to_device(_longest(part)[0], device)
                    samples.append(Trajectory(model, x, seeds=seeds_for(0), backend=backend))
                    samples[-1].advance(1)
            return typed, samples
        except (InputError, RuntimeError, IndexError, TypeError) as error:
            errors.append(error)
    first = errors[0]
    is_about_data = not isinstance(first, BackendError | torch.OutOfMemoryError | TypeError)
    if is_about_data and not str(first).startswith("backend"):
        raise InputError(f"{data.name}: the model does not fit this data: {first}") from first
    raise first


def _longest(part: Part) -> tuple[Any, Tensor]:
    if part.lengths is None:
        return part.batch([0])
    return part.batch([part.lengths.argmax()], int(part.lengths.max()))


def _last_logits(sample: Trajectory, part: Part) -> tuple[Tensor, Any, Tensor]:
    """Return a sample's logits, x and target; of a few tokens, if the head takes them apart."""
    target = _longest(part)[1].to(device_of(sample.model))
    if not info_of(sample.model).tokenwise_readout or target.shape != sample.x.shape:
        return sample.last_logits(), sample.x, target
    features, x, target = (
        each[:, :8] for each in (cast(Tensor, sample.loop.last), sample.x, target)
    )
    return sample.dynamics.readout(features)[0], x, target


def with_prediction(
    task: Task, model: Reasoner, logits: Tensor, x: Any, shape: torch.Size | None
) -> Task:
    """Give the task the model's `predict`, where the user's task leaves that open and it fits.

    Args:
        shape: That of the targets for `x`, if there are any.
    """
    predicts_itself = overrides(task, "predict") or task.class_axis != Task.class_axis
    if predicts_itself and not isinstance(task, tasks.BuiltinTask):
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


def _check_logits(task: Task, sample: Trajectory, part: Part, expected: int | None) -> int | None:
    """Refuse logits that do not suit the targets. Return their number of classes, if any."""
    logits, x, target = _last_logits(sample, part)
    shape = task.predict(logits, x).shape
    if shape != target.shape:
        raise InputError(
            f"it predicts {tuple(shape[1:])} from logits {tuple(logits.shape[1:])}, and labels "
            f"are {tuple(target.shape[1:])}; a Task can set class_axis, or its own predict"
        )
    if overrides(task, "loss"):
        LabelledBatch(task, x, target).loss(logits)
        return None
    classes = _classes(task, logits, shape)
    if None not in (classes, expected) and classes != expected:
        raise InputError(f"the model has {classes} classes, and the data {expected}")
    return classes


# The data's values


def check_values(
    model: Reasoner, x: Any, target: Tensor | None = None, classes: int | None = None
) -> None:
    """Refuse a batch's tokens or targets that are out of range, while it is on the host."""
    info = info_of(model)
    if info.vocab_size and isinstance(x, tuple | list):
        x, identifiers = x
        count = info.puzzle_embeddings
        outside = identifiers[(identifiers < 0) | (identifiers >= count)]
        if count and len(outside):
            raise InputError(
                f"holds the puzzle identifier {int(outside[0])}, but the model knows identifiers "
                f"0 to {count - 1}; a new trm or hrm has an embedding for each"
            )
    none = torch.zeros((), dtype=torch.int64)
    tokens = x.aminmax() if info.vocab_size else (none, none)
    largest = none if target is None or classes is None else target.max()
    least, most, largest = torch.stack([*tokens, largest]).tolist()
    lowest = IGNORE if info.takes_padding else 0
    if info.vocab_size and not lowest <= least <= most < info.vocab_size:
        raise InputError(
            f"holds the token {least if least < lowest else most}, but the model knows tokens "
            f"0 to {info.vocab_size - 1}"
        )
    _check_class(largest, classes)


def _check_class(largest: Any, classes: int | None) -> None:
    if classes is not None and largest >= classes:
        raise InputError(f"holds the target {largest}, and the model has only {classes} classes")


def check_whole(labels: Tensor) -> None:
    """Refuse real-valued labels that cannot be classes."""
    if labels.is_floating_point():
        others = labels[labels.isinf() | (labels.frac().abs() > 0)]
        if len(others):
            raise InputError(
                f"its targets are not whole numbers, and so not classes: one is {others[0]:g}. For "
                "regression, pass a Task with its own loss and predict"
            )


@dataclass(frozen=True)
class Targets:
    """What a look at all of the targets has shown.

    Attributes:
        is_scored: For each example, whether any of its cells counts.
        are_bits: Whether all are 0 or 1.
    """

    is_scored: np.ndarray
    are_bits: bool


def check_targets(compatible: Compatible) -> Targets:
    """Read every target. Refuse one that is no class of the model's, and data with none at all."""
    data, task = compatible.data, compatible.task
    is_scored = []
    are_bits = True
    with seeded(0), naming(data.name):
        for part in data.parts:
            is_rounded = part.read([0])[1].is_floating_point() and not part.dtypes.real_targets
            for first in range(0, len(part), SAMPLE):
                rows = slice(first, first + SAMPLE)
                if is_rounded:
                    check_whole(part.read(rows)[1])
                target = part.batch(rows)[1]
                scored = task.scored(target)
                if compatible.classes is not None:
                    _check_class(int(target.where(scored, 0).max()), compatible.classes)
                is_scored.append(by_example(scored).any(1).numpy())
                are_bits = are_bits and bool(((target == 0) | (target == 1)).all())
        if not any(some.any() for some in is_scored):
            raise InputError("no target is scored, since all are negative or ignored")
    return Targets(np.concatenate(is_scored), are_bits)


# The options


def check_metrics(metrics: Mapping[str, Metric] | None) -> Mapping[str, Metric]:
    """Return the user's metrics, once they are known to be functions with names."""
    if not metrics:
        return {}
    if not isinstance(metrics, Mapping) or not all(
        isinstance(name, str) and callable(metric) for name, metric in metrics.items()
    ):
        raise InputError("metrics must map names to functions of (logits, target)")
    return metrics


def check_options(job: Job, compatible: Compatible) -> None:
    """Refuse an option or a metric that cannot work for this model and data."""
    options, sample = job.options, compatible.samples[0]
    if options.picture_example is not None:
        check_count("picture_example", options.picture_example, 0, len(compatible.data) - 1)
    if options.halt and sample.mean()[1] is None:
        raise InputError("halt needs a model with a halting head, such as EqR or ImR(halt=...)")
    if options.max_confidence and not info_of(job.model).has_confidence:
        raise InputError("max_confidence needs a Deep Thinking model")
    with seeded(0, job.device):
        if options.lyapunov:
            vectors = Tangents(sample.state, 1).vectors()
            push_forward(sample.differentiable(), sample.state, 0, vectors)
        logits, x, target = _last_logits(sample, compatible.data.parts[0])
        job.measure(LabelledBatch(job.task, x, target), logits)


# Notes for the report


def idle_options(job: Job, sample: Trajectory) -> list[str]:
    """Return a sentence for each option that can have no effect, and warn of it."""
    options = job.options
    notes = []
    first_look = (job.burn_in // options.halt_every + 1) * options.halt_every
    if options.halt and first_look >= options.depth:
        notes.append(
            f"--halt can stop nothing by depth {options.depth:,}, since its first look is at depth "
            f"{first_look:,}; lower --halt-every."
        )
    last_look = options.depth - options.window
    if options.early_stop and last_look < max(3 * options.window, job.burn_in + 1):
        notes.append(
            f"--early-stop can stop nothing by depth {options.depth:,}, since it compares three "
            f"windows of {options.window:,} updates after any burn-in; lower --window."
        )
    if options.restarts > 1 and not options.noise and not _restarts_differ(sample):
        notes.append(
            "--restarts repeats one trajectory: the start is fixed, and there is no noise."
        )
    for note in notes:
        warnings.warn(note, stacklevel=5)
    return notes


def _restarts_differ(sample: Trajectory) -> bool:
    with seeded(1, device_of(sample.model)):
        other = Trajectory(sample.model, sample.x, seeds=seeds_for(1), backend=sample.backend)
        other.advance(1)
    return not all(map(torch.equal, tensors_in(sample.state), tensors_in(other.state)))


def notes_on_model(job: Job) -> list[str]:
    """Say what loading guessed, what the model was trained on, and what limits its stability."""
    provenance = provenance_of(job.model)
    notes = list(provenance.assumptions)
    if provenance.readout == "mean":
        notes.append(
            "The model was trained on the mean readout. Its last state was not trained to answer, "
            "so it is no baseline for the mean; compare with a model that was trained on the last."
        )
    elif provenance.readout == "last":
        notes.append("The model was trained on the last state, and not on the mean readout.")
    if isinstance(job.task, Text):
        return notes  # its report shows no stability of whole examples
    depth = job.options.depth
    if job.is_scored[depth - job.stability_window + 1 :].sum() == 1 < job.stability_window:
        notes.append("Only one depth of the stability window is scored, so all count as stable.")
    elif job.stability_window == depth:
        notes.append(
            "The stability window reaches back to depth 1, so only an answer that never changed "
            "counts as stable; lower --stability-window, or go deeper."
        )
    return notes


def notes_on_data(model: object, data: DataSet, targets: Targets, seen: int | None) -> list[str]:
    """Say what reading guessed, and which examples are left out or were `seen` in training."""
    notes = [*data.assumptions, *unused_identifiers(model, data)]
    unscored = int((~targets.is_scored).sum())
    if unscored:
        notes.append(f"{unscored:,} examples have no scored target, and are left out.")
    if seen:
        notes.append(overlap_note(seen, len(data)))
    return notes


def unused_identifiers(model: object, data: DataSet) -> list[str]:
    """Return a sentence if the data tells its puzzles apart, and the model cannot."""
    if data.puzzle_count == 1 or info_of(model).takes_puzzle_identifiers:
        return []
    return [
        f"The data's {data.puzzle_count:,} puzzle identifiers are not used: the model has no "
        "embedding for each. A new --model trm or hrm would."
    ]


def overlap_note(seen: int, examples: int) -> str:
    return f"{seen:,} of the {examples:,} test examples overlap with those that were trained on."


def rounding_notes(model: object, sample: Trajectory, rows: list[Row]) -> list[str]:
    """Return a sentence if rounding alone could move examples across the residual's threshold."""
    dtypes = [dtype_of(model), sample.dynamics.watched(sample.state).dtype]
    real = [dtype for dtype in dtypes if isinstance(dtype, torch.dtype) and dtype.is_floating_point]
    coarsest = max(real, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)
    blur = ROUNDINGS * torch.finfo(coarsest).eps
    residuals = [row.residual for row in rows if row.residual and not row.rerun_in_float32]
    near = sum(abs(residual - FIXED_BELOW) < blur for residual in residuals)
    if blur >= FIXED_BELOW:
        affected = "any example"
    elif near and coarsest.itemsize == 2:
        affected = f"{near:,} of the examples"
    else:
        return []
    return [
        f"In {str(coarsest).removeprefix('torch.')}, rounding alone could move the residual of "
        f"{affected} across the threshold of {FIXED_BELOW}, and so change which are fixed. "
        "Check the non-fixed rate with --precision float32."
    ]
