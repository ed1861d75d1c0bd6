"""run_training: update, validate and save until the run is done, then evaluate it."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from imr_fast import distributed
from imr_fast.checkpoints import own
from imr_fast.data.dataset import DataSet
from imr_fast.errors import DivergedError, InputError
from imr_fast.evaluation.report import Report
from imr_fast.evaluation.run import run_evaluation
from imr_fast.kernels.plan import backend_of
from imr_fast.models.base import Model, check_device
from imr_fast.signals import Interrupted, StopRequest
from imr_fast.training import folder as folders
from imr_fast.training.metrics import Log, Meter, check_loggers
from imr_fast.training.resolve import read_settings, resolve
from imr_fast.training.settings import Settings
from imr_fast.training.splits import test_source, training_splits
from imr_fast.training.trainer import Trainer, dtype_of
from imr_fast.training.validation import merit, validate

# Called with the stage ("training" or "evaluating"), the work done, its total, and new figures.
Listener = Callable[[str, int, int, dict[str, Any]], None]


@dataclass
class Run:
    folder: Path
    settings: Settings
    step: int
    best_step: int
    model: Model  # the best checkpoint, in eval mode
    report: Report | None  # its final evaluation


def run_training(
    settings: Mapping[str, Any] | Settings | str | os.PathLike[str] | None = None,
    *,
    progress: Listener | None = None,
    **overrides: Any,
) -> Run:
    """Do what `imr-fast train` does.

    `settings` is a mapping of its flags' names to values, or a YAML file of them; keywords
    override it. Ctrl-C and SIGTERM save the run, and then raise KeyboardInterrupt.
    """
    if isinstance(settings, Settings):
        settings = dataclasses.asdict(settings)
    elif isinstance(settings, str | os.PathLike):
        settings = read_settings(settings)
    elif not isinstance(settings, Mapping | None):
        raise InputError(
            "settings must be a mapping of names to values, or the path of a YAML file"
        )
    given = {**(settings or {}), **overrides}
    with distributed.joined(check_device(given.get("device", "auto"))):
        return _run(given, progress or (lambda *_: None))


def _run(given: dict[str, Any], listen: Listener) -> Run:
    earlier, stored = None, None
    if given.get("resume"):
        earlier, stored = distributed.on_first(lambda: folders.read_run(given.get("out")))
    settings = resolve(given, earlier)
    device = check_device(settings.device)
    check_loggers(settings)
    distributed.on_first(lambda: folders.check_free(settings))
    test = test_source(settings)
    train, validation = training_splits(settings)
    trainer = Trainer(settings, train, device, stored)
    trainer.check_fit(validation)
    if settings.steps < trainer.step:
        raise InputError(
            f"{settings.out}: is at update {trainer.step}, past {settings.steps} steps"
        )

    folder = distributed.on_first(lambda: folders.prepare(settings, trainer.step))
    puzzles = len(train.parts[0].bounds) - 1
    sizes = f"{puzzles:,} puzzles of {train.name}, {len(validation):,} for validation"
    backend = backend_of(trainer.settings.backend)
    kernels = f"{backend} backend, {trainer.model.dtype}, noise {settings.noise}"
    listen("training", trainer.step, settings.steps, {"note": f"{folder}: {sizes}; {kernels}"})
    try:
        _train(trainer, validation, folder, listen)
        sections, header = distributed.on_first(lambda: own.read(folder / folders.BEST))
        model: Any = own.restore(sections, header, ema=True)
        model = model.compute_in(dtype_of(settings, device)).to(device).eval()
        report = _evaluate(model, test or validation, settings, folder, listen)
    except Interrupted as interruption:
        interruption.advice = f"continue with --resume --out {folder}"
        raise
    return Run(folder, settings, trainer.step, header["run"]["step"], model, report)


def _train(trainer: Trainer, validation: DataSet, folder: Path, listen: Listener) -> None:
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
                    figures = validate(trainer.averaged_model(), validation, settings)
                _select(trainer, figures, folder)
                record({f"validation_{name}": value for name, value in figures.items()})
                trainer.save(last, resumable=True)
            if trainer.step >= settings.steps:
                with stop.at_once():  # a signal during the last save still counts
                    return
            began = time.perf_counter()
            try:
                sums = trainer.update(stop.requested)
            except DivergedError as error:
                kept = (
                    f"{last} is the last good checkpoint" if last.exists() else "nothing was saved"
                )
                raise DivergedError(f"{error}; {kept}") from error
            meter.add(sums, time.perf_counter() - began)
            stopping = bool(sums["stop"]) or (stop.requested and distributed.world_size() == 1)
            if stopping or trainer.step % settings.log_every == 0 or trainer.step == settings.steps:
                record(meter.read(trainer.step))
            if stopping or trainer.step % settings.checkpoint_every == 0:
                trainer.save(last, resumable=True)
            if stopping:
                raise stop.interruption()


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
    model: Any, data: str | DataSet, settings: Settings, folder: Path, listen: Listener
) -> Report | None:
    if not settings.evaluate:
        return None
    if isinstance(data, DataSet):
        data = dataclasses.replace(
            data, name=f"{data.name} (the validation puzzles; no test split)"
        )
    return run_evaluation(
        model,
        data,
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
