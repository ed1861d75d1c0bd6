"""Callbacks, validation metrics and factories; and a run's own report against a fresh one."""

import inspect
import random
from pathlib import Path

import pytest
import torch
from torch import nn

import imr_fast
from tests import outside
from tests.outside import running_maxima
from tests.training.runs import assert_same_run, logged

QUICK = {"batch": 6, "steps": 4, "log_every": 2, "evaluate": False, "device": "cpu"}
QUICK["data"] = running_maxima(30)


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    """Its pictures take most of the time."""
    monkeypatch.setattr("imr_fast.reports.write.write_page", lambda *_: None)


def test_callbacks_see_each_log_line_and_leave_the_run_as_it_is():
    seen = []

    def watch(step, figures, model):
        seen.append((step, dict(figures), model))
        figures.clear()
        model.eval()(QUICK["data"][0])
        torch.rand(1)

    def model():
        return outside.module(dropout=0.2)

    run = imr_fast.run_training(QUICK, model=model, callbacks=[watch, watch], out="watched")
    assert [step for step, _, _ in seen] == [2, 2, 4, 4] and seen[0][2] is run.model
    assert [figures["task_loss"] for _, figures, _ in seen[1::2]] == logged("watched", "task_loss")
    assert [seen[-1][1]["validation_loss"]] == logged("watched", "validation_loss")
    imr_fast.run_training(QUICK, model=model, out="alone")
    assert_same_run("watched", "alone")


def test_validation_and_the_report_have_the_metrics():
    metrics = {"right": lambda logits, y: (logits.argmax(-1) == y).float().mean(1)}
    settings = {"validate_every": 2, "evaluate": True, "test_depth": 2, "micro_batch": 4}
    run = imr_fast.run_training(QUICK | settings, model=outside.module, metrics=metrics)
    cells = logged(run.folder, "validation_cell_accuracy")
    assert len(cells) == 2 and logged(run.folder, "validation_right") == pytest.approx(cells)
    cells = run.report["cell_accuracy"]["mean"]
    assert run.report["metrics"]["right"]["mean"] == pytest.approx(cells)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"callbacks": print}, "a list of functions"),
        ({"metrics": [print]}, "must map names"),
        ({"metrics": {"mine": lambda logits, y: logits.mean()}}, "one number for each example"),
        ({"metrics": {"loss": lambda logits, y: y.sum(1)}}, "another name"),
        ({"model": lambda: None}, "a NoneType is not"),
        ({"model": lambda width: None}, "without arguments"),
    ],
)
def test_a_wrong_hook_is_refused_before_anything_is_written(hooks, message):
    with pytest.raises(ValueError, match=message):
        imr_fast.run_training(QUICK, out="run", **{"model": outside.module} | hooks)
    assert not Path("run").exists()


def test_the_seed_covers_a_factorys_initial_weights():
    def initial_head(seed):
        torch.rand(1)
        return imr_fast.run_training(QUICK, model=outside.module, steps=0, seed=seed).model.head

    assert torch.equal(initial_head(1).weight, initial_head(1).weight)
    assert not torch.equal(initial_head(1).weight, initial_head(2).weight)


@pytest.mark.parametrize("method", ["deep-supervision", "progressive", "finetune"])
def test_few_frames_lie_between_run_training_and_the_users_step(method):
    package, counts = str(Path(imr_fast.__file__).parent), []

    def count(*_):
        files = [frame.filename for frame in inspect.stack(0)]
        if not any(file.endswith("function.py") for file in files):  # a backward pass
            counts.append(sum(file.startswith(package) for file in files))

    model = outside.module()
    model.step.register_forward_hook(count)
    imr_fast.run_training(QUICK, model=model, steps=2, method=method, evaluate=True, test_depth=2)
    assert 0 < max(counts) <= 11


def drawn_job(seed):
    """A factory of a small module, its task and data, and settings."""
    rng = random.Random(seed)
    is_regression, has_halt, is_tied, is_pair, starts_at_random = (
        rng.random() < 0.5 for _ in range(5)
    )
    gain, depth = rng.uniform(0.5, 1.5), rng.randint(2, 4)

    def factory():
        embedding, layer, head = nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        features, dropout, halt = torch.randn(8, 8) / 3, nn.Dropout(0.1), nn.Linear(8, 1)
        if is_tied:
            head.weight = embedding.weight

        def step(state, x):
            new = dropout(gain * layer(state["fast"] @ features + x)).tanh()
            return {"fast": new, "slow": (state["slow"] + new) / 2} if is_pair else {"fast": new}

        def start(x):
            first = torch.randn_like(x) if starts_at_random else torch.zeros_like(x)
            return {"fast": first, "slow": 0 * first} if is_pair else {"fast": first}

        return imr_fast.ImR(
            step,
            lambda state: head(state["slow" if is_pair else "fast"]),
            encode=embedding,
            start=start,
            halt=(lambda state: halt(state["fast"].mean(1))) if has_halt else None,
            depth=depth,
        )

    class Regression(imr_fast.Task):
        tolerance = 2.0

        def predict(self, logits, x):
            return logits[..., 0]

        def loss(self, logits, target, x):
            return (logits[..., 0] - target).square()

    x, y = running_maxima(31, seed, length=rng.randint(1, 4))
    y = y - 4 if is_regression else y
    settings = {
        "task": Regression() if is_regression else None,
        "data": (x[:20], y[:20]),
        "test_data": (x[20:], y[20:]),
        "method": rng.choice(["deep-supervision", "progressive", "finetune"]),
        "readout": rng.choice(["mean", "last"]),
        "burn_in": rng.randrange(depth),
        "optimizer": rng.choice(["adam-atan2", "adamw", "adam", "muon"]),
        "ema": rng.choice([None, 0.5]),
        "precision": rng.choice(["auto", "float64"]),
        "micro_batch": rng.choice([None, 4]),
        "seed": rng.randrange(3),
        "test_depth": rng.randint(5, 12),
    }
    return factory, settings, {"batch": rng.randint(1, 7), "window": rng.randint(2, 5)}


@pytest.mark.parametrize("seed", range(12))
def test_a_runs_own_report_equals_a_fresh_evaluation_of_its_checkpoint(seed):
    factory, settings, other = drawn_job(seed)
    settings |= {"validate_every": 2, "warmup": 0, "lr": 0.05, "evaluate": True}
    run = imr_fast.run_training(QUICK | settings, model=factory)
    imr_fast.save(run.model, "saved")
    for path in (run.folder, "saved"):
        model = factory().double() if settings["precision"] == "float64" else factory()
        fresh = imr_fast.run_evaluation(
            imr_fast.load(path, model=model),
            settings["test_data"],
            task=settings["task"],
            depth=settings["test_depth"],
            seed=settings["seed"],
            **other,
        )
        same = "model_sha256", "data_sha256", "task", "trained_readout", "burn_in", "stability"
        for key in (*same, "accuracy", "mean_minus_last"):
            assert fresh[key] == run.report[key], key
        for key in ("cell_accuracy", "loss"):
            for readout, curve in fresh[key].items():
                assert curve == pytest.approx(run.report[key][readout], rel=1e-4), key
        assert fresh["trained_readout"] == settings["readout"]
        assert fresh["burn_in"] == settings["burn_in"]
