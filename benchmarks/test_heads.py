"""One command for six heads and the untouched one, against a command for each."""

import contextlib
import io
import itertools
import subprocess
import sys

import pytest
import torch

import imr_fast
from imr_fast import cli

TRAINING = [
    *("--steps=8", "--batch=4", "--depth=48", "--burn-in=12", "--train-examples=100"),
    *("--validation-depth=48", "--validation-examples=8"),
]
# The test's source, its examples of each size, and its depth.
TESTS = {
    "DT of width 128": ("ood-mazes:9", 10, 1000),
    "sudoku-small": ("sudoku", 100, 1000),
    "dt-maze-small": ("ood-mazes:9,19", 10, 300),
}


def in_this_process(arguments):
    """The separate commands are spared their start-up."""
    with contextlib.redirect_stdout(io.StringIO()):
        assert cli.main(arguments) == 0


def as_typed(arguments):
    subprocess.run(
        [sys.executable, "-m", "imr_fast.cli", *arguments], capture_output=True, check=True
    )


@pytest.mark.parametrize("way", [in_this_process, as_typed])
@pytest.mark.parametrize("name", TESTS)
def test_many_heads(race, tmp_path, name, way):
    (source, count, depth), model = TESTS[name], name
    if name == "DT of width 128":
        torch.manual_seed(0)
        imr_fast.save(imr_fast.DeepThinking(128), model := str(tmp_path / "model"))
    folders = (f"--out={tmp_path / str(number)}" for number in itertools.count())
    tuning = *TRAINING, f"--test-data={source}", f"--test-examples={count}", f"--test-depth={depth}"
    testing = f"--data={source}", f"--limit={count}", f"--depth={depth}"
    # From a random start, the one command tests the untouched head for each seed too.
    untouched = 3 if name == "sudoku-small" else 1

    def run(command, *flags):
        way([command, model, *flags, next(folders)])

    def separately():
        for readout, seed in itertools.product(("mean", "last"), range(3)):
            run("finetune", *tuning, f"--readout={readout}", f"--seed={seed}")
        for seed in range(untouched):
            run("evaluate", *testing, f"--seed={seed}")

    race(
        f"Six heads of {name}, with their tests and pages, {way.__name__.replace('_', ' ')}",
        "--readouts and --seeds",
        lambda: run("finetune", *tuning, "--readouts", "mean", "last", "--seeds", "0", "1", "2"),
        (6 + untouched) * count * len(source.split(",")) * depth,
        2,
        rounds=1,
        rivals={"plain commands": separately},
    )
