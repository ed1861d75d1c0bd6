"""Fine-tuning a head for each readout and seed, and testing them beside the untouched one."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from imr_fast import distributed
from imr_fast.core.model import info_of
from imr_fast.errors import InputError
from imr_fast.evaluation.job import compute_in
from imr_fast.evaluation.run import Subject, evaluate_all
from imr_fast.files import unused_folder
from imr_fast.models.base import Model
from imr_fast.reports import write as reports
from imr_fast.reports.compare import Comparison, compare
from imr_fast.reports.report import READOUTS, Report
from imr_fast.signals import advising
from imr_fast.training.prepare import Plan, Setup, prepare
from imr_fast.training.presets import PRESETS, with_decay_following
from imr_fast.training.run import (
    claim,
    evaluation_options,
    named_folder,
    on_device,
    plan_run,
    subject_of,
)
from imr_fast.training.run_folder import check_free, holds_run, read_run
from imr_fast.training.trainer import Hooks, Listener, Trainer

UNTOUCHED = "untouched"


@dataclass(frozen=True)
class TunedHeads:
    """The folder that holds a run for each head, and their comparison if they were tested."""

    folder: Path
    comparison: Comparison | None


def tune_heads(
    called: Mapping[str, Any],
    written: Mapping[str, Any],
    *,
    readouts: Sequence[str] | None,
    seeds: Sequence[int] | None,
    progress: Listener,
) -> TunedHeads:
    """Do what `imr-fast finetune MODEL --readouts ... --seeds ...` does.

    Args:
        called: The settings of the command line, and `written` those of its file.
        readouts: None takes the readout of those settings, and the same goes for `seeds`.
    """
    given = {**written, **called}
    root = named_folder(given) or distributed.on_first(lambda: unused_folder("heads"))
    variants = _variants(called, given, readouts, seeds)
    with contextlib.ExitStack() as held:
        device = held.enter_context(on_device(given))
        held.enter_context(advising("continue with the same command, --resume and --out", root))
        folders = {root / "{readout}-{seed}".format(**variant): variant for variant in variants}
        for folder in (root, *folders):
            claim(folder, held)
        plans = _plan_heads(called, written, root, folders)
        distributed.on_first(lambda: _check_folders(root, plans))

        # All that can be checked is checked before the first update of any head.
        setups: dict[Path, Setup] = {}
        for folder, plan in plans.items():
            setups[folder] = prepare(plan, device, like=next(iter(setups.values()), None))
        distributed.on_first(lambda: _drop_comparison(root, setups))
        for _, group in itertools.groupby(setups, lambda folder: folders[folder]["seed"]):
            _train_one_seed({folder: setups[folder] for folder in group}, progress)

        first = next(iter(setups.values()))
        if first.test is None:
            return TunedHeads(root, None)
        rows = _test(setups, _untouched(called, first, device), root, progress)
        return TunedHeads(root, distributed.on_first(lambda: compare(rows, out=root)))


def _variants(
    called: Mapping[str, Any],
    given: Mapping[str, Any],
    readouts: Sequence[str] | None,
    seeds: Sequence[int] | None,
) -> list[dict[str, Any]]:
    """Return each head's seed and readout: the mean first, since the other reads its states."""
    for name, values in (("seed", seeds), ("readout", readouts)):
        if values is not None and name in called:
            raise InputError(f"pass --{name} or --{name}s, not both")
        if values is not None and (not values or len(set(values)) < len(values)):
            raise InputError(f"--{name}s needs one value or more, each only once")
    known = {"seed": 0, "readout": "mean", **PRESETS.get(given.get("preset", ""), {}), **given}
    return [
        {"seed": seed, "readout": readout}
        for seed in sorted(seeds or [known["seed"]])
        for readout in sorted(readouts or [known["readout"]], reverse=True)
    ]


def _plan_heads(
    called: Mapping[str, Any],
    written: Mapping[str, Any],
    root: Path,
    folders: Mapping[Path, dict[str, Any]],
) -> dict[Path, Plan]:
    """Plan each head. On resuming, all take the settings of the first that has begun."""
    begun = {}
    if {**written, **called}.get("resume"):
        begun = distributed.on_first(lambda: {f: read_run(f) for f in folders if holds_run(f)})
        if not begun:
            raise InputError(f"{root}: holds no run to resume")
        first_settings, _ = next(iter(begun.values()))
        written = {**first_settings, **written}
    else:
        written = with_decay_following(written, called)

    plans = {}
    for folder, variant in folders.items():
        stored, checkpoint = begun.get(folder, (None, None))
        own = {**called, **variant, "out": folder, "resume": folder in begun}
        plans[folder] = plan_run(own, written, stored=stored, checkpoint=checkpoint)
        if plans[folder].settings.method != "finetune":
            raise InputError("--readouts and --seeds train heads alone: imr-fast finetune MODEL")
    return plans


def _check_folders(root: Path, plans: Mapping[Path, Plan]) -> None:
    reports.check_replaceable(root, reports.COMPARISON)
    for folder, plan in plans.items():
        check_free(folder, plan.settings)
        reports.check_replaceable(root / f"{UNTOUCHED}-{plan.settings.seed}", reports.REPORT)
    may_replace = any(plan.settings.resume or plan.settings.overwrite for plan in plans.values())
    if not may_replace and reports.written_in(root, reports.COMPARISON):
        raise InputError(
            f"{root}: already holds a comparison; pass --overwrite, or choose another folder"
        )


def _drop_comparison(root: Path, setups: Mapping[Path, Setup]) -> None:
    """Delete an earlier comparison if any of its heads is about to change."""
    plans = [setup.plan for setup in setups.values()]
    if any(plan.record is None or plan.record.step < plan.settings.steps for plan in plans):
        for path in reports.written_in(root, reports.COMPARISON):
            path.unlink()


def _train_one_seed(setups: Mapping[Path, Setup], progress: Listener) -> None:
    def named(folder: Path) -> Listener:
        return lambda _, *rest: progress(f"training {folder.name}", *rest)

    trainers = [Trainer(setup, folder, Hooks(named(folder))) for folder, setup in setups.items()]
    for trainer in trainers:
        trainer.introduce()
    first, *others = trainers
    # A user's step may read its head, and after a crash one run may be a checkpoint behind.
    if others and isinstance(first.model, Model) and first.step == others[0].step:
        first.lead(others[0])
        trainers = [first]
    for trainer in trainers:
        trainer.train()


def _untouched(called: Mapping[str, Any], like: Setup, device: torch.device) -> Any:
    """Return the model that the heads started from, or None if each built its own."""
    if like.settings.init is None:
        return None
    model = plan_run({**called, "resume": False}, like.settings.stored()).model
    assert model is not None
    compute_in(model.to(device), like.dtype)
    return model


def _test(
    setups: Mapping[Path, Setup], untouched: Any, root: Path, progress: Listener
) -> dict[str, list[Report]]:
    """Evaluate all heads together. Returns the reports by their row of the comparison."""
    first = next(iter(setups.values()))
    subjects = [subject_of(setup, folder) for folder, setup in setups.items()]
    if untouched is not None:
        seeds = list(dict.fromkeys(setup.settings.seed for setup in setups.values()))
        for seed in seeds if info_of(untouched).starts_at_random else seeds[:1]:
            out = root / f"{UNTOUCHED}-{seed}"
            subjects.append(Subject(untouched, out, first.settings.init, seed))
    options = evaluation_options(first, Hooks(progress))
    with first.precision:
        results = evaluate_all(subjects, first.test, **options)

    rows: dict[str, list[Report]] = {}
    for readout in reversed(READOUTS):
        rows[f"{UNTOUCHED} {readout}:{readout}"] = results[len(setups) :]
    for readout in reversed(READOUTS):
        pairs = zip(setups.values(), results, strict=False)
        tuned = [report for setup, report in pairs if setup.settings.readout == readout]
        rows[f"tuned {readout}:{readout}"] = tuned
    return {label: row for label, row in rows.items() if row}
