"""Other people's models, tasks and data in run_training."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import imr_fast
from tests import outside
from tests.helpers import TINY, python
from tests.outside import running_maxima
from tests.training.runs import assert_same_run

QUICK = {"batch": 6, "warmup": 2, "evaluate": False, "device": "cpu", "log_every": 1}
QUICK["decay_steps"] = 1500


def train(build=outside.module, out="run", seed_of_weights=0, **settings):
    torch.manual_seed(seed_of_weights)
    settings = {"data": running_maxima(40), "steps": 4, **QUICK, **settings}
    return imr_fast.run_training(model=build(), out=out, **settings)


def stop_at(step):
    def progress(stage, done, total, figures):
        if done >= step:
            raise KeyboardInterrupt

    return progress


def test_the_running_maximum_is_learned_and_resumed_bit_for_bit():
    def run(out, **settings):
        torch.manual_seed(0)
        module = outside.module(depth=10, grad_steps=4, lean=False)
        data = running_maxima(4000)
        return imr_fast.run_training(model=module, data=data, steps=400, out=out, **settings)

    whole = run("whole", test_data=running_maxima(300, seed=1))
    assert whole.report["examples"] == 300 and whole.report["accuracy"]["mean"][-1] > 0.8
    chosen = whole.settings
    assert (chosen.depth, chosen.grad_steps, chosen.noise, chosen.train_examples) == (
        10,
        4,
        0,
        None,
    )
    with pytest.raises(KeyboardInterrupt):
        run("parts", progress=stop_at(310))
    resumed = run("parts", resume=True, evaluate=False)
    assert_same_run("whole", "parts")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_dropout_closures_pytrees_ties_and_a_random_dataset_resume_bit_for_bit():
    options = {"build": outside.busy_module, "data": outside.Jittered(30), "ema": 0.5}
    options |= {"micro_batch": 4, "noise": 0.01, "outer_steps": 3}
    before = torch.manual_seed(0) and outside.busy_module()
    whole = train(out="whole", steps=8, **options | {"evaluate": True, "test_depth": 5})
    train(out="parts", steps=5, **options)
    train(out="parts", steps=8, resume=True, seed_of_weights=7, **options)
    assert_same_run("whole", "parts")

    imr_fast.save(before, "before")
    start, end = before.state_dict(), whole.model.state_dict()
    assert len(start) > 10 and not any(torch.equal(start[name], end[name]) for name in start)
    lines = [json.loads(line) for line in Path("whole/metrics.jsonl").read_text().splitlines()]
    assert lines[0]["halt_loss"] > 0 and 0 < lines[-1]["validation_cell_accuracy"] < 1
    loaded = imr_fast.load("whole", model=outside.busy_module())
    torch.testing.assert_close(loaded.state_dict(), end, rtol=0, atol=0)
    assert Path("whole/eval/trajectory.png").exists()


def test_training_leaves_the_random_streams_alone():
    module, data = outside.module(0.2), running_maxima(20)
    before = torch.get_rng_state(), np.random.get_state()[1].tolist()
    run = imr_fast.run_training(model=module, data=data, steps=2, **QUICK)
    assert run.model is module and not module.training
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == np.random.get_state()[1].tolist()


def weights_after(**settings):
    return train(precision="float64", batch=5, **settings).model.state_dict()


@pytest.mark.slow
def test_micro_batches_and_two_processes_give_the_same_weights():
    truth = weights_after(out="one")
    torch.testing.assert_close(weights_after(out="micro", micro_batch=2), truth, rtol=0, atol=1e-9)
    python(__file__, processes=2)
    two = imr_fast.load("two", model=outside.module().double())
    torch.testing.assert_close(two.state_dict(), truth, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("build", "settings", "head"),
    [
        (outside.module, {}, "head."),
        (outside.Relaxation, {"data": outside.differences(40), "task": outside.Difference}, "out."),
    ],
)
def test_finetuning_changes_only_the_head(build, settings, head):
    before = torch.manual_seed(0) and build().state_dict()
    run = train(build, method="finetune", **settings)
    after = imr_fast.load("run/last.safetensors", model=build()).state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {f"{head}weight", f"{head}bias"}
    assert all(weight.requires_grad for weight in run.model.parameters())


def test_roles_come_from_the_model_and_not_from_names():
    class Named(outside.Relaxation):
        def parameter_roles(self):
            return {"sign": [self.inject.bias], "block": self.mix.parameters()}

    before = torch.manual_seed(0) and Named()
    options = {"data": outside.differences(40), "task": outside.Difference, "weight_decay": 0}
    after = train(Named, steps=1, warmup=0, block_lr_scale=0, prefix_lr=0.5, **options).model
    assert torch.equal(before.mix.weight, after.mix.weight)
    torch.testing.assert_close(
        (before.inject.bias - after.inject.bias).abs(), torch.full((16,), 0.5)
    )


@pytest.mark.parametrize(
    ("settings", "figure"),
    [({"steps": 150}, "cell_accuracy"), ({}, "accuracy")],
)
@pytest.mark.slow
def test_a_shift_of_16_cells_and_6_tokens_is_no_sudoku(settings, figure):
    for split, count in (("train", 1200), ("test", 100)):
        x = np.random.default_rng(count).integers(1, 6, (count, 16))
        Path("data", split).mkdir(parents=True)
        Path("data", split, "dataset.json").write_text('{"vocab_size": 6, "seq_len": 16}')
        np.save(f"data/{split}/all__inputs.npy", x)
        np.save(f"data/{split}/all__labels.npy", np.roll(x, 1, 1))
    notes = []
    run = imr_fast.run_training(settings, data="data", progress=lambda *a: notes.append(a[3]))
    assert "assumed task classes, since the data is neither" in notes[0]["note"]
    assert run.report[figure]["mean"][-1] > 0.9 and run.report["valid"] is None


def test_a_built_in_model_trains_on_arrays():
    settings = {name: value for name, value in TINY.items() if not name.endswith("examples")}
    run = imr_fast.run_training(settings, data=running_maxima(30))
    assert (run.model.config.tokens, run.model.config.cells) == (8, 10)
    with pytest.raises(ValueError, match="given in memory; pass data="):
        imr_fast.run_training(out=run.folder, resume=True)
    with pytest.raises(ValueError, match="not the data that this run was trained on"):
        imr_fast.run_training(out=run.folder, resume=True, data=running_maxima(30, seed=1))


class _HiddenWeight(outside.Relaxation):
    def __init__(self):
        super().__init__()
        self.scale = torch.ones(2, requires_grad=True)

    def bind(self, x, noise, backend):
        return super().bind(self.scale * x, noise, backend)


class _WithNotes(outside.Relaxation):
    def get_extra_state(self):
        return "notes"


class _Reduced(outside.Difference):
    def loss(self, logits, target, x):
        return super().loss(logits, target, x).mean()


X, Y = running_maxima(20)
REGRESSION = {"build": outside.Relaxation, "data": outside.differences(20)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            REGRESSION | {"build": _HiddenWeight, "task": outside.Difference},
            "neither trained nor saved",
        ),
        ({"build": lambda: nn.Linear(2, 2)}, "wrap a step and a head in imr_fast.ImR"),
        ({"build": lambda: outside.module(start=None)}, "give ImR a `start`"),
        ({"data": (X, Y + 5)}, "the model has only 8 classes"),
        ({"data": (X, Y[:, 0])}, r"it predicts \(10,\).*labels are \(\)"),
        ({"data": (X, Y[:5])}, "must hold the same examples"),
        ({"data": torch.utils.data.DataLoader(X)}, "must be a pair"),
        ({"data": [(X[0, :n], Y[0, :n]) for n in range(1, 9)]}, "differ in shape; pad them"),
        ({"task": "sudoku"}, "does not have the shape and tokens of Sudoku"),
        ({"task": "chess"}, "task must be"),
        (REGRESSION | {"build": _WithNotes, "task": outside.Difference}, "takes only tensors"),
        (REGRESSION, "regression, pass a Task"),
        (REGRESSION | {"task": _Reduced()}, 'reduction="none"'),
    ],
)
def test_what_cannot_train_is_refused_before_anything_is_written(settings, message):
    with pytest.raises(ValueError, match=message):
        train(**settings)
    assert not Path("run").exists()


def test_a_run_is_resumed_only_with_its_own_task():
    train(**REGRESSION, task=outside.Difference())
    with pytest.raises(ValueError, match="Pass it as task="):
        train(**REGRESSION, resume=True)
    with pytest.raises(ValueError, match="cannot be resumed with 'classes'"):
        train(**REGRESSION, resume=True, task=imr_fast.Task())


if __name__ == "__main__":
    weights_after(out="two", seed_of_weights=int(os.environ["RANK"]))
