"""Tuning the head of a looped language model, on sequences of different lengths."""

import shutil
from pathlib import Path

import pytest
import torch

import imr_fast
from tests.helpers import FIXTURES
from tests.training.runs import assert_same_run, last, logged

HUGINN = FIXTURES / "language" / "huginn"
SHORT = {"steps": 6, "lr": 0.02, "warmup": 0, "depth": 2, "log_every": 1, "evaluate": False}


def counting(count):
    """Pairs of token lists, in which each token is followed by the next."""
    rows = [list(range(first % 5, first % 5 + 3 + first % 4)) for first in range(count)]
    return [(row[:-1], row[1:]) for row in rows]


def test_only_the_head_is_tuned_and_stored():
    base = imr_fast.load(HUGINN)
    model, settings = imr_fast.load(HUGINN), SHORT | {"data": counting(30), "method": "finetune"}
    run = imr_fast.run_training(settings, model=model, out="whole", evaluate=True)
    assert (run.settings.preset, run.settings.select) == ("text-finetune", "loss")
    before, after = logged("whole", "validation_perplexity")
    assert after < before and run.report["perplexity"]["mean"][-1] < before

    head = set(model.parameter_roles()["head"])
    pairs = zip(model.named_parameters(), base.parameters(), strict=True)
    changed = {name for (name, weight), old in pairs if not torch.equal(weight, old)}
    assert changed == {name for name, weight in model.named_parameters() if weight in head}
    assert last("whole").sections["model"].keys() == changed
    torch.testing.assert_close(imr_fast.load("whole").state_dict(), model.state_dict())

    imr_fast.run_training(settings, init=HUGINN, out="parts", steps=3)
    imr_fast.run_training(data=counting(30), resume=True, out="parts", steps=6)
    assert_same_run("parts", "whole")


def test_padding_counts_in_no_loss():
    settings = SHORT | {"data": counting(30), "init": HUGINN, "preset": "finetune", "steps": 2}
    for out, size in (("padded", 4), ("alone", 1)):
        imr_fast.run_training(settings, out=out, micro_batch=size)
    for figure in ("task_loss", "validation_loss"):
        assert logged("padded", figure) == pytest.approx(logged("alone", figure), rel=1e-4)


def test_a_head_is_not_resumed_on_another_base():
    shutil.copytree(HUGINN, "base")
    settings = SHORT | {"data": counting(10), "out": "run"}
    imr_fast.run_training(settings, init="base", preset="finetune", steps=1)
    other = imr_fast.load("base")
    next(other.parameters()).data += 1
    with pytest.raises(ValueError, match="another base"):
        imr_fast.run_training(settings, model=other, resume=True)


def test_what_a_language_model_cannot_do_is_refused(command):
    assert "--data FILE" in command("finetune", HUGINN, status=2)
    with pytest.raises(ValueError, match="only the head"):
        imr_fast.run_training(init=HUGINN, data=counting(10), method="progressive")
    assert not Path("runs").exists()
