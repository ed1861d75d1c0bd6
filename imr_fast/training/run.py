"""run_training: check everything, train until the run is done, then evaluate it.

Only the call can name code. A name in a file is kept as text, for messages.
"""

import contextlib
import dataclasses
import functools
import inspect
import logging
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import nn

from imr_fast import distributed, names, tasks
from imr_fast.checkpoints.format import Checkpoint
from imr_fast.checkpoints.load import load
from imr_fast.core.identity import model_identity
from imr_fast.core.model import Trainable, roles_of, trainable
from imr_fast.core.noise import seeded
from imr_fast.core.task import Task
from imr_fast.core.tensors import working_device
from imr_fast.errors import InputError
from imr_fast.evaluation.job import Metric
from imr_fast.evaluation.preflight import check_metrics
from imr_fast.evaluation.run import Subject, evaluate_all
from imr_fast.files import claimed, path_of, unused_folder
from imr_fast.reports.report import Report
from imr_fast.signals import advising
from imr_fast.tasks.sources import check_unambiguous
from imr_fast.training.config import (
    IN_MEMORY,
    SOURCES,
    Keywords,
    PathName,
    Settings,
    check_types,
    read_settings,
)
from imr_fast.training.prepare import Plan, Setup, not_imported, prepare
from imr_fast.training.presets import (
    MODEL_PRESET,
    PRESETS,
    inherited_data,
    model_defaults,
    resolve,
    resolve_resumed,
    task_defaults,
    with_decay_following,
)
from imr_fast.training.run_folder import EVALUATION, RunRecord, check_free, check_loggers, read_run
from imr_fast.training.trainer import Callback, Hooks, Listener, Trainer

# For each module that has been trained in this process, its identity at the start of that run.
_began_as: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


@dataclass
class Run:
    """A finished run.

    Attributes:
        folder: Where its checkpoints, logs and report are.
        settings: The settings that were in force.
        step: The updates that it has taken.
        best_step: The update of its best checkpoint.
        model: That checkpoint's model, in eval mode.
        report: That model's final evaluation, or None with `evaluate=False`.
    """

    folder: Path
    settings: Settings
    step: int
    best_step: int
    model: Trainable
    report: Report | None


def run_training(
    settings: Mapping[str, Any] | Settings | PathName | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    metrics: Mapping[str, Metric] | None = None,
    progress: Listener | None = None,
    **keywords: Unpack[Keywords],
) -> Run:
    """Train a reasoner and evaluate its best checkpoint, as `imr-fast train` does.

    Args:
        settings: The flags of `imr-fast train` as a mapping, or a YAML file of them.
        callbacks: Functions f(step, figures, model). Each is called at every update that has a log
            line, with that update's new figures and those of any validation.
        metrics: By name, f(logits, target) -> (batch,). Each validation logs their means as
            "validation_NAME", and the final evaluation gives their curves.
        progress: Called with the stage, the work done, its total, and new figures or a "note".
            Without it, notes go to the logger "imr_fast".
        **keywords: Single settings, which override `settings`. `model` may be your own module,
            which is trained in place, or a function that builds one, which is called under the
            run's seed. `task` may be a Task. `data`, `validation_data` and `test_data` may each be
            (inputs, targets), or a Dataset of such pairs.

    Returns:
        The run, with its best model and its report.

    Raises:
        InputError: A setting, the model or the data is wrong. Nothing has been written.
        DivergedError: The loss turned non-finite. The last good checkpoint is kept.
        KeyboardInterrupt: Ctrl-C, SIGTERM or the like came, and the run is saved.
    """
    called: dict[str, Any] = dict(keywords)
    written: dict[str, Any] = {}  # these may have come from a file, and so import nothing
    if isinstance(settings, Settings):
        written = dataclasses.asdict(settings)
    elif isinstance(settings, str | os.PathLike):
        written = read_settings(settings)
    elif isinstance(settings, Mapping):
        called = {**settings, **called}
    elif settings is not None:
        raise InputError(
            "settings must be a mapping of names to values, or the path of a YAML file"
        )
    hooks = _checked_hooks(progress, callbacks, metrics)

    with contextlib.ExitStack() as held:
        given = {**written, **called}
        device = held.enter_context(on_device(given))
        folder = named_folder(given)
        stored = checkpoint = None
        if folder is not None:
            claim(folder, held)
            if given.get("resume"):
                stored, checkpoint = distributed.on_first(functools.partial(read_run, folder))
        if stored is None:
            written = with_decay_following(written, called)
        plan = plan_run(called, written, stored=stored, checkpoint=checkpoint)
        if "device" not in given and plan.settings.device != "auto":  # a resumed run's own
            device = held.enter_context(on_device({"device": plan.settings.device}))
        if folder is None:
            folder = distributed.on_first(lambda: unused_folder(plan.settings.preset))
            claim(folder, held)
        distributed.on_first(lambda: check_free(folder, plan.settings))

        setup = prepare(plan, device)
        trainer = Trainer(setup, folder, hooks)
        trainer.introduce()
        held.enter_context(advising("continue with --resume --out", folder))
        best_step = trainer.train()
        run = Run(folder, setup.settings, trainer.step, best_step, setup.model, None)
        del trainer  # the evaluation sizes its batch by the memory that is free
        if setup.test is not None:
            options = evaluation_options(setup, hooks)
            with setup.precision:
                (run.report,) = evaluate_all([subject_of(setup, folder)], setup.test, **options)
        return run


def plan_run(
    called: Mapping[str, Any],
    written: Mapping[str, Any] | None = None,
    *,
    stored: Mapping[str, Any] | None = None,
    checkpoint: Checkpoint | None = None,
) -> Plan:
    """Settle a run's settings, and open the model that it starts from.

    Args:
        called: The settings of the call or the command line. They may be objects, or name code.
        written: Those of a file, which `called` overrides.
        stored: Those of the run that is resumed, and `checkpoint` its last one.
    """
    before = {**(stored or {}), **(written or {})}
    seed = Settings(seed=called.get("seed", before.get("seed", 0))).seed
    called, model, task, in_memory = _take_objects(called, seed)
    use_model_preset = called.get("preset") == MODEL_PRESET
    if use_model_preset:
        del called["preset"]
    given = check_types({**(written or {}), **called})
    known = {**before, **given}
    _check_sources(given, stored or {}, in_memory)
    is_own = model is not None
    if model is None and names.is_code(known.get("model")) and checkpoint is None:
        raise not_imported("model", known["model"])
    if task is None and names.is_code(known.get("task")):
        raise not_imported("task", known["task"])
    if known.get("init_config") and not known.get("init"):
        raise InputError("init_config changes the model of --init, and there is none")

    record = RunRecord.of(checkpoint) if checkpoint else None
    attributes = _checked_attributes(model, record, known.get("out")) if model is not None else []
    method = known.get("method") or PRESETS.get(known.get("preset", ""), {}).get("method")
    is_tuning = use_model_preset or method == "finetune"
    base_sha256 = record.base_sha256 if record else None
    if known.get("init") and (checkpoint is None or (is_tuning and "init" in given)):
        model = load(known["init"], config=known.get("init_config"), model=model)
        if is_tuning and checkpoint is not None:
            _check_base(model, checkpoint, known)
        base_sha256 = model_identity(model) if is_tuning else None

    if stored is not None:
        settings = resolve_resumed(given, stored)
    else:
        defaults = model_defaults(model, given, is_own=is_own, use_preset=use_model_preset)
        defaults |= task_defaults(task)
        settings = resolve(given, defaults)
        if "data" not in given:
            settings = resolve(inherited_data(settings, given) | given, defaults)
    check_loggers(settings)
    return Plan(
        settings=settings,
        model=model,
        is_own=is_own,
        task=task,
        in_memory=in_memory,
        checkpoint=checkpoint,
        record=record,
        base_sha256=base_sha256,
        attributes_sha256=attributes,
    )


def _take_objects(
    called: Mapping[str, Any], seed: int
) -> tuple[dict[str, Any], Trainable | None, Task | None, dict[str, Any]]:
    """Return the call's settings with text in place of each object, its model, task and data."""
    values = dict(called)
    in_memory = {}
    for setting in SOURCES.values():
        if not isinstance(values.get(setting), str | os.PathLike | None):
            in_memory[setting] = values[setting]
            values[setting] = IN_MEMORY

    model = values.get("model", "")
    with seeded(seed):  # so that the seed covers a factory's initial weights
        if names.is_code(model):
            model = trainable(names.build(model, nn.Module))
        elif isinstance(model, str):
            model = None
        else:
            is_factory = callable(model) and not isinstance(model, nn.Module)
            model = trainable(_call_factory(model) if is_factory else model)
            values["model"] = names.name_of(model)

    task = tasks.named(values.get("task"))
    if not isinstance(values.get("task", ""), str):
        values["task"] = "auto" if task is None else tasks.name_of(task)
    return values, model, task, in_memory


def _call_factory(factory: Callable[[], Any]) -> Any:
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise InputError(f"model: cannot be called without arguments ({error})") from error
    return factory()


def _check_sources(
    given: Mapping[str, Any], stored: Mapping[str, Any], in_memory: Mapping[str, Any]
) -> None:
    for setting in SOURCES.values():
        source = given.get(setting, stored.get(setting))
        if source == IN_MEMORY and setting not in in_memory:
            raise InputError(f"the run's {setting} was given in memory; pass {setting}=... again")
        if source is not None and source != stored.get(setting):
            check_unambiguous(source)


def _checked_attributes(model: Trainable, record: RunRecord | None, out: object) -> list[str]:
    """Return a run's `attributes_sha256`. Refuse to resume it with another model than its own."""
    identity = model_identity(model, weights=False)
    stored = record.attributes_sha256 if record and record.attributes_sha256 else [identity]
    # A model that counts its calls, or that a callback anneals, has changed since it was saved.
    has_moved_on = stored[0] != stored[-1] and _began_as.get(model) == stored[0]
    if identity not in stored and not has_moved_on:
        raise InputError(
            f"{out}: was trained with another model: its layers or their plain attributes differ. "
            "To go on from its weights, pass it as init, with another out"
        )
    _began_as[model] = stored[0]
    return stored


def _check_base(base: Trainable, checkpoint: Checkpoint, known: Mapping[str, Any]) -> None:
    """Refuse to resume a head on another model than the one that it was begun on."""
    stored_sha256 = RunRecord.of(checkpoint).base_sha256
    if stored_sha256 is not None:
        is_same = model_identity(base) == stored_sha256
    else:  # its frozen weights must tell
        stored = checkpoint.weights(ema=False)
        head = roles_of(base).get("head", set(base.parameters()))
        frozen = {name: w for name, w in base.named_parameters() if w not in head}
        is_same = all(
            name in stored and torch.equal(stored[name].to(weight), weight)
            for name, weight in frozen.items()
        )
    if not is_same:
        raise InputError(
            f"{known['init']}: is not the model that {known['out']} was begun on; pass that one, "
            "or start again with another --out"
        )


def _checked_hooks(progress: Listener | None, callbacks: Any, metrics: Any) -> Hooks:
    if not isinstance(callbacks, list | tuple | None) or not all(map(callable, callbacks or ())):
        raise InputError("callbacks must be a list of functions of (step, figures, model)")
    return Hooks(progress or _log_notes, callbacks or (), check_metrics(metrics))


def _log_notes(stage: str, done: int, total: int, figures: dict[str, Any]) -> None:
    if "note" in figures and distributed.rank() == 0:
        logging.getLogger("imr_fast").warning("imr_fast: %s", figures["note"])


def on_device(given: Mapping[str, Any]) -> contextlib.AbstractContextManager[torch.device]:
    """Take this process's device, and under torchrun join the others."""
    name = check_types({"device": given.get("device", "auto")})["device"]
    return distributed.joined(working_device(distributed.own_device(name)))


def named_folder(given: Mapping[str, Any]) -> Path | None:
    """Return the folder that the settings name, if any."""
    known = check_types({"out": given.get("out"), "resume": given.get("resume", False)})
    if known["resume"] and known["out"] is None:
        raise InputError("resume needs the run's folder (--out)")
    return None if known["out"] is None else path_of(known["out"])


def claim(folder: Path, held: contextlib.ExitStack) -> None:
    """Lock a folder against other commands until `held` closes."""
    distributed.on_first(lambda: held.enter_context(claimed(folder)))


def subject_of(setup: Setup, folder: Path) -> Subject:
    return Subject(setup.model, folder / EVALUATION, folder.name, setup.settings.seed)


def evaluation_options(setup: Setup, hooks: Hooks) -> dict[str, Any]:
    """Return the keywords of a run's final evaluation."""
    settings = setup.settings
    return {
        "task": setup.asked_task,
        "metrics": hooks.metrics,
        "progress": lambda done, total: hooks.progress("evaluating", done, total, {}),
        "depth": settings.test_depth,
        "burn_in": min(settings.reading_burn_in, settings.test_depth - 1),
        "stability_window": settings.stability_window,
        "backend": settings.backend,
        "overwrite": True,
    }
