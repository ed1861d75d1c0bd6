"""From a run's settings to a model, a task and data that are known to fit each other."""

import dataclasses
import functools
import secrets
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from imr_fast import distributed, migrate, names, tasks
from imr_fast.checkpoints.format import Checkpoint, build_model, fill_model, storable_weights
from imr_fast.core.model import (
    Trainable,
    head_parameters,
    info_of,
    provenance_of,
    roles_of,
    set_provenance,
    untie_head,
)
from imr_fast.core.noise import seeded
from imr_fast.core.task import Task
from imr_fast.core.tensors import copy_state, tensors_in
from imr_fast.data.dataset import SAMPLE, DataSet
from imr_fast.engine.recompute import leaves_behind
from imr_fast.errors import InputError, naming
from imr_fast.evaluation.job import compute_in
from imr_fast.evaluation.preflight import (
    Compatible,
    check_compatible,
    check_targets,
    choose_task,
    overlap_note,
    unused_identifiers,
)
from imr_fast.models import FAMILIES, Inputs, kind_of
from imr_fast.models.base import Model, title_of
from imr_fast.tasks.builtin import RuledTask, count_seen, seen_after
from imr_fast.training.algorithms import with_stablemax
from imr_fast.training.config import SIZES, Settings
from imr_fast.training.data import Sources
from imr_fast.training.memory import Probe, check_room
from imr_fast.training.optim import muon_matrices
from imr_fast.training.presets import PRESETS
from imr_fast.training.run_folder import RunRecord

BYTES_A_WEIGHT = 16  # at the least, with its gradient and two moments


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A run's settings, and the objects that they stand for.

    Attributes:
        model: The caller's own, or that of `init`. None if it is to be built or restored.
        is_own: Whether the caller brought the model.
        in_memory: The data that the caller brought, by the name of its setting.
        checkpoint: What a resumed run goes on from, and `record` is what it says of the run.
        base_sha256: As in RunRecord, and so is `attributes_sha256`.
    """

    settings: Settings
    model: Trainable | None
    is_own: bool
    task: Task | None
    in_memory: dict[str, Any]
    checkpoint: Checkpoint | None
    record: RunRecord | None
    base_sha256: str | None
    attributes_sha256: list[str]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """All that a Trainer needs.

    Attributes:
        settings: With the sizes that the model really has.
        precision: The model runs within this context, in `dtype`. None leaves a model its own.
        task: As training and validation use it, with the run's kind of cross-entropy.
        asked_task: The task if the user named it, and None if the data told.
        record: What the run's checkpoints are to say of it.
        splits: The training data and the candidates for validation, as they were read.
        test: None if the run ends with no evaluation.
        start_only: The weights that an update reaches only through a new example's start.
        trims_padding: Whether a micro-batch is cut to its longest sequence, which takes a read.
        summary: A phrase on the model, the data and the task.
        notes: Sentences that the user must see before the first update.
    """

    plan: Plan
    settings: Settings
    model: Trainable
    precision: AbstractContextManager[Any]
    dtype: torch.dtype | None
    task: Task
    asked_task: Task | None
    splits: tuple[DataSet, DataSet]
    train: Compatible
    validation: DataSet
    test: DataSet | None
    probe: Probe
    start_only: set[Tensor]
    uses_graphs: bool
    trims_padding: bool
    record: RunRecord
    summary: str
    notes: list[str]


def prepare(plan: Plan, device: torch.device, like: Setup | None = None) -> Setup:
    """Read a run's data, put its model on the device, and check all that can be checked.

    Args:
        like: A run on the same data, which is then not read again.
    """
    settings = plan.settings
    record = plan.record
    if record and settings.steps < record.step:
        raise InputError(f"{settings.out}: is at update {record.step}, past {settings.steps} steps")
    notes = _notes_on_schedule(settings, record)

    # The model and the data. One that exists says how the data is to be encoded.
    model = plan.model
    if model is None and plan.checkpoint is not None:
        with naming(settings.out):
            model = build_model(plan.checkpoint, ema=False)
    asked = _asked_task(plan)
    sources = Sources(settings, plan.in_memory, model, asked)
    splits = like.splits if like else _read_splits(sources, record)
    if model is None:
        model = _new_model(settings, splits, device)
        sources = dataclasses.replace(sources, model=model)
    elif record is None and settings.method != "finetune":
        notes += _grow_puzzle_table(model, splits[0])

    # The precision comes first, since a module in float32 would round a checkpoint in float64.
    dtype = training_dtype(settings, model, device)
    precision = compute_in(model.to(device), dtype)
    if plan.model is not None and plan.checkpoint is not None:
        with naming(settings.out):
            fill_model(model, plan.checkpoint, ema=False)
    elif settings.method == "finetune":
        untie_head(model)

    # The task, and whether all three fit each other.
    data, candidates = (each.for_model(model) for each in splits)
    data_sha256 = data.digest()
    distributed.check_same("training data", data_sha256)
    if record and record.data_sha256 != data_sha256:
        raise InputError(f"{settings.data}: is not the data that this run was trained on")
    task, reason = _task_of_run(plan, asked, model, data)
    with precision:
        train = check_compatible(model, data, task, "reference")
        validation = sources.validation_set(candidates, data, task)
        checked = check_compatible(model, validation, task, "reference")
    check_targets(checked)
    if data.parts[0].labels is not None:  # a Dataset's items are checked as they are drawn
        check_targets(train)
    probe = Probe(model, train, precision)
    start_only = _check_trainable(probe, settings, is_new=record is None)
    distributed.share(storable_weights(model).values())  # each process may have drawn its own
    with precision:
        _remember_training(model, settings, task, data, device)

    asked_task = task if plan.task is not None or settings.task != "auto" else None
    test = like.test if like else sources.test_set(checked.data)
    settings, idle = _with_real_sizes(settings, model, is_own=plan.is_own)
    if like is None:  # or else that run has said it all
        notes += [*provenance_of(model).assumptions, *data.assumptions, *validation.assumptions]
        notes += idle + unused_identifiers(model, train.data)
        if test is not None:
            with precision:
                notes += _check_test_data(model, test, asked_task)

    info = info_of(model)
    uses_graphs = settings.cuda_graph
    if uses_graphs is None:  # a built-in model has not asked for graphs of a user's task
        has_own_task = names.is_code(tasks.name_of(task))
        uses_graphs = info.cuda_graph and not (info.built_in and has_own_task)
    is_ragged = data.parts[0].lengths is not None
    noun = "puzzles" if isinstance(task, RuledTask) else "examples"
    return Setup(
        plan=plan,
        settings=settings,
        model=model,
        precision=precision,
        dtype=dtype,
        task=with_stablemax(train.task) if settings.loss == "stablemax" else train.task,
        asked_task=asked_task,
        splits=splits,
        train=train,
        validation=checked.data,
        test=test,
        probe=probe,
        start_only=start_only,
        uses_graphs=uses_graphs,
        trims_padding=is_ragged and info.head_only and not uses_graphs,
        record=RunRecord(
            settings=settings.stored(),
            task=tasks.name_of(task),
            wandb_id=(record and record.wandb_id) or secrets.token_hex(8),
            data_sha256=data_sha256,
            validation_sha256=checked.data.digest(),
            base_sha256=plan.base_sha256,
            attributes_sha256=plan.attributes_sha256,
        ),
        summary=(
            f"{title_of(model)}; {len(data.parts[0].bounds) - 1:,} {noun} of {data.name}, "
            f"{len(validation):,} for validation; {reason}"
        ),
        notes=list(dict.fromkeys(notes)),
    )


def not_imported(what: str, name: str) -> InputError:
    return InputError(
        f"the {what} is {name!r}, and nothing that a file names is imported. Pass it as "
        f"{what}=..., or on the command line --{what} package.module:name"
    )


def _notes_on_schedule(settings: Settings, record: RunRecord | None) -> list[str]:
    """Say so if updates are still to come after the learning rate's decay has ended."""
    end = settings.decay_steps
    if end is None or settings.steps <= max(end, record.step if record else 0):
        return []
    floor = f"From there to update {settings.steps:,} the learning rate stays at 2% of its peak."
    if record is None:
        return [f"The decay ends at update {end:,}, as --decay-steps says. {floor}"]
    return [
        f"The run keeps its stored schedule, whose decay ends at update {end:,}. {floor} For a "
        f"new schedule, start another run with --init {settings.out}."
    ]


def _read_splits(sources: Sources, record: RunRecord | None) -> tuple[DataSet, DataSet]:
    """Read the splits. A resumed run that held examples out goes on doing so."""
    splits = sources.train_and_validation()
    if record is None or sources.settings.validation_data is not None:
        return splits
    if splits[0].for_model(sources.model).digest() == record.data_sha256:
        return splits
    return sources.train_and_validation(hold_out=True)


def _asked_task(plan: Plan) -> Task | None:
    """Return the task that the user or the resumed run names, or None if the data is to tell."""
    settings = plan.settings
    record = plan.record
    asked = plan.task or tasks.named(settings.task)  # which names no code by now
    earlier = record.task if record else None
    if record is None and settings.method == "finetune" and asked is None:
        earlier = provenance_of(plan.model).task
    if asked is None and names.is_code(earlier):
        raise not_imported("task", str(earlier))
    if record is None or earlier is None:
        return asked
    # Only the class counts, since a script is __main__ in one run and a module in the next.
    if asked is not None and tasks.name_of(asked).split(":")[-1] != earlier.split(":")[-1]:
        raise InputError(
            f"{settings.out}: the run has the task {earlier!r}, and cannot be resumed with "
            f"{tasks.name_of(asked)!r}"
        )
    return asked or tasks.named(earlier)


def _task_of_run(
    plan: Plan, asked: Task | None, model: Trainable, data: DataSet
) -> tuple[Task, str]:
    """Return the task, and a phrase that says why."""
    if plan.record is not None:
        shape = tuple(data.parts[0].inputs.shape[1:])
        earlier = asked or tasks.named(migrate.unrecorded_task(shape, data.classes))
        if earlier is not None:
            return earlier, f"task {tasks.name_of(earlier)}, as before"
    return choose_task(model, data, asked, as_trained=plan.settings.method == "finetune")


def _new_model(settings: Settings, splits: tuple[DataSet, ...], device: torch.device) -> Trainable:
    """Build a built-in model that fits the data."""
    x = tensors_in(splits[0].parts[0].read([0])[0])
    # A second input with one number for each example is the puzzle's identifier.
    has_identifiers = len(x) == 2 and x[1].dim() == 1
    puzzles = _count_values(splits, lambda x, _: tensors_in(x)[1]) if has_identifiers else 1

    @functools.cache
    def tokens() -> int:
        with torch.device("cpu"):
            return splits[0].classes or _count_values(splits, lambda x, y: (tensors_in(x)[0], y))

    inputs = Inputs(tuple(x[0].shape[1:]), tokens, max(puzzles, *(s.puzzle_count for s in splits)))
    build = functools.partial(FAMILIES[settings.model].build, settings.stored(), inputs)
    with torch.device("meta"):
        weights = sum(weight.numel() for weight in build().parameters())
    check_room(f"a model with {weights:,} weights", BYTES_A_WEIGHT * weights, device, "--width")
    with seeded(settings.seed):
        return build()


def _count_values(splits: tuple[DataSet, ...], pick: Callable[[Any, Tensor], Any]) -> int:
    """Return one more than the largest of the values that `pick` takes from inputs and labels."""
    largest = 0
    for part in (part for data in splits for part in data.parts):
        for first in range(0, len(part), SAMPLE):
            values = tensors_in(pick(*part.read(slice(first, first + SAMPLE))))
            largest = max(largest, *(int(each.long().max()) for each in values))
    return largest + 1


def _grow_puzzle_table(model: Any, data: DataSet) -> list[str]:
    """Give a model a new table where the data has other puzzles than its own, as TRM does."""
    rows = info_of(model).puzzle_embeddings
    if rows <= 1 or data.puzzle_count <= 1:
        return []
    builds = {provenance_of(model).identifiers_sha256, data.identifiers_sha256()} - {None}
    if data.puzzle_count == rows and len(builds) <= 1:
        return []
    model.resize_puzzle_table(data.puzzle_count)
    return [
        f"{data.name}: has other puzzles than the {rows:,} that the model has embeddings for. The "
        f"model gets a new table of {data.puzzle_count:,} rows, each the mean of the old one."
    ]


def training_dtype(
    settings: Settings, model: Trainable, device: torch.device
) -> torch.dtype | None:
    """Return the dtype of the arithmetic, or None for a model that is to stay as it is."""
    if settings.precision != "auto":
        return getattr(torch, settings.precision)
    if not isinstance(model, Model):
        return None
    if settings.method == "finetune" and provenance_of(model).dtype != "bfloat16":
        return torch.float32  # bfloat16 would change the dynamics that the head is tuned on
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def _remember_training(
    model: Trainable, settings: Settings, task: Task, data: DataSet, device: torch.device
) -> None:
    """Give the model the provenance that its checkpoints will hold."""
    info = info_of(model)
    earlier = provenance_of(model)
    is_tuning = settings.method == "finetune"
    dtype: Any = next((weight.dtype for weight in model.parameters()), torch.float32)
    if info.has_compute_in:
        dtype = model.dtype
    elif torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    provenance = dataclasses.replace(
        earlier,
        readout=settings.readout,
        burn_in=settings.reading_burn_in,
        task=tasks.name_of(task),
        dtype=earlier.dtype if is_tuning else str(dtype).removeprefix("torch."),
        head_tuned=earlier.head_tuned or (is_tuning and not head_parameters(model, tied=True)),
        trained_on=seen_after(earlier.trained_on, task, data.parts[0]),
    )
    if info.takes_puzzle_identifiers and data.identifiers_sha256():
        provenance = dataclasses.replace(provenance, identifiers_sha256=data.identifiers_sha256())
    set_provenance(model, provenance)


def _weights_behind(*results: Any) -> set[Tensor]:
    return {weight for result in tensors_in(results) for weight in leaves_behind(result)}


def _check_trainable(probe: Probe, settings: Settings, *, is_new: bool) -> set[Tensor]:
    """Check what only training needs. Returns `Setup.start_only`."""
    model = probe.model
    data = probe.train.data
    info = info_of(model)
    if not probe.train.has_loss:
        raise InputError(
            f"{data.name}: the model's logits have no axis of classes; pass a Task with a loss"
        )
    if data.parts[0].lengths is not None and not info.takes_padding:
        raise InputError(
            f"{data.name}: its examples differ in shape; pad them, with negative targets for the "
            "padding, or give ImR a `mask`"
        )
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("the model has no parameter to train")
    if info.head_only:
        if settings.method != "finetune":
            raise InputError(f"only the head of a {info.title} can be trained: use finetune")
        return set()

    out = probe.rollout(batch=3)
    if any(part.shape[:1] != (3,) for part in tensors_in(out.state)):
        raise InputError("to be trained, every tensor of the state must begin with the batch axis")
    reached = _weights_behind(out.mean_logits, out.halt_logit)
    for stray in reached - set(model.parameters()):
        raise InputError(
            f"the model uses a weight of shape {tuple(stray.shape)} that is not among its "
            "parameters, and would be neither trained nor saved; make its owner an attribute"
        )
    if settings.method == "finetune" and is_new:  # a resumed run goes on as it began
        tuned = probe.rollout(grad_steps=0)
        shared = _weights_behind(tuned.mean_logits) & _weights_behind(out.state)
        shared &= roles_of(model).get("head", shared)
        if shared:
            raise InputError(
                f"the head shares {_names(model, shared)} with the dynamics, which fine-tuning "
                "must not change; give the head a copy, or make it the model's attribute `head`"
            )
    if settings.method != "deep-supervision" or settings.grad_steps == 0:
        return set()

    carried = probe.rollout(batch=3, state=copy_state(out.state))
    start_only = reached - _weights_behind(carried.mean_logits, carried.halt_logit)
    if settings.grad_steps == settings.depth:
        return start_only
    if start_only:
        out = probe.rollout(depth=settings.grad_steps + 1, grad_steps=settings.grad_steps)
        start_only -= _weights_behind(out.mean_logits, out.halt_logit)
    if start_only:
        warnings.warn(
            f"{_names(model, start_only)} will never be trained: only the starting state depends "
            f"on them, and the gradient reaches back {settings.grad_steps} of {settings.depth} "
            "updates. Let the step use the encoded input, or set grad_steps equal to depth",
            stacklevel=4,
        )
    return set()


def _names(model: Trainable, weights: set[Tensor]) -> str:
    return ", ".join(name for name, weight in model.named_parameters() if weight in weights)


def _check_test_data(model: Trainable, data: DataSet, asked: Task | None) -> list[str]:
    """Refuse test data that the final evaluation would. Returns what must be said of it."""
    task, _ = choose_task(model, data, asked, as_trained=True)
    checked = check_compatible(model, data, task, "reference")
    check_targets(checked)
    seen = count_seen(model, task, checked.data)
    return [*data.assumptions, *([overlap_note(seen, len(data))] if seen else [])]


def _with_real_sizes(
    settings: Settings, model: Trainable, *, is_own: bool
) -> tuple[Settings, list[str]]:
    """Return the settings with the model's real sizes, and a note on those that have no effect."""
    usual = Settings().stored() | PRESETS.get(settings.preset, {})
    is_built = not (is_own or settings.init)
    kind = settings.model if is_built else kind_of(model)
    real = FAMILIES[kind].sizes(model) if kind else {}

    idle = []
    for name in SIZES:
        value = getattr(settings, name)
        is_in_force = name in real and (is_built or value == real[name])
        if value != usual[name] and not is_in_force:
            idle.append(name)
    if settings.block_lr_scale != 1 and not roles_of(model).get("block"):
        idle.append("block_lr_scale")
    if settings.optimizer == "muon" and not any(w.requires_grad for w in muon_matrices(model)):
        idle.append("optimizer muon")

    notes = []
    if idle:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in idle)
        them = "them" if len(idle) > 1 else "it"
        notes.append(f"{flags}: no effect, since the model does not take {them}")
    sets_muon = any(getattr(settings, name) != usual[name] for name in ("muon_lr", "muon_decay"))
    if settings.method == "finetune" and settings.optimizer == "muon":
        notes.append("--optimizer muon: fine-tuning trains no matrix of the block, so it is adamw")
    elif sets_muon and settings.optimizer != "muon":
        notes.append("--muon-lr, --muon-decay: no effect without --optimizer muon")
    if is_built:
        return settings, notes
    if kind and not is_own:
        real["model"] = kind
    return dataclasses.replace(settings, **real), notes
