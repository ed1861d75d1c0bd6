"""python -m imr_fast.evaluate: accuracy at every depth, and stability, for both readouts."""

import dataclasses
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro

from imr_fast import console, distributed
from imr_fast.checkpoints.loading import load
from imr_fast.data.sources import load_data
from imr_fast.defaults import Precision, fastest_dtype
from imr_fast.evaluation.options import Options
from imr_fast.evaluation.progress import stored_dtype
from imr_fast.evaluation.run import run_evaluation
from imr_fast.evaluation.tables import entries_of, remarks, tables
from imr_fast.files import unused_folder
from imr_fast.models.base import Model, check_device
from imr_fast.signals import Interrupted


@dataclass(frozen=True, kw_only=True)
class _Flags(Options):
    """Evaluate a model at every depth, reading both the mean and the last state."""

    model: tyro.conf.Positional[str]
    """A checkpoint, a run folder, hf://owner/repo/file, or a bundled model's name."""
    data: str
    """A path, or a name such as ood-mazes:9,19."""
    out: Path | None = None
    """The report's folder; by default a new one under runs/."""
    device: str = "auto"
    """auto, cpu or cuda."""
    precision: Precision = "auto"
    """The dtype of the arithmetic. auto keeps that of an evaluation in --out; else it is float32
    on a CPU, and on a GPU bfloat16 for EqR and float16 for Deep Thinking."""
    ema: bool = True
    """Use the averaged weights, where the checkpoint has them."""


def _load(flags: _Flags, device: torch.device) -> Model:
    """The model in its precision, which the first process chooses for all."""
    dtype, out = None, flags.out
    if flags.precision != "auto":
        dtype = getattr(torch, flags.precision)
    elif out and not flags.overwrite:
        dtype = distributed.on_first(lambda: stored_dtype(out))
    model = load(flags.model, device=device, dtype=dtype or torch.float32, ema=flags.ema)
    return model.compute_in(dtype or distributed.on_first(lambda: fastest_dtype(model)))


def evaluate(arguments: list[str]) -> None:
    flags = tyro.cli(_Flags, prog="imr-fast evaluate", args=arguments)
    options = {field.name: getattr(flags, field.name) for field in dataclasses.fields(Options)}
    with distributed.joined(check_device(flags.device)) as device:
        model = _load(flags, device)
        data = load_data(flags.data, flags.split, flags.limit)
        out = flags.out or distributed.on_first(lambda: unused_folder("evaluation"))
        try:
            with console.progress_bars() as bars:
                report = run_evaluation(
                    model,  # type: ignore[arg-type]
                    data,
                    out=out,
                    name=flags.model,
                    progress=lambda done, total: bars("evaluating", done, total, {}),
                    **options,
                )
        except Interrupted as interruption:
            interruption.advice = f"continue with the same command and --out {out}"
            raise
    for table in tables(entries_of(report)):
        console.show(table)
    console.say(*remarks(report), f"Report: {out / 'report.html'}")


if __name__ == "__main__":
    sys.exit(console.run_command(lambda: evaluate(sys.argv[1:])))
