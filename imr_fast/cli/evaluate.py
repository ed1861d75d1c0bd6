"""imr-fast evaluate and imr-fast compare."""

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
from imr_fast.cli import console, loading
from imr_fast.core.tensors import working_device
from imr_fast.errors import InputError
from imr_fast.evaluation.job import Options, compute_in
from imr_fast.evaluation.resume import stored_dtype
from imr_fast.evaluation.run import Subject, evaluate_all
from imr_fast.files import path_of, unused_folder
from imr_fast.reports import write
from imr_fast.reports.compare import compare as compare_reports
from imr_fast.signals import advising


@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    checkpoints: Annotated[tyro.conf.Positional[list[str]], tyro.conf.arg(metavar="MODEL...")]
    """A checkpoint, a run folder, hf://owner/repo/file, a language model's folder or name on the
    Hub, or a bundled model: sudoku-expert, sudoku-small or dt-maze-small. Several models get a
    report each, and a comparison."""
    data: str
    """The examples and their labels: a file, a folder, or a built-in source such as sudoku or
    ood-mazes:9,19. For a language model, a file of text or JSON Lines."""
    out: Path | None = None
    """The report's folder; by default a new one under runs/. An evaluation that was interrupted
    there goes on, in the precision that it began with."""
    depth: int | None = None  # type: ignore[assignment]
    """The recurrent updates for each example. By default 512, or a language model's own."""
    model: loading.Factory = None
    task: loading.TaskName = None
    config: loading.Config = ()
    ema: loading.Ema = True
    device: loading.Device = "auto"
    precision: loading.Precision = "auto"
    cuda_graph: loading.CudaGraph = False


def evaluate(flags: Annotated[Flags, tyro.conf.arg(name="")]) -> None:
    """Score a model at every depth, reading both the mean over its trajectory and its last state.

    It prints the tables, and writes them to report.html with the plots, beside report.json and
    examples.csv.
    """
    if not flags.checkpoints:
        raise InputError("name the model to evaluate: imr-fast evaluate MODEL --data SOURCE")
    options = {field.name: getattr(flags, field.name) for field in dataclasses.fields(Options)}
    labels = _labels(flags.checkpoints)
    device = working_device(distributed.own_device(flags.device))
    with distributed.joined(device), ExitStack() as precisions:
        out = path_of(flags.out or distributed.on_first(lambda: unused_folder("evaluation")))
        folders = [out] if len(labels) == 1 else [out / label for label in labels]
        subjects = [
            _open_subject(flags, checkpoint, folder, device, precisions)
            for checkpoint, folder in zip(flags.checkpoints, folders, strict=True)
        ]
        loading.find_code_here(flags.task)
        if len(subjects) > 1:
            write.check_replaceable(out, write.COMPARISON)
        with (
            advising("continue with the same command and --out", out),
            console.progress_bars() as bars,
        ):
            reports = evaluate_all(
                subjects,
                flags.data,
                task=flags.task,
                progress=lambda done, total: bars("evaluating", done, total, {}),
                **options,
            )
        if len(reports) == 1:
            console.show_report(reports[0])
            console.say(f"Report: {out / 'report.html'}")
        else:
            by_label = dict(zip(labels, reports, strict=True))
            comparison = distributed.on_first(lambda: compare_reports(by_label, out=out))
            console.show_comparison(comparison, out)


def _labels(checkpoints: list[str]) -> list[str]:
    """Name each checkpoint by the shortest end of its path that tells it from the others."""
    parts = [Path(name.removesuffix(".safetensors")).parts for name in checkpoints]
    for length in range(1, 1 + max(map(len, parts))):
        labels = [re.sub(r"[^\w.]+", "-", "-".join(own[-length:])).strip(".-") for own in parts]
        if all(labels) and len({label.lower() for label in labels}) == len(labels):
            return labels
    return [f"model-{number}" for number in range(1, 1 + len(checkpoints))]


def _open_subject(
    flags: Flags, checkpoint: str, folder: Path, device: torch.device, precisions: ExitStack
) -> Subject:
    """Load a model and set its precision, which the first process chooses for all."""
    dtype = loading.named_dtype(flags.precision)
    if dtype is None and not flags.overwrite:
        dtype = distributed.on_first(partial(stored_dtype, folder))
    model = loading.open_model(
        checkpoint,
        flags.model,
        device,
        dtype,
        flags.config,
        ema=flags.ema,
        cuda_graph=flags.cuda_graph,
    )
    console.say(loading.introduction(checkpoint, model))
    dtype = dtype or distributed.on_first(partial(loading.default_dtype, model))
    precisions.enter_context(compute_in(model, dtype))
    return Subject(model, folder, checkpoint)


def compare(reports: list[str], /, out: Path | None = None) -> None:
    """Join reports into the paper's tables, with the mean ± sd over seeds and paired differences.

    Args:
        reports: For each model, LABEL=REPORT,REPORT,... with a report's folder or a run folder for
            each seed. LABEL:mean or LABEL:last shows only that readout. Reports without a label
            count as the seeds of one model.
        out: The folder for comparison.html, comparison.md and the plots; by default a new one
            under runs/.
    """
    models: dict[str, list[str]] = {}
    for argument in reports:
        if "=" not in argument or path_of(argument).exists():
            models.setdefault("", []).append(argument)
        else:
            label, _, paths = argument.partition("=")
            models.setdefault(label, []).extend(filter(None, paths.split(",")))
    out = path_of(out or unused_folder("comparison"))
    console.show_comparison(compare_reports(models, out=out), out)
