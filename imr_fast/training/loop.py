"""Updating, logging, validating and saving, until a run has its steps or is asked to stop."""

import contextlib
from collections.abc import Callable, Sequence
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


class Running:
    """A run between two stretches of updates."""

    def __init__(self, trainer: Trainer, path: Path, settings: Settings, listen: Listener) -> None:
        self.trainer, self._path, self._settings, self._listen = trainer, path, settings, listen
        self._meter = Meter(settings)
        self._folder: RunFolder | None = None  # only the first process has these two
        self._log: Log | None = None

    def open(self, stack: contextlib.ExitStack, stop: StopRequest) -> None:
        def open_folder() -> None:
            self._folder = RunFolder(self._path, self._settings, self.trainer.step)
            log = Log(self._folder, self._settings, self.trainer)
            self._log = stack.enter_context(contextlib.closing(log))

        distributed.on_first(open_folder)
        if self.trainer.best_is_stale:
            with stop.at_once():
                _score_best_again(self.trainer, self._path / BEST)

    def _write(self, figures: dict[str, Any]) -> dict[str, Any]:
        if self._log:
            self._log.write(self.trainer.step, figures)
        return figures

    def tell(self, line: dict[str, Any]) -> None:
        if line:
            self._listen("training", self.trainer.step, self._settings.steps, line)

    def save(self) -> None:
        self.trainer.save(self._path / LAST, resumable=True)
        distributed.on_first(lambda: self._folder.take_over() if self._folder else None)

    def validated(self, figures: dict[str, float]) -> dict[str, Any]:
        is_first = self.trainer.best is None
        _select(self.trainer, figures, self._path / BEST)
        if is_first and self._folder:
            self._folder.drop_earlier_report()
        line = self._write({f"validation_{name}": value for name, value in figures.items()})
        self.save()
        return line

    def advance(self, count: int, stop: Callable[[], bool]) -> dict[str, float]:
        try:
            return self.trainer.advance(count, stop)
        except DivergedError as error:
            last = self._path / LAST
            is_saved = last.exists() and self.trainer.saved_at is not None
            kept = f"{last} is the last good checkpoint" if is_saved else "nothing was saved"
            raise DivergedError(f"{error}; {kept}") from error

    def advanced(self, sums: dict[str, float], stops: bool) -> dict[str, Any]:
        settings, step = self._settings, self.trainer.step
        self._meter.add(sums)
        is_logged = stops or step % settings.log_every == 0 or step == settings.steps
        line = self._write(self._meter.read(step)) if is_logged else {}
        if stops or step % settings.checkpoint_every == 0:
            self.save()
        return line


def train(runs: Sequence[Running]) -> None:
    """One run; or two in step, where the second's trainer follows the first's."""
    lead = runs[0].trainer
    with contextlib.ExitStack() as stack:
        stop = stack.enter_context(StopRequest())
        for run in runs:
            run.open(stack, stop)
        while True:
            if due := [run for run in runs if _validation_is_due(run.trainer)]:
                _validate(due, stop)
            if lead.step >= lead.settings.steps:
                break
            first = runs[0].advance(_until_due(lead), lambda: stop.requested)
            sums = [first, *(run.advance(int(first["updates"]), bool) for run in runs[1:])]
            stops = bool(first["stop"])
            lines = [run.advanced(own, stops) for run, own in zip(runs, sums, strict=True)]
            _tell(runs, lines)
            if stops:
                raise stop.interruption()
        for run in runs:
            run.trainer.stepper.graphs.clear()  # an evaluation can use their memory
        with stop.at_once():  # a signal during the last save still counts
            return


def _tell(runs: Sequence[Running], lines: list[dict[str, Any]]) -> None:
    """After all the saving, since printing fails once a terminal is gone."""
    for run, line in zip(runs, lines, strict=True):
        run.tell(line)


def _validate(runs: list[Running], stop: StopRequest) -> None:
    for run in runs:
        run.save()  # first, so that a long validation can be cut short at no cost
    with stop.at_once():
        figures = runs[0].trainer.validate_with([run.trainer for run in runs[1:]])
    _tell(runs, [run.validated(own) for run, own in zip(runs, figures, strict=True)])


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
