"""run_training: update, validate and save until the run is done, then evaluate it."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from imr_fast import distributed
from imr_fast.checkpoints import own
from imr_fast.core.reasoner import Trainable
from imr_fast.core.task import overrides
from imr_fast.data.dataset import DataSet
from imr_fast.errors import DivergedError, InputError
from imr_fast.evaluation.run import run_evaluation
from imr_fast.kernels.plan import backend_of
from imr_fast.models.base import check_device
from imr_fast.reports.report import Report
from imr_fast.signals import Interrupted, StopRequest
from imr_fast.tasks.builtin import RuledTask
from imr_fast.training import folder as folders
from imr_fast.training.metrics import Log, Meter, check_loggers
from imr_fast.training.resolve import read_settings, resolve
from imr_fast.training.settings import Settings
from imr_fast.training.setup import Setup, dtype_of, set_up
from imr_fast.training.splits import test_source
from imr_fast.training.supplied import take
from imr_fast.training.trainer import Trainer
from imr_fast.training.validation import merit

# Called with the stage ("training" or "evaluating"), the work done, its total, and new figures.
Listener = Callable[[str, int, int, dict[str, Any]], None]


@dataclass
class Run:
    folder: Path
    settings: Settings
    step: int
    best_step: int
    model: Trainable  # the best checkpoint, in eval mode
    report: Report | None  # its final evaluation


def run_training(
    settings: Mapping[str, Any] | Settings | str | os.PathLike[str] | None = None,
    *,
    progress: Listener | None = None,
    **keywords: Any,
) -> Run:
    """Do what `imr-fast train` does.

    `settings` is a mapping of its flags' names to values, or a YAML file of them; keywords
    override it. Ctrl-C and SIGTERM save the run, and then raise KeyboardInterrupt.

    `model` may be your own module, which is trained in place and ends on its best checkpoint.
    `task` may be a Task. `data`, `validation_data` and `test_data` may each be (inputs, targets),
    or a map-style Dataset of such pairs.
    """
    written: Mapping[str, Any] = {}  # these may have come from a file, and so import nothing
    if isinstance(settings, Settings):
        written = dataclasses.asdict(settings)
    elif isinstance(settings, str | os.PathLike):
        written = read_settings(settings)
    elif isinstance(settings, Mapping):
        keywords = {**settings, **keywords}
    elif settings is not None:
        raise InputError(
            "settings must be a mapping of names to values, or the path of a YAML file"
        )
    with distributed.joined(check_device({**written, **keywords}.get("device", "auto"))):
        return _run(written, keywords, progress or _say_notes)


def _say_notes(stage: str, done: int, total: int, figures: dict[str, Any]) -> None:
    if "note" in figures and not distributed.rank():
        logging.getLogger("imr_fast").warning("imr_fast: %s", figures["note"])


def _run(written: Mapping[str, Any], called: dict[str, Any], listen: Listener) -> Run:
    earlier, stored, given = None, None, {**written, **called}
    if given.get("resume"):
        earlier, stored = distributed.on_first(lambda: folders.read_run(given.get("out")))
    seed = Settings(seed={**(earlier or {}), **given}.get("seed", 0)).seed
    called, supplied = take(called, seed)
    given = {**written, **called}
    defaults = supplied.defaults(given)
    if supplied.task is not None and overrides(supplied.task, "loss"):
        defaults["select"] = "loss"
    settings = resolve(given, earlier, defaults)
    supplied.check_complete(settings)
    device = check_device(settings.device)
    check_loggers(settings)
    distributed.on_first(lambda: folders.check_free(settings))
    test = test_source(settings, supplied.data)
    setup = set_up(settings, supplied, device, stored)
    done = stored[1]["run"]["step"] if stored else 0

    def say(note: str) -> None:
        listen("training", done, settings.steps, {"note": note})

    trainer = Trainer(settings, setup, stored, say)
    if settings.steps < trainer.step:
        raise InputError(
            f"{settings.out}: is at update {trainer.step}, past {settings.steps} steps"
        )

    folder = distributed.on_first(lambda: folders.prepare(settings, trainer.step))
    train, model, dtype = setup.train.data, setup.model, dtype_of(settings, setup.model, device)
    noun = "puzzles" if isinstance(setup.task, RuledTask) else "examples"
    facts = (
        f"{len(train.parts[0].bounds) - 1:,} {noun} of {train.name}, "
        f"{len(setup.validation):,} for validation; {setup.assumption}; "
        f"{backend_of(trainer.settings.backend)} backend, {dtype or 'its own precision'}, "
        f"noise {settings.noise}"
    )
    say(f"{folder}: {facts}")
    try:
        _train(trainer, folder, listen)
        trainer.stepper.graphs.clear()  # the evaluation can use their memory
        sections, header = distributed.on_first(lambda: own.read(folder / folders.BEST))
        own.restore_into(model, sections, ema=True).eval().zero_grad()
        report = _evaluate(setup, test, settings, folder, listen) if settings.evaluate else None
    except Interrupted as interruption:
        interruption.advice = f"continue with --resume --out {folder}"
        raise
    return Run(folder, settings, trainer.step, header["run"]["step"], model, report)


def _train(trainer: Trainer, folder: Path, listen: Listener) -> None:
    settings, meter, last = trainer.settings, Meter(trainer.settings), folder / folders.LAST
    with contextlib.ExitStack() as stack:
        log = (
            Log(folder / folders.METRICS, settings, trainer.step)
            if not distributed.rank()
            else None
        )
        stack.callback(log.close if log else lambda: None)
        stop = stack.enter_context(StopRequest())

        def record(figures: dict[str, Any]) -> None:
            if log:
                log.write(trainer.step, figures)
            listen("training", trainer.step, settings.steps, figures)

        while True:
            if _validation_is_due(trainer):
                # Saved first, so that a long validation can be cut short at no cost.
                trainer.save(last, resumable=True)
                with stop.at_once():
                    figures = trainer.validate()
                _select(trainer, figures, folder)
                record({f"validation_{name}": value for name, value in figures.items()})
                trainer.save(last, resumable=True)
            if trainer.step >= settings.steps:
                with stop.at_once():  # a signal during the last save still counts
                    return
            try:
                sums = trainer.advance(_until_due(trainer), lambda: stop.requested)
            except DivergedError as error:
                kept = (
                    f"{last} is the last good checkpoint" if last.exists() else "nothing was saved"
                )
                raise DivergedError(f"{error}; {kept}") from error
            meter.add(sums)
            stopping = bool(sums["stop"])
            if stopping or trainer.step % settings.log_every == 0 or trainer.step == settings.steps:
                record(meter.read(trainer.step))
            if stopping or trainer.step % settings.checkpoint_every == 0:
                trainer.save(last, resumable=True)
            if stopping:
                raise stop.interruption()


def _until_due(trainer: Trainer) -> int:
    """The updates up to the next log line, checkpoint or validation."""
    settings, step = trainer.settings, trainer.step
    periods = settings.log_every, settings.checkpoint_every, settings.validate_every
    return min(settings.steps - step, *(period - step % period for period in periods))


def _validation_is_due(trainer: Trainer) -> bool:
    settings, step = trainer.settings, trainer.step
    # The initial head takes part in the selection of a fine-tuned one.
    regular = step % settings.validate_every == 0 and (step > 0 or settings.method == "finetune")
    return trainer.validated_at != step and (regular or step == settings.steps)


def _select(trainer: Trainer, figures: dict[str, float], folder: Path) -> None:
    trainer.validated_at = trainer.step
    score = merit(figures, trainer.settings)
    if trainer.best is None or score > trainer.best["merit"]:
        trainer.best = {"step": trainer.step, "merit": score}
        trainer.save(folder / folders.BEST, resumable=False)


def _evaluate(
    setup: Setup, data: str | DataSet | None, settings: Settings, folder: Path, listen: Listener
) -> Report:
    if data is None:
        name = f"{setup.validation.name} (the validation puzzles; no test split)"
        data = dataclasses.replace(setup.validation, name=name)
    with setup.precision:
        return run_evaluation(
            setup.model,
            data,
            task=None if setup.is_assumed else setup.task,
            out=folder / folders.EVALUATION,
            name=folder.name,
            progress=lambda done, total: listen("evaluating", done, total, {}),
            depth=settings.test_depth,
            limit=settings.test_examples,
            stability_window=settings.stability_window,
            backend=settings.backend,
            seed=settings.seed,
            overwrite=True,
        )
