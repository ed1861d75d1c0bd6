"""imr-fast solve: answers to a user's own Sudoku puzzles and mazes, checked by the rules."""

import json as jsonlib
import sys
from pathlib import Path

import torch

from imr_fast.checkpoints.loading import load
from imr_fast.cli import console
from imr_fast.cli.opening import (
    Config,
    Precision,
    fastest_dtype,
    introduction,
    named_dtype,
    overrides_in,
)
from imr_fast.engine.rollout import check_depths
from imr_fast.errors import InputError, check_count
from imr_fast.evaluation.solving import solve_all
from imr_fast.files import path_of, write_bytes
from imr_fast.models.base import working_device
from imr_fast.reports.text import printable
from imr_fast.tasks.puzzles import puzzles_for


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
    network.compute_in(dtype or fastest_dtype(network) or torch.float32)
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
