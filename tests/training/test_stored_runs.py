"""Runs that earlier releases stored open, and resume on their own losses.

The fixtures must never be made again: they stand for what users have stored.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import imr_fast
from tests.helpers import FIXTURES
from tests.training.runs import logged


def test_a_run_of_release_1(command):
    shutil.copytree(FIXTURES / "format-1", "run")
    stored = json.loads(Path("run/expected.json").read_text())
    x, seeds = torch.tensor(stored["x"]), torch.arange(1)
    logits = imr_fast.load("run/best.safetensors")(x, depth=2, seeds=seeds).mean_logits
    torch.testing.assert_close(logits, torch.tensor(stored["mean_logits"]), rtol=1e-4, atol=1e-4)
    command("compare", "run", "--out", "joined")
    command("train", "--resume", "--out", "run", "--steps", 5, "--no-evaluate")
    assert logged("run", "task_loss")[-1] == pytest.approx(stored["next_loss"], rel=1e-4)


@pytest.fixture
def release_2():
    """Its runs, copied here, and the losses that it logged when it resumed them itself."""
    shutil.copytree(FIXTURES / "runs" / "release-2", ".", dirs_exist_ok=True)
    losses = json.loads(Path("losses.json").read_text())
    return {run: pytest.approx(values, rel=1e-4) for run, values in losses.items()}


def test_a_built_in_model_on_the_first_puzzles_of_a_folder(release_2, command):
    command("train", "--resume", "--out", "built-in", "--steps", 8)
    assert logged("built-in", "task_loss") == release_2["built-in"]


def test_a_run_that_held_examples_out_ignores_a_later_validation_split(release_2):
    """Release 1 did not know a split called val/."""
    shutil.copytree("tokens/train", "tokens/val")
    for steps in (6, 8):
        imr_fast.run_training(resume=True, out="built-in", steps=steps)
    assert logged("built-in", "task_loss") == release_2["built-in"]


def test_a_module_that_closes_over_its_layer(release_2):
    layer = nn.Linear(4, 4)
    parts = {"encode": nn.Embedding(5, 4), "start": torch.zeros_like, "depth": 3, "grad_steps": 2}
    model = imr_fast.ImR(lambda s, x: layer(s + x).tanh(), nn.Linear(4, 5), **parts)
    x = torch.arange(120).square().view(30, 4) % 7 % 5
    imr_fast.run_training(resume=True, out="own", steps=8, model=model, data=(x, x.roll(1, 1)))
    assert logged("own", "task_loss") == release_2["own"]


HEADS = "--readouts", "mean", "last", "--seeds", 0, 1, "--resume", "--out", "heads"


def test_heads_of_which_two_had_not_begun(release_2, command):
    command("finetune", "built-in", *HEADS)
    for name in ("mean-0", "last-0", "mean-1", "last-1"):
        assert logged(f"heads/{name}", "task_loss") == release_2[f"heads/{name}"]


def test_heads_whose_base_has_changed_since(release_2, command):
    base = imr_fast.load("built-in")
    base.embedding.data += 1
    imr_fast.save(base, "other")
    assert "is not the model" in command("finetune", "other", *HEADS, status=2)


def test_the_report_of_a_resumed_run_stands_for_its_older_best(command, monkeypatch):
    monkeypatch.setattr("imr_fast.reports.write.write_page", lambda *_: None)
    monkeypatch.setattr("imr_fast.reports.plots.accuracy_plots", lambda _: {})
    shutil.copytree(FIXTURES / "format-1", "run")  # it recorded no task, and a new checkpoint would
    best = Path("run/best.safetensors").read_bytes()
    imr_fast.run_training(resume=True, out="run", evaluate=True, test_depth=2)
    assert Path("run/best.safetensors").read_bytes() == best
    command("compare", "run", "--out", "joined")
