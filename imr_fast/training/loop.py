"""Updating, logging, validating and saving, until a run has its steps or is asked to stop."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from imr_fast import distributed
from imr_fast.checkpoints import own
from imr_fast.errors import DivergedError
from imr_fast.signals import StopRequest
from imr_fast.training.folder import BEST, LAST, RunFolder
from imr_fast.training.metrics import Log, Meter
from imr_fast.training.settings import Settings
from imr_fast.training.trainer import Trainer
from imr_fast.training.validation import merit

# Called with the stage ("training" or "evaluating"), the work done, its total, and new figures.
Listener = Callable[[str, int, int, dict[str, Any]], None]


def train(trainer: Trainer, path: Path, settings: Settings, listen: Listener) -> None:
    meter, folder, log = Meter(settings), None, None

    def open_folder() -> None:
        nonlocal folder, log
        folder = RunFolder(path, settings, trainer.step)
        log = stack.enter_context(contextlib.closing(Log(folder, settings, trainer)))

    def write(figures: dict[str, Any]) -> dict[str, Any]:
        if log:
            log.write(trainer.step, figures)
        return figures

    def save() -> None:
        trainer.save(path / LAST, resumable=True)
        distributed.on_first(lambda: folder.take_over() if folder else None)

    with contextlib.ExitStack() as stack:
        stop = stack.enter_context(StopRequest())
        distributed.on_first(open_folder)
        if trainer.best_is_stale:
            with stop.at_once():
                _score_best_again(trainer, path / BEST)
        while True:
            if _validation_is_due(trainer):
                save()  # first, so that a long validation can be cut short at no cost
                with stop.at_once():
                    figures = trainer.validate()
                is_first = trainer.best is None
                _select(trainer, figures, path / BEST)
                if is_first and folder:
                    folder.drop_earlier_report()
                line = write({f"validation_{name}": value for name, value in figures.items()})
                save()
                listen("training", trainer.step, settings.steps, line)
            if trainer.step >= settings.steps:
                with stop.at_once():  # a signal during the last save still counts
                    return
            try:
                sums = trainer.advance(_until_due(trainer), lambda: stop.requested)
            except DivergedError as error:
                is_saved = (path / LAST).exists() and trainer.saved_at is not None
                kept = (
                    f"{path / LAST} is the last good checkpoint"
                    if is_saved
                    else "nothing was saved"
                )
                raise DivergedError(f"{error}; {kept}") from error
            meter.add(sums)
            step, stops = trainer.step, bool(sums["stop"])
            is_logged = stops or step % settings.log_every == 0 or step == settings.steps
            line = write(meter.read(step)) if is_logged else {}
            if stops or step % settings.checkpoint_every == 0:
                save()  # before any printing, which fails once a terminal is gone
            if line:
                listen("training", step, settings.steps, line)
            if stops:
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


def _select(trainer: Trainer, figures: dict[str, float], path: Path) -> None:
    trainer.validated_at = trainer.step
    score = merit(figures, trainer.settings)
    if trainer.best is None or score > trainer.best["merit"]:
        trainer.best = {"step": trainer.step, "merit": score}
        trainer.save(path, resumable=False)


def _score_best_again(trainer: Trainer, path: Path) -> None:
    """A score on other validation data says nothing beside the new ones."""
    found = distributed.on_first(lambda: own.read(path) if path.exists() else None)
    trainer.best = found and {
        "step": found[1]["run"]["step"],
        "merit": merit(trainer.validate(found[0]), trainer.settings),
    }
