"""Fine-tuning a head for each readout and seed, and testing them beside the untouched one."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from imr_fast import distributed
from imr_fast.checkpoints.loading import load
from imr_fast.core.reasoner import Trainable
from imr_fast.errors import InputError
from imr_fast.evaluation.precision import compute_in
from imr_fast.evaluation.run import Subject
from imr_fast.files import claimed, unused_folder
from imr_fast.models.base import Model, working_device
from imr_fast.reports import ownership
from imr_fast.reports.compare import Comparison, compare
from imr_fast.reports.report import READOUTS
from imr_fast.signals import advising
from imr_fast.training import folder as folders
from imr_fast.training.course import Course, Planned, plan_run
from imr_fast.training.loop import Listener, train
from imr_fast.training.resolve import check_types, read_settings
from imr_fast.training.setup import dtype_of
from imr_fast.training.splits import remembering
from imr_fast.training.testing import final_evaluation

UNTOUCHED = "untouched"


@dataclass(frozen=True)
class Heads:
    folder: Path
    comparison: Comparison | None  # None if nothing was tested


def tune_heads(
    config: str | None,
    called: Mapping[str, Any],
    readouts: Sequence[str] | None,
    seeds: Sequence[int] | None,
    listen: Listener,
) -> Heads:
    """`config` and `called` are as for `run_training`. None takes their readout or seed."""
    written = read_settings(config) if config else {}
    given = {**written, **called}
    first = check_types({k: given[k] for k in ("device", "out", "resume") if k in given})
    root = folders.named_by(first.get("out"), first.get("resume", False))
    root = root or distributed.on_first(lambda: unused_folder("heads"))
    variants = _variants(called, readouts, seeds)
    with (
        distributed.joined(working_device(first.get("device", "auto"))) as device,
        contextlib.ExitStack() as held,
        advising("continue with the same command, --resume and --out", root),
    ):
        distributed.on_first(lambda: held.enter_context(claimed(root)) or None)
        courses = _planned(written, called, variants, root, device, held)
        for _, of_seed in itertools.groupby(courses, lambda course: course.settings.seed):
            _train(list(of_seed), listen)
        if courses[0].test is None:
            return Heads(root, None)
        rows = _test(courses, _untouched(written, called, courses[0], device), root, listen)
        return Heads(root, distributed.on_first(lambda: compare(rows, out=root)))


def _variants(
    called: Mapping[str, Any], readouts: Sequence[str] | None, seeds: Sequence[int] | None
) -> list[dict[str, Any]]:
    """Seed by seed, and the mean first, since its rollouts end on the other's states."""
    axes = []
    for name, values in (("seed", seeds), ("readout", readouts)):
        if values is not None and name in called:
            raise InputError(f"pass --{name} or --{name}s, not both")
        if values is not None and (not values or len(set(values)) < len(values)):
            raise InputError(f"--{name}s needs one value or more, each only once")
        ordered = sorted(values or (), reverse=name == "readout")
        axes.append([{name: value} for value in ordered] or [{}])
    return [seed | readout for seed, readout in itertools.product(*axes)]


def _planned(
    written: Mapping[str, Any],
    called: Mapping[str, Any],
    variants: list[dict[str, Any]],
    root: Path,
    device: torch.device,
    held: contextlib.ExitStack,
) -> list[Course]:
    """All that can be checked is, before the first update of any."""
    resumes, plans = bool({**written, **called}.get("resume")), []
    for variant in variants:
        named = plan_run(written, {**called, **variant, "resume": False}, None).settings
        folder = root / f"{named.readout}-{named.seed}"
        distributed.on_first(lambda folder=folder: held.enter_context(claimed(folder)) or None)  # type: ignore[misc]
        own = {"out": str(folder), "resume": resumes and folders.holds_run(folder)}
        plans.append((plan_run(written, {**called, **variant, **own}, folder), folder))
    if plans[0][0].settings.method != "finetune":
        raise InputError("--readouts and --seeds train heads alone: imr-fast finetune MODEL ...")
    if resumes and not any(plan.settings.resume for plan, _ in plans):
        raise InputError(f"{root}: holds no run to resume")

    distributed.on_first(lambda: _check_folders(root, plans))
    splits, courses = remembering(), list[Course]()
    for plan, folder in plans:
        courses.append(Course(plan, folder, device, splits, like=courses[0] if courses else None))
    return courses


def _check_folders(root: Path, plans: list[tuple[Planned, Path]]) -> None:
    ownership.check_replaceable(root, ownership.COMPARISON)
    for plan, folder in plans:
        folders.check_free(folder, plan.settings)
        untouched = root / f"{UNTOUCHED}-{plan.settings.seed}"
        ownership.check_replaceable(untouched, ownership.REPORT)
    may_replace = any(plan.settings.resume or plan.settings.overwrite for plan, _ in plans)
    if not may_replace and ownership.written_in(root, ownership.COMPARISON):
        raise InputError(
            f"{root}: already holds a comparison; pass --overwrite, or choose another folder"
        )


def _train(courses: list[Course], listen: Listener) -> None:
    def listener(course: Course) -> Listener:
        return lambda _, *rest: listen(f"training {course.folder.name}", *rest)

    runs = [course.begin(listener(course)) for course in courses]
    lead, other = runs[0].trainer, runs[-1].trainer
    # Another's step may read its head, and after a crash one run may be a checkpoint behind.
    if runs[1:] and isinstance(lead.model, Model) and lead.step == other.step:
        other.follow(lead)
        train(runs)
    else:
        for run in runs:
            train([run])
    for course in courses:
        course.take_best()


def _untouched(
    written: Mapping[str, Any], called: Mapping[str, Any], like: Course, device: torch.device
) -> Trainable | None:
    if like.settings.init is None:
        return None
    fresh = plan_run(written, {**called, "resume": False}, None).supplied.model
    model = load(like.settings.init, device=device, config=like.settings.init_config, model=fresh)
    compute_in(model, dtype_of(like.settings, model, device))
    return model


def _test(
    courses: list[Course], untouched: Trainable | None, root: Path, listen: Listener
) -> dict[str, list[Any]]:
    """The reports, by the row of the comparison that they belong to."""
    first, subjects = courses[0], [course.subject for course in courses]
    seeds = list(dict.fromkeys(course.settings.seed for course in courses)) if untouched else []
    for seed in seeds if getattr(untouched, "_starts_at_random", True) else seeds[:1]:
        assert untouched is not None
        subjects.append(Subject(untouched, root / f"{UNTOUCHED}-{seed}", first.settings.init, seed))
    assert first.test is not None
    reports = final_evaluation(subjects, first.setup, first.test, first.settings, listen)
    rows: dict[str, list[Any]] = {}
    for readout in reversed(READOUTS) if seeds else ():
        rows[f"{UNTOUCHED} {readout}:{readout}"] = reports[len(courses) :]
    tuned = zip((course.settings.readout for course in courses), reports, strict=False)
    for readout, report in sorted(tuned, key=lambda pair: pair[0]):
        rows.setdefault(f"tuned {readout}:{readout}", []).append(report)
    return rows
