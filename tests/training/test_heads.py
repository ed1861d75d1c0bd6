"""finetune --readouts --seeds, and the data that a fine-tuning takes by default."""

import itertools
import json
import os
import re
import shlex
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

import imr_fast
from imr_fast.checkpoints.format import read_checkpoint
from imr_fast.evaluation import loop
from imr_fast.training import trainer
from imr_fast.training.finetune import tune_heads
from tests.helpers import DT32, ROOT, TINY, flags
from tests.training.runs import last

SHORT = {
    "depth": 4,
    "burn_in": 1,
    "validation_depth": 5,
    "steps": 4,
    "validate_every": 2,
    "batch": 3,
    "micro_batch": 2,
    "lr": 0.01,
    "train_examples": 12,
    "validation_examples": 3,
    "test_examples": 2,
    "test_depth": 6,
    "stability_window": 3,
}


@pytest.fixture(autouse=True)
def no_pictures(request, monkeypatch):
    """They take most of the time."""
    if "tables_2_and_7" not in request.node.name:
        monkeypatch.setattr("imr_fast.reports.write.write_page", lambda *_: None)
        monkeypatch.setattr("imr_fast.reports.plots.accuracy_plots", lambda _: {})


def assert_same_run(folder, other):
    for name in ("best", "last"):
        found, truth = (read_checkpoint(Path(f, f"{name}.safetensors")) for f in (folder, other))
        torch.testing.assert_close(found.sections, truth.sections, atol=1e-6, rtol=1e-4)
        assert found.run["step"] == truth.run["step"]
    found, truth = (json.loads(Path(f, "eval/report.json").read_text()) for f in (folder, other))
    assert all(found[key] == truth[key] for key in ("cell_accuracy", "stability", "seed"))
    assert found["loss"]["mean"] == pytest.approx(truth["loss"]["mean"], rel=1e-3)


@pytest.mark.parametrize("model", ["sudoku-small", "dt-maze-small"])
def test_each_head_is_that_of_its_own_command(command, monkeypatch, model):
    rollouts, inner_loop = [], trainer.inner_loop
    monkeypatch.setattr(
        trainer, "inner_loop", lambda *a, **k: rollouts.append(1) or inner_loop(*a, **k)
    )
    drive = mock.Mock(wraps=loop.drive)
    monkeypatch.setattr(loop, "drive", drive)
    several = "--readouts", "last", "mean", "--seeds", 0, 1
    printed = command("finetune", model, *several, *flags(SHORT), "--out", "all")
    assert len(rollouts) == 2 * 4 * 2  # seeds, updates and micro-batches
    assert drive.call_count == (2 if model == "sudoku-small" else 1)  # a pass for each start
    assert "tuned mean: 2" in printed and "untouched last" in printed
    for readout, seed in itertools.product(("mean", "last"), (0, 1)):
        one = {"readout": readout, "seed": seed, "out": f"{readout}-{seed}"}
        command("finetune", model, *flags(SHORT | one))
        assert_same_run(f"all/{readout}-{seed}", one["out"])
    first, second = (last(f"all/mean-{seed}").sections for seed in (0, 1))
    assert any(not torch.equal(w, second["model"][name]) for name, w in first["model"].items())


@pytest.mark.filterwarnings("error:training without a CUDA graph")
def test_shared_rollouts_under_graphs(graphed):
    called = SHORT | {"preset": "sudoku-finetune", "init": "sudoku-small", "device": graphed.device}
    called |= {"steps": 8, "validate_every": 8, "precision": "float32", "backend": "reference"}
    tune_heads(
        called | {"out": "all"}, {}, readouts=["mean", "last"], seeds=None, progress=lambda *_: None
    )
    assert graphed.replays
    graphed.off()
    imr_fast.run_training(called, readout="last", out="alone")
    assert_same_run("all/last-0", "alone")


def test_heads_go_on_after_an_interruption():
    called = SHORT | {"preset": "sudoku-finetune", "init": "sudoku-small", "log_every": 1}

    def tune(listen=lambda *_: None, **more):
        tune_heads(called | more, {}, readouts=["mean", "last"], seeds=[0, 1], progress=listen)

    def stop(stage, done, total, figures):
        if done == 2 and "task_loss" in figures:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt) as stopped:
        tune(stop, out="cut")
    assert "--resume" in stopped.value.advice and not Path("cut/mean-1").exists()
    with pytest.raises(ValueError, match="already holds a run"):
        tune(out="cut")
    tune(out="cut", resume=True)
    tune(out="whole")
    for name in ("mean-0", "last-0", "last-1"):
        assert_same_run(f"cut/{name}", f"whole/{name}")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--seeds 0 0", "each only once"),
        ("--seeds 0 1 --seed 2", "not both"),
        ("--seeds 0 -1", "seed"),
        ("--readouts mean --resume", "holds no run to resume"),
        ("--readouts best", "invalid choice"),
        ("--seeds 0 1 --test-data nothing", "neither a file"),
    ],
)
def test_refusals_leave_nothing(command, more, message):
    arguments = "finetune", "sudoku-small", *more.split(), *flags(SHORT), "--out", "all"
    assert message in command(*arguments, status=2)
    assert not Path("all").exists()


def test_a_checkpoint_is_tuned_on_the_kind_of_data_that_it_was_trained_on(command):
    command("data", "export", "sudoku:size=4,count=30", "--out", "mine")
    imr_fast.run_training(TINY, data="mine", out="base")
    short = flags({k: v for k, v in SHORT.items() if "examples" not in k})
    command("finetune", "base", *short, "--out", "tuned")
    settings = Path("tuned/settings.yaml").read_text()
    assert "\ndata: mine\n" in settings and "validation_examples: 5\n" in settings
    Path("mine").rename("moved")
    assert "mine, which is not here" in command("finetune", "base", *short, status=2)
    command("finetune", "base", *short, "--data", "moved")


def test_the_manuals_command_for_tables_2_and_7(command):
    manual = (ROOT / "docs" / "reproducing.md").read_text()
    arguments = shlex.split(re.search(r"imr-fast (finetune dt_net\.pth .*)", manual)[1])
    Path("dt_net.pth").write_bytes(DT32.read_bytes())
    small = SHORT | {"steps": 2, "test_data": "ood-mazes:9", "test_examples": 12}
    printed = command(*arguments, *flags(small))
    folder = Path(arguments[arguments.index("--out") + 1])
    assert "By start degree" in (folder / "comparison.html").read_text()
    assert "untouched last: 1, untouched mean: 1, tuned last: 3, tuned mean: 3" in printed
    assert len(list(folder.glob("*/eval/report.html"))) == 6
    assert max(map(len, printed.partition("Reports in")[0].splitlines())) <= 80
