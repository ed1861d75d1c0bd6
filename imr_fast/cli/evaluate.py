"""imr-fast evaluate: accuracy at every depth, and stability, for both readouts."""

import dataclasses
import re
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import tyro

from imr_fast import distributed
from imr_fast.cli import console
from imr_fast.cli.opening import (
    Config,
    Precision,
    fastest_dtype,
    introduction,
    named_dtype,
    open_model,
    open_task,
)
from imr_fast.errors import InputError
from imr_fast.evaluation.options import Options
from imr_fast.evaluation.precision import compute_in
from imr_fast.evaluation.progress import stored_dtype
from imr_fast.evaluation.run import Subject, evaluate_all
from imr_fast.files import path_of, unused_folder
from imr_fast.models.base import working_device
from imr_fast.reports import ownership
from imr_fast.reports.compare import compare
from imr_fast.reports.tables import entries_of, remarks, tables
from imr_fast.signals import advising


@dataclass(frozen=True, kw_only=True)
class _Flags(Options):
    """Evaluate a model at every depth, reading both the mean and the last state."""

    checkpoints: Annotated[tyro.conf.Positional[list[str]], tyro.conf.arg(metavar="MODEL...")]
    """A checkpoint, a run folder, hf://owner/repo/file, or a bundled model's name. Several are
    compared, and those that differ only in their head share one pass."""
    data: str
    """A path, or a name such as ood-mazes:9,19."""
    model: str | None = None
    """package.module:factory, which builds your own model."""
    config: Config = ()
    """Overrides for the checkpoint's settings, such as L_cycles=4 or group_norm=true, or a YAML
    file of them."""
    task: str | None = None
    """A built-in task, or package.module:MyTask; by default, the one whose rules the data obeys."""
    out: Path | None = None
    """The report's folder; by default a new one under runs/."""
    device: str = "auto"
    """auto, cpu or cuda."""
    precision: Precision = "auto"
    """The dtype of the arithmetic. auto keeps that of an evaluation in --out; else it is float32
    on a CPU, and on a GPU bfloat16 for EqR and float16 for Deep Thinking. Your own model stays as
    it is."""
    ema: bool = True
    """Use the averaged weights, where the checkpoint has them."""


def _labels(checkpoints: list[str]) -> list[str]:
    """The shortest ends of their paths that tell them apart."""
    parts = [Path(name.removesuffix(".safetensors")).parts for name in checkpoints]
    for length in range(1, 1 + max(map(len, parts))):
        labels = [re.sub(r"[^\w.]+", "-", "-".join(own[-length:])).strip(".-") for own in parts]
        if all(labels) and len({label.lower() for label in labels}) == len(labels):
            return labels
    return [f"model-{number}" for number in range(1, 1 + len(checkpoints))]


def _subjects(flags: _Flags, out: Path, device: torch.device, held: ExitStack) -> list[Subject]:
    names, subjects = flags.checkpoints, []
    folders = [out / label for label in _labels(names)] if names[1:] else [out]
    for name, folder in zip(names, folders, strict=True):
        stored = None if flags.overwrite else distributed.on_first(partial(stored_dtype, folder))
        dtype = named_dtype(flags.precision) or stored
        model = open_model(name, flags.model, device, dtype, flags.config, flags.ema)
        console.say(introduction(name, model))
        # The first process chooses for all.
        dtype = dtype or distributed.on_first(partial(fastest_dtype, model))
        held.enter_context(compute_in(model, dtype))
        subjects.append(Subject(model, folder, name))
    return subjects


def evaluate(arguments: list[str]) -> None:
    flags = tyro.cli(_Flags, prog="imr-fast evaluate", args=arguments)
    options = {field.name: getattr(flags, field.name) for field in dataclasses.fields(Options)}
    if not flags.checkpoints:
        raise InputError("name the model to evaluate: imr-fast evaluate MODEL --data SOURCE")
    with distributed.joined(working_device(flags.device)) as device, ExitStack() as held:
        out = path_of(flags.out or distributed.on_first(lambda: unused_folder("evaluation")))
        subjects = _subjects(flags, out, device, held)
        task, *_ = [open_task(name, flags.task) for name in flags.checkpoints]
        if subjects[1:]:
            ownership.check_replaceable(out, ownership.COMPARISON)
        with (
            advising("continue with the same command and --out", out),
            console.progress_bars() as bars,
        ):
            reports = evaluate_all(
                subjects,
                flags.data,
                task=task,
                progress=lambda done, total: bars("evaluating", done, total, {}),
                **options,
            )
        if reports[1:]:
            rows = dict(zip(_labels(flags.checkpoints), reports, strict=True))
            return console.show_comparison(
                distributed.on_first(lambda: compare(rows, out=out)), out
            )
    for table in tables(entries_of(reports[0])):
        console.show(table)
    console.say(*remarks(reports[0]), f"Report: {out / 'report.html'}")
