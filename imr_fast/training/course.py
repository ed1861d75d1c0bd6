"""The stages of one run: its settings, its checks, its trainer and its best checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from imr_fast import distributed
from imr_fast.checkpoints import own
from imr_fast.core.task import overrides
from imr_fast.data.dataset import DataSet
from imr_fast.errors import InputError
from imr_fast.evaluation.checking import unused_identifiers
from imr_fast.evaluation.run import Subject
from imr_fast.kernels.plan import backend_of
from imr_fast.models.base import title_of
from imr_fast.tasks.builtin import RuledTask
from imr_fast.tasks.sources import check_unambiguous
from imr_fast.training import folder as folders
from imr_fast.training.inherited import inherited_data
from imr_fast.training.loop import Listener, Running
from imr_fast.training.metrics import check_loggers
from imr_fast.training.resolve import resolve
from imr_fast.training.settings import Settings
from imr_fast.training.setup import Stored, dtype_of, set_up
from imr_fast.training.sizes import as_the_model_has
from imr_fast.training.splits import Splits, training_splits
from imr_fast.training.supplied import Supplied, take
from imr_fast.training.testing import checked_test_data
from imr_fast.training.trainer import Trainer


@dataclass(frozen=True)
class Planned:
    settings: Settings
    supplied: Supplied
    stored: Stored | None


def plan_run(written: Mapping[str, Any], called: Mapping[str, Any], folder: Path | None) -> Planned:
    """`written` may have come from a file, and so imports nothing. `called` overrides it."""
    earlier, stored, given = None, None, {**written, **called}
    if folder is not None and given.get("resume"):
        earlier, stored = distributed.on_first(lambda: folders.read_run(folder))
    for source in ("data", "validation_data", "test_data"):
        if isinstance(given.get(source), str) and given[source] != (earlier or {}).get(source):
            check_unambiguous(given[source])
    seed = Settings(seed={**(earlier or {}), **given}.get("seed", 0)).seed
    called, supplied = take(called, seed)
    given = {**written, **called}
    defaults = supplied.defaults(given)
    if supplied.task is not None and overrides(supplied.task, "loss"):
        defaults["select"] = "loss"
    settings = resolve(given, earlier, defaults)
    if earlier is None and "data" not in given:
        settings = resolve(inherited_data(settings) | given, None, defaults)
    supplied.check_complete(settings)
    check_loggers(settings)
    return Planned(settings, supplied, stored)


class Course:
    """Making it reads and checks the model and the data. `like` is a run with the same test."""

    test: DataSet | None

    def __init__(
        self,
        plan: Planned,
        folder: Path,
        device: torch.device,
        splits: Splits = training_splits,
        like: "Course | None" = None,
    ) -> None:
        settings, supplied, self._stored = plan.settings, plan.supplied, plan.stored
        self._done = self._stored[1]["run"]["step"] if self._stored else 0
        if settings.steps < self._done:
            raise InputError(
                f"{settings.out}: is at update {self._done}, past {settings.steps} steps"
            )
        self.folder, self._device = folder, device
        self.setup = set_up(settings, supplied, device, self._stored, splits)
        self.settings, self._notes = as_the_model_has(
            settings, self.setup.model, is_supplied=supplied.model is not None
        )
        self._notes += unused_identifiers(self.setup.model, self.setup.train.data)
        if like is None:
            self.test, notes = checked_test_data(self.settings, supplied, self.setup)
            self._notes += notes
        else:
            self.test, self._notes = like.test, []

    def begin(self, listen: Listener) -> Running:
        def say(note: str) -> None:
            listen("training", self._done, self.settings.steps, {"note": note})

        trainer = Trainer(self.settings, self.setup, self._stored, say)
        for note in (f"{self.folder}: {self._facts(trainer)}", *self._notes):
            say(note)
        return Running(trainer, self.folder, self.settings, listen)

    def _facts(self, trainer: Trainer) -> str:
        setup, settings = self.setup, trainer.settings
        data, dtype = setup.train.data, dtype_of(settings, setup.model, self._device)
        noun = "puzzles" if isinstance(setup.task, RuledTask) else "examples"
        return (
            f"{title_of(setup.model)}; {len(data.parts[0].bounds) - 1:,} {noun} of {data.name}, "
            f"{len(setup.validation):,} for validation; {setup.assumption}; "
            f"{backend_of(settings.backend)} backend, {dtype or 'its own precision'}, "
            f"noise {settings.noise}"
        )

    def take_best(self) -> int:
        """Put the best checkpoint into the model, and return its step."""
        sections, header = distributed.on_first(lambda: own.read(self.folder / folders.BEST))
        own.restore_into(self.setup.model, sections, ema=True).eval().zero_grad()
        return header["run"]["step"]

    @property
    def subject(self) -> Subject:
        out = self.folder / folders.EVALUATION
        return Subject(self.setup.model, out, self.folder.name, self.settings.seed)
