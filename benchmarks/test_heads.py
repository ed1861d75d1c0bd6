"""One command for six heads and the untouched one, against a command for each."""

import contextlib
import io
import itertools

from imr_fast import cli

TEST = "ood-mazes:9,19"
SMALL = [
    *("--steps=8", "--batch=4", "--depth=48", "--burn-in=12", "--train-examples=100"),
    *("--validation-depth=48", "--validation-examples=8", f"--test-data={TEST}"),
    *("--test-examples=10", "--test-depth=300"),
]


def test_many_heads(race, tmp_path):
    folders = (f"--out={tmp_path / str(number)}" for number in itertools.count())

    def run(command, *flags):
        with contextlib.redirect_stdout(io.StringIO()):
            assert cli.main([command, "dt-maze-small", *flags, next(folders)]) == 0

    def separately():
        for readout, seed in itertools.product(("mean", "last"), range(3)):
            run("finetune", *SMALL, f"--readout={readout}", f"--seed={seed}")
        run("evaluate", f"--data={TEST}", "--limit=10", "--depth=300")

    race(
        "Six heads of dt-maze-small, with their tests and pages",
        "--readouts and --seeds",
        lambda: run("finetune", *SMALL, "--readouts", "mean", "last", "--seeds", "0", "1", "2"),
        7 * 20 * 300,
        2,
        rounds=1,
        rivals={"plain commands": separately},
    )
