import errno
import multiprocessing
import random
import signal
import time
from pathlib import Path

import pytest
import torch

import imr_fast
from imr_fast import cli
from imr_fast.kernels import select
from tests.helpers import flags, python
from tests.training.runs import TINY, assert_same_run, during_update, last

FULL = TINY | {
    "optimizer": "adam-atan2",
    "ema": 0.9,
    "loss": "stablemax",
    "replace_probability": 0.3,
}
DT = TINY | {"preset": "dt-imr", "data": "dt-mazes:size=5", "width": 4, "depth": 3, "grad_steps": 2}


@pytest.mark.parametrize("settings", [TINY, FULL, DT])
def test_resuming_changes_no_bit(command, settings, two_threads):
    command("train", *flags(settings | {"steps": 8, "out": "whole"}))
    command("train", *flags(settings | {"out": "halves"}))
    command("train", "--resume", "--out", "halves", "--steps", 8)
    assert_same_run("halves", "whole")


@pytest.mark.slow
def test_resuming_changes_no_bit_with_two_processes():
    for arguments in (
        FULL | {"steps": 8, "out": "whole"},
        FULL | {"out": "halves"},
        {"resume": True, "out": "halves", "steps": 8},
    ):
        python("-m", "imr_fast.train", *flags(arguments), processes=2)
    assert_same_run("halves", "whole")
    assert imr_fast.run_training(resume=True, out="halves", steps=9).step == 9  # now with one


def test_a_run_is_never_overwritten_unasked(command):
    command("train", *flags(TINY), "--out", "run")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    assert "already holds a run" in command("train", *flags(TINY), "--out", "run", status=2)
    assert "cannot be resumed with 0.5" in command(
        "train", "--resume", "--out", "run", "--lr", 0.5, status=2
    )
    assert "not the data" in command(
        "train", "--resume", "--out", "run", "--data", "sudoku:size=4,seed=1", status=2
    )
    assert "no run to resume" in command("train", "--resume", "--out", "typo", status=2)
    command("train", *flags(TINY | {"data": "typo"}), "--out", "run", "--overwrite", status=2)
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}
    command("train", *flags(TINY | {"steps": 1}), "--out", "run", "--overwrite")
    assert last("run").run["step"] == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits(command, monkeypatch, number):
    imr_fast.run_training(FULL, out="whole")
    during_update(monkeypatch, 2, lambda _: signal.raise_signal(number))
    command("train", *flags(FULL), "--out", "run", status=128 + number)
    assert last("run").run["step"] == 2
    imr_fast.run_training(resume=True, out="run")
    assert_same_run("run", "whole")


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(monkeypatch):
    during_update(monkeypatch, 4, lambda trainer: trainer.model.head.data.fill_(torch.nan))
    with pytest.raises(RuntimeError, match=r"non-finite in update 4; .* the last good checkpoint"):
        imr_fast.run_training(FULL, out="run", checkpoint_every=3, log_every=6, steps=9)
    assert last("run").run["step"] == 3
    assert imr_fast.load("run").head.isfinite().all()


@pytest.mark.parametrize("failing", range(1, 11))
def test_a_full_disk_loses_nothing(command, monkeypatch, failing):
    settings, writes, write = (
        FULL | {"checkpoint_every": 1, "validate_every": 2},
        [],
        Path.write_bytes,
    )
    imr_fast.run_training(settings, out="whole")

    def half_written(path, data):
        writes.append(path)
        if len(writes) != failing:
            return write(path, data)
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", half_written)
    command("train", *flags(settings), "--out", "run", status=1)
    command("train", *flags(settings), "--out", "run", *["--resume"] * any(Path("run").iterdir()))
    assert_same_run("run", "whole")


def test_sigkill_at_random_moments():
    context, rng = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["imr_fast.cli", "torch._dynamo"])
    settings = FULL | {
        "checkpoint_every": 1,
        "validate_every": 2,
        "steps": 10**6,
        "out": Path("run").resolve(),
    }
    metrics = Path("run/metrics.jsonl")
    for _ in range(20):
        before = metrics.stat().st_mtime_ns if metrics.exists() else 0
        resume = ["--resume"] * Path("run/settings.yaml").exists()
        process = context.Process(target=cli.main, args=(["train", *flags(settings), *resume],))
        process.start()
        while process.is_alive() and not (
            metrics.exists() and metrics.stat().st_mtime_ns != before
        ):
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.3))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        for path in Path("run").glob("*.safetensors"):
            imr_fast.load(path)
    steps = last("run").run["step"] + 2
    imr_fast.run_training(resume=True, out="run", steps=steps)
    imr_fast.run_training(settings, out="whole", steps=steps, checkpoint_every=10**6)
    assert_same_run("run", "whole")


def test_a_run_keeps_its_choice_of_backend(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(select.ON_CPU, "eqr", [])
        imr_fast.run_training(FULL, out="run")
    imr_fast.run_training(resume=True, out="run", steps=8)
    imr_fast.run_training(FULL, out="whole", steps=8, backend="reference")
    assert last("run").run["backend"] == "reference"
    assert_same_run("run", "whole")


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [FULL, DT])
def test_on_a_gpu(settings):
    run = imr_fast.run_training(
        settings, device="cuda", out="run", evaluate=True, test_data=settings["data"]
    )
    assert run.report["precision"] == "bfloat16"
    assert imr_fast.run_training(resume=True, out="run", steps=6).step == 6
