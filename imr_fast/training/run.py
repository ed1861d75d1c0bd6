"""run_training: check everything, train until the run is done, then evaluate it."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from imr_fast import distributed
from imr_fast.checkpoints import own
from imr_fast.core.reasoner import Trainable
from imr_fast.core.task import overrides
from imr_fast.data.dataset import DataSet
from imr_fast.errors import InputError
from imr_fast.evaluation.run import run_evaluation
from imr_fast.files import claimed, unused_folder
from imr_fast.kernels.plan import backend_of
from imr_fast.models.base import working_device
from imr_fast.reports.report import Report
from imr_fast.signals import Interrupted
from imr_fast.tasks.builtin import RuledTask
from imr_fast.tasks.sources import check_unambiguous
from imr_fast.training import folder as folders
from imr_fast.training.loop import Listener, train
from imr_fast.training.metrics import check_loggers
from imr_fast.training.resolve import check_types, read_settings, resolve
from imr_fast.training.settings import Settings
from imr_fast.training.setup import Setup, Stored, dtype_of, set_up
from imr_fast.training.sizes import as_the_model_has
from imr_fast.training.supplied import Supplied, take
from imr_fast.training.testing import checked_test_data
from imr_fast.training.trainer import Trainer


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
    override it. Ctrl-C, SIGTERM and the like save the run, and then raise KeyboardInterrupt.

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
    given = {**written, **keywords}
    first = check_types({k: given[k] for k in ("device", "out", "resume") if k in given})
    folder = folders.named_by(first.get("out"), first.get("resume", False))
    with (
        distributed.joined(working_device(first.get("device", "auto"))) as device,
        contextlib.ExitStack() as held,
    ):

        def claim(path: Path) -> Path:
            held.enter_context(claimed(path))
            return path

        if folder is not None:
            distributed.on_first(lambda: claim(folder))
        chosen, supplied, stored = _resolved(written, keywords, folder)
        if "device" not in given and chosen.device != "auto":  # a resumed run's own
            device = held.enter_context(distributed.joined(working_device(chosen.device)))
        check_loggers(chosen)
        path = folder or distributed.on_first(lambda: claim(unused_folder(chosen.preset)))
        distributed.on_first(lambda: folders.check_free(path, chosen))
        return _run(chosen, supplied, stored, path, device, progress or _say_notes)


def _say_notes(stage: str, done: int, total: int, figures: dict[str, Any]) -> None:
    if "note" in figures and not distributed.rank():
        logging.getLogger("imr_fast").warning("imr_fast: %s", figures["note"])


def _resolved(
    written: Mapping[str, Any], called: dict[str, Any], folder: Path | None
) -> tuple[Settings, Supplied, Stored | None]:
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
    supplied.check_complete(settings)
    return settings, supplied, stored


def _run(
    settings: Settings,
    supplied: Supplied,
    stored: Stored | None,
    folder: Path,
    device: torch.device,
    listen: Listener,
) -> Run:
    done = stored[1]["run"]["step"] if stored else 0
    if settings.steps < done:
        raise InputError(f"{settings.out}: is at update {done}, past {settings.steps} steps")

    def say(note: str) -> None:
        listen("training", done, settings.steps, {"note": note})

    setup = set_up(settings, supplied, device, stored)
    settings, notes = as_the_model_has(
        settings, setup.model, is_supplied=supplied.model is not None
    )
    test, test_notes = checked_test_data(settings, supplied, setup)
    trainer = Trainer(settings, setup, stored, say)
    for note in (f"{folder}: {_facts(trainer, device)}", *notes, *test_notes):
        say(note)
    try:
        train(trainer, folder, settings, listen)
        trainer.stepper.graphs.clear()  # the evaluation can use their memory
        sections, header = distributed.on_first(lambda: own.read(folder / folders.BEST))
        own.restore_into(setup.model, sections, ema=True).eval().zero_grad()
        report = None if test is None else _evaluate(setup, test, settings, folder, listen)
    except Interrupted as interruption:
        interruption.advice = f"continue with --resume --out {folder}"
        raise
    return Run(folder, settings, trainer.step, header["run"]["step"], setup.model, report)


def _facts(trainer: Trainer, device: torch.device) -> str:
    setup, settings = trainer.setup, trainer.settings
    data, dtype = setup.train.data, dtype_of(settings, setup.model, device)
    noun = "puzzles" if isinstance(setup.task, RuledTask) else "examples"
    return (
        f"{len(data.parts[0].bounds) - 1:,} {noun} of {data.name}, "
        f"{len(setup.validation):,} for validation; {setup.assumption}; "
        f"{backend_of(settings.backend)} backend, {dtype or 'its own precision'}, "
        f"noise {settings.noise}"
    )


def _evaluate(
    setup: Setup, data: DataSet, settings: Settings, folder: Path, listen: Listener
) -> Report:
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
