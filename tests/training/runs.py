"""What the tests of training share."""

import json
from pathlib import Path

import torch

from imr_fast.checkpoints.format import read_checkpoint
from imr_fast.training.prepare import prepare
from imr_fast.training.run import plan_run
from imr_fast.training.trainer import Trainer
from tests import helpers

# With a schedule of its own, so that a short run is the beginning of a longer one.
TINY = helpers.TINY | {"decay_steps": 1500}


def setup_of(settings):
    return prepare(plan_run(settings), torch.device("cpu"))


def trainer_of(settings):
    return Trainer(setup_of(settings), Path("unused"))


def last(folder):
    return read_checkpoint(Path(folder, "last.safetensors"))


def logged(folder, name):
    """The values of one figure in metrics.jsonl."""
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [line[name] for line in lines if name in line]


def assert_same_run(folder, other):
    """Weights, EMA, optimizer, carried states and counters, bit for bit; and the logged losses."""
    torch.testing.assert_close(last(folder).sections, last(other).sections, rtol=0, atol=0)
    assert last(folder).run["step"] == last(other).run["step"]
    assert logged(folder, "task_loss") == logged(other, "task_loss")


def during_update(monkeypatch, step, action):
    """Call action(trainer) as that update begins."""
    train_step = Trainer.train_step

    def hooked(trainer):
        if trainer.step + 1 == step:
            action(trainer)
        train_step(trainer)

    monkeypatch.setattr(Trainer, "train_step", hooked)
