"""imr-fast predict: a model's answers for inputs that have no labels."""

import csv
import itertools
import json
import json as jsonlib
import sys
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from imr_fast import tasks
from imr_fast.checkpoints.finding import locate
from imr_fast.checkpoints.loading import load, training_record
from imr_fast.cli import console
from imr_fast.cli.loading import (
    Config,
    Precision,
    default_dtype,
    introduction,
    named_dtype,
    open_model,
    open_task,
    overrides_in,
)
from imr_fast.core.reasoner import Trainable
from imr_fast.core.task import Task
from imr_fast.data.archives import unlabelled
from imr_fast.data.arrays import write_array
from imr_fast.data.dataset import DataSet, Part
from imr_fast.engine.readout import Readout
from imr_fast.engine.rollout import check_depths
from imr_fast.errors import InputError, check_count
from imr_fast.evaluation.precision import compute_in
from imr_fast.evaluation.solving import Attempt, predict_all, solve_all
from imr_fast.files import path_of, replacing, write_bytes, write_text
from imr_fast.models.base import Model, working_device
from imr_fast.reports.tables import printable
from imr_fast.tasks.folders import files_of
from imr_fast.tasks.inputs import is_puzzle_file, load_inputs
from imr_fast.tasks.puzzles import puzzles_for
from imr_fast.tasks.sources import check_unambiguous

FORMAT = 1


def _write_npy(path: Path, attempts: list[Attempt], answers: list[Any]) -> None:
    def marked(attempt: Attempt) -> np.ndarray:
        values = attempt.prediction
        values = values.double() if values.dtype == torch.bfloat16 else values
        missing = np.nan if values.is_floating_point() else -1
        return values.numpy() if attempt.finite else np.full(values.shape, missing)

    write_array(path, np.stack([marked(attempt) for attempt in attempts]))


def _write_jsonl(path: Path, attempts: list[Attempt], answers: list[Any]) -> None:
    lines = [{"format": FORMAT, "example": n, "answer": a} for n, a in enumerate(answers)]
    write_text(path, "".join(f"{json.dumps(line)}\n" for line in lines))


def _write_csv(path: Path, attempts: list[Attempt], answers: list[Any]) -> None:
    """A column for each cell, so that no spreadsheet takes a grid for one long number."""
    widest = max(attempt.prediction.numel() for attempt in attempts)
    with replacing(path) as scratch, scratch.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["format", "example", *(f"answer_{n}" for n in range(widest))])
        for number, attempt in enumerate(attempts):
            cells = attempt.prediction.flatten().tolist() if attempt.finite else []
            writer.writerow([FORMAT, number, *cells])


_WRITERS = {".npy": _write_npy, ".jsonl": _write_jsonl, ".csv": _write_csv}


def _inputs(
    model: Trainable, source: str, split: str, limit: int | None
) -> tuple[DataSet, list[Any]]:
    """The data, and the puzzles behind it if it is a file of them."""
    if not is_puzzle_file(source):
        return load_inputs(source, split, limit, getattr(model, "_input_tokens", None)), []
    if not isinstance(model, Model):
        raise InputError(f"{source}: your own model takes a .npy, a .npz, or a data folder")
    puzzles = puzzles_for(source, model.config)[1][:limit]
    by_shape = itertools.groupby((puzzle.model_input() for puzzle in puzzles), key=np.shape)
    arrays = [np.stack(list(inputs)) for _, inputs in by_shape]
    return DataSet(source, None, None, [Part(x, unlabelled(len(x))) for x in arrays]), puzzles


def _is_input(out: Path, data: str, checkpoint: str) -> bool:
    """Also under another name, or as one of a data folder's own files."""
    source = path_of(data)
    inputs = [source, locate(checkpoint), *(files_of(source) if source.is_dir() else [])]
    return any(path.is_file() and out.samefile(path) for path in inputs)


def predict(
    checkpoint: str,
    /,
    data: str,
    out: Path,
    model: str | None = None,
    task: str | None = None,
    depth: int = 512,
    burn_in: int | None = None,
    readout: Literal["mean", "last"] = "mean",
    split: str = "test",
    limit: int | None = None,
    seed: int = 0,
    backend: str = "auto",
    device: str = "auto",
    precision: Precision = "auto",
    overwrite: bool = False,
    config: Config = (),
) -> None:
    """Write a model's answer for each input, in order.

    Args:
        checkpoint: A checkpoint, a run folder, hf://owner/repo/file, or a bundled model's name.
        data: A .npy or .npz of inputs, a file of puzzles, or any SOURCE. Labels are not needed.
        out: A new .npy, .jsonl or .csv file.
        model: package.module:factory, which builds your own model.
        task: package.module:MyTask, which turns logits into answers.
        depth: Recurrent updates for each example.
        burn_in: Updates left out of the mean; by default the model's own, or else 0.
        readout: Predict from the mean over the trajectory, or from its last state.
        split: Which split to read, where the source has several.
        limit: Keep the first N examples of each size.
        seed: Seeds the random starts.
        backend: auto, reference, native or triton.
        device: auto, cpu or cuda.
        precision: As for evaluate.
        overwrite: Replace the file, if there is one.
        config: As for evaluate.
    """
    check_depths(depth, burn_in or 0, None)
    check_count("seed", seed, 0, 2**63 - 1)
    check_count("limit", 1 if limit is None else limit, 1)
    out, device = path_of(out), str(working_device(device))
    check_unambiguous(data)
    if (write := _WRITERS.get(out.suffix.lower())) is None:
        raise InputError(f"{out}: --out must end in one of {', '.join(_WRITERS)}")
    if out.exists() and (not overwrite or _is_input(out, data, checkpoint)):
        raise InputError(f"{out}: exists; choose another name, or --overwrite if it is no input")
    dtype = named_dtype(precision)
    network = open_model(checkpoint, model, device, dtype, config)
    console.say(introduction(checkpoint, network))
    chosen = open_task(checkpoint, task)
    chosen = chosen or tasks.TASKS.get(training_record(checkpoint).get("task"), Task)()
    inputs, puzzles = _inputs(network, data, split, limit)
    if write is _write_npy and len({part.inputs.shape[1:] for part in inputs.parts}) > 1:
        raise InputError(f"{out}: the inputs differ in size, so write a .jsonl or a .csv")
    burn_in = getattr(network, "burn_in", 0) if burn_in is None else burn_in
    window = Readout(depth - 1 if readout == "last" else burn_in or 0)

    attempts: list[Attempt] = []
    with compute_in(network, dtype or default_dtype(network)), console.progress_bars() as bars:
        for attempt in predict_all(network, chosen, inputs, depth, window, seed, backend):
            attempts.append(attempt)
            bars("predicting", len(attempts), len(inputs), {})
    answers: list[Any] = [attempt.prediction.tolist() for attempt in attempts]
    for number, puzzle in enumerate(puzzles):
        answers[number] = puzzle.text(attempts[number].prediction.numpy())
    write(
        out, attempts, [a if at.finite else None for a, at in zip(answers, attempts, strict=True)]
    )
    if reruns := sum(attempt.rerun for attempt in attempts):
        console.say(f"{reruns:,} examples overflowed float16, and were run again in float32.")
    if lost := sum(not attempt.finite for attempt in attempts):
        console.say(f"The state of {lost:,} examples turned non-finite. They have no answer.")
    console.say(f"Wrote {len(attempts):,} answers to {out}")


def solve(
    model: str,
    file: str = "-",
    /,
    json: bool = False,
    depth: int | None = None,
    restarts: int = 16,
    picture: Path | None = None,
    device: str = "auto",
    precision: Precision = "auto",
    config: Config = (),
) -> None:
    """Solve Sudoku puzzles or mazes, and check each answer by the rules.

    Args:
        model: A bundled model (sudoku-expert, sudoku-small, dt-maze-small), a checkpoint or a run
            folder.
        file: A file of puzzles, - for standard input, or one puzzle as a string.
        json: Print a JSON line for each puzzle, with its "puzzle", "answer" and "valid".
        depth: The most updates for one try; by default 256, and 5,000 for Deep Thinking.
        restarts: The most random starts for one puzzle (EqR).
        picture: A new PNG file for a solved maze. Several are numbered.
        device: auto, cpu or cuda.
        precision: auto is float32 on a CPU; on a GPU, bfloat16 for EqR and float16 for DT.
        config: As for evaluate.
    """
    check_count("restarts", restarts, 1)
    check_depths(1 if depth is None else depth, 0, None)
    dtype, picture = named_dtype(precision), picture and path_of(picture)
    network = load(model, device=working_device(device), dtype=dtype, config=overrides_in(config))
    network.compute_in(dtype or default_dtype(network) or torch.float32)
    task, puzzles = puzzles_for(file, network.config)
    pictures = [
        picture
        if picture is None or len(puzzles) == 1
        else picture.with_stem(f"{picture.stem}-{n}")
        for n in range(1, len(puzzles) + 1)
    ]
    if picture and (
        not hasattr(puzzles[0], "png") or any(path and path.exists() for path in pictures)
    ):
        raise InputError(f"{picture}: --picture is for mazes, and needs a name that is not taken")
    print(printable(introduction(model, network)), file=sys.stderr)
    inputs = [puzzle.model_input() for puzzle in puzzles]
    restarts = restarts if network._starts_at_random else 1
    attempts = solve_all(network, task, inputs, depth or task.solving_depth, restarts)
    solved = reruns = 0
    for number, (puzzle, attempt, path) in enumerate(
        zip(puzzles, attempts, pictures, strict=True), 1
    ):
        prediction = attempt.prediction.numpy()
        solved += attempt.valid
        reruns += attempt.rerun
        if path and attempt.valid:
            write_bytes(path, puzzle.png(prediction))
        if json:
            answer = puzzle.text(prediction) if attempt.finite else None
            print(
                jsonlib.dumps({"puzzle": puzzle.text(), "answer": answer, "valid": attempt.valid})
            )
        elif attempt.valid:
            print(f"Puzzle {number}: solved at depth {attempt.depth}")
            print(puzzle.drawing(prediction), end="\n\n")
        else:
            cause = (
                "no answer obeyed the rules" if attempt.finite else "the state turned non-finite"
            )
            print(f"Puzzle {number}: NOT solved: {cause} by depth {attempt.depth:,}\n")
    if not json and len(puzzles) > 1:
        console.say(f"Solved {solved:,} of {len(puzzles):,}.")
    if reruns:
        print(
            f"{reruns:,} of {len(puzzles):,} overflowed float16, and were run again in float32.",
            file=sys.stderr if json else sys.stdout,
        )
