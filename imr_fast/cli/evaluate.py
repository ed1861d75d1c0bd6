"""imr-fast evaluate: accuracy at every depth, and stability, for both readouts."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
import tyro

from imr_fast import distributed
from imr_fast.cli import console
from imr_fast.cli.opening import Precision, fastest_dtype, named_dtype, open_model, open_task
from imr_fast.evaluation.options import Options
from imr_fast.evaluation.precision import compute_in
from imr_fast.evaluation.progress import stored_dtype
from imr_fast.evaluation.run import run_evaluation
from imr_fast.files import path_of, unused_folder
from imr_fast.models.base import working_device
from imr_fast.reports.tables import entries_of, remarks, tables
from imr_fast.signals import Interrupted


@dataclass(frozen=True, kw_only=True)
class _Flags(Options):
    """Evaluate a model at every depth, reading both the mean and the last state."""

    checkpoint: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="MODEL")]
    """A checkpoint, a run folder, hf://owner/repo/file, or a bundled model's name."""
    data: str
    """A path, or a name such as ood-mazes:9,19."""
    model: str | None = None
    """package.module:factory, which builds your own model."""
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


def _stored_dtype(flags: _Flags) -> torch.dtype | None:
    out = flags.out and path_of(flags.out)
    return distributed.on_first(lambda: stored_dtype(out)) if out and not flags.overwrite else None


def evaluate(arguments: list[str]) -> None:
    flags = tyro.cli(_Flags, prog="imr-fast evaluate", args=arguments)
    options = {field.name: getattr(flags, field.name) for field in dataclasses.fields(Options)}
    with distributed.joined(working_device(flags.device)) as device:
        dtype = named_dtype(flags.precision) or _stored_dtype(flags)
        model = open_model(flags.checkpoint, flags.model, device, dtype, flags.ema)
        task = open_task(flags.checkpoint, flags.task)
        # The first process chooses for all.
        precision = compute_in(model, dtype or distributed.on_first(lambda: fastest_dtype(model)))
        out = flags.out or distributed.on_first(lambda: unused_folder("evaluation"))
        try:
            with precision, console.progress_bars() as bars:
                report = run_evaluation(
                    model,
                    flags.data,
                    task=task,
                    out=out,
                    name=flags.checkpoint,
                    progress=lambda done, total: bars("evaluating", done, total, {}),
                    **options,
                )
        except Interrupted as interruption:
            interruption.advice = f"continue with the same command and --out {out}"
            raise
    for table in tables(entries_of(report)):
        console.show(table)
    console.say(*remarks(report), f"Report: {out / 'report.html'}")
