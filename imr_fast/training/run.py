"""run_training: check everything, train until the run is done, then evaluate it."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from imr_fast import distributed
from imr_fast.core.reasoner import Trainable
from imr_fast.errors import InputError
from imr_fast.files import claimed, unused_folder
from imr_fast.models.base import working_device
from imr_fast.reports.report import Report
from imr_fast.signals import advising
from imr_fast.training import folder as folders
from imr_fast.training.course import Course, plan_run
from imr_fast.training.loop import Listener, train
from imr_fast.training.resolve import check_types, read_settings
from imr_fast.training.settings import Settings
from imr_fast.training.testing import final_evaluation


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
        plan = plan_run(written, keywords, folder)
        chosen, listen = plan.settings, progress or _say_notes
        if "device" not in given and chosen.device != "auto":  # a resumed run's own
            device = held.enter_context(distributed.joined(working_device(chosen.device)))
        path = folder or distributed.on_first(lambda: claim(unused_folder(chosen.preset)))
        distributed.on_first(lambda: folders.check_free(path, chosen))
        return _run(Course(plan, path, device), listen)


def _say_notes(stage: str, done: int, total: int, figures: dict[str, Any]) -> None:
    if "note" in figures and not distributed.rank():
        logging.getLogger("imr_fast").warning("imr_fast: %s", figures["note"])


def _run(course: Course, listen: Listener) -> Run:
    running, settings, report = course.begin(listen), course.settings, None
    with advising("continue with --resume --out", course.folder):
        train([running])
        best_step = course.take_best()
        if course.test is not None:
            (report,) = final_evaluation(
                [course.subject], course.setup, course.test, settings, listen
            )
    return Run(course.folder, settings, running.trainer.step, best_step, course.setup.model, report)
