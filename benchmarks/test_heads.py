"""One command for six heads and the untouched one, against a command for each."""

import contextlib
import io
import itertools

import pytest
import torch

import imr_fast
from imr_fast import cli

TRAINING = [
    *("--steps=8", "--batch=4", "--depth=48", "--burn-in=12", "--train-examples=100"),
    *("--validation-depth=48", "--validation-examples=8"),
]
# The test's source, its mazes of each size, and its depth. Seven pages are drawn either way.
TESTS = {"width 128": ("ood-mazes:9", 10, 1000), "dt-maze-small": ("ood-mazes:9,19", 10, 300)}


@pytest.mark.parametrize("name", TESTS)
def test_many_heads(race, tmp_path, name):
    (source, count, depth), model = TESTS[name], name
    if name == "width 128":
        torch.manual_seed(0)
        imr_fast.save(imr_fast.DeepThinking(128), model := str(tmp_path / "model"))
    folders = (f"--out={tmp_path / str(number)}" for number in itertools.count())
    tuning = *TRAINING, f"--test-data={source}", f"--test-examples={count}", f"--test-depth={depth}"

    def run(command, *flags):
        with contextlib.redirect_stdout(io.StringIO()):
            assert cli.main([command, model, *flags, next(folders)]) == 0

    def separately():
        for readout, seed in itertools.product(("mean", "last"), range(3)):
            run("finetune", *tuning, f"--readout={readout}", f"--seed={seed}")
        run("evaluate", f"--data={source}", f"--limit={count}", f"--depth={depth}")

    race(
        f"Six heads of DT, {name}, with their tests and pages",
        "--readouts and --seeds",
        lambda: run("finetune", *tuning, "--readouts", "mean", "last", "--seeds", "0", "1", "2"),
        7 * count * len(source.split(",")) * depth,
        2,
        rounds=1,
        rivals={"plain commands": separately},
    )
