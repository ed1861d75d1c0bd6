"""However the examples are batched, padded, thinned out or run again, the figures stay."""

import dataclasses
import inspect
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import imr_fast
from imr_fast import startup
from imr_fast.evaluation import collector
from imr_fast.evaluation.run import Subject, evaluate_all
from tests import outside
from tests.evaluation.spying import batches_of
from tests.evaluation.test_defaults import counter
from tests.evaluation.test_precision import loud_mazes
from tests.evaluation.test_together import logistic_family
from tests.helpers import DT32


def regimes():
    rates = torch.tensor([[2.5], [3.9], [3.2], [2.6], [3.9]])
    options = {"depth": 80, "lyapunov": True, "groups": [0, 0, 0, 1, 1]}
    return logistic_family(), (rates, torch.ones(5, dtype=torch.long)), options


def overflows():
    options = {"depth": 6, "window": 2, "backend": "reference", "batch": 3}
    return imr_fast.load(DT32, dtype=torch.float16), loud_mazes(), options


def halting():
    options = {"depth": 130, "halt": True, "batch": 3, "restarts": 2, "noise": 1e-3}
    return *counter([3, 400, 60, 3, 400]), options


@pytest.mark.parametrize("case", [regimes, overflows, halting])
def test_examples_that_share_a_curve_give_the_figures_of_those_that_do_not(monkeypatch, case):
    model, data, options = case()
    truth, seen = imr_fast.run_evaluation(model, data, **options), []
    monkeypatch.setattr(collector, "MOST_OWN_CURVE_POINTS", 0)
    found = imr_fast.run_evaluation(model, data, progress=lambda *a: seen.append(a), **options)
    assert found.rows == truth.rows and seen[-1][0] == seen[-1][1]
    sections = [(found, truth)]
    for name in truth["grouped_by"]:
        assert found[f"by_{name}"].keys() == truth[f"by_{name}"].keys()
        sections += zip(found[f"by_{name}"].values(), truth[f"by_{name}"].values(), strict=True)
    for ours, theirs in sections:
        assert ours["accuracy"] == theirs["accuracy"]
        assert ours["loss"]["mean"] == pytest.approx(theirs["loss"]["mean"], rel=1e-6)


class Sorted(imr_fast.Task):
    def is_valid(self, x, prediction):
        return len(x) == len(prediction) and bool((x >= 0).all())

    def groups(self, x, target):
        return {"length": len(x)}


@pytest.mark.parametrize("takes_padding", [False, True])
def test_sequences_of_any_length_have_the_figures_that_they_have_alone(monkeypatch, takes_padding):
    embedding, step, head = nn.Embedding(8, 4), nn.Linear(4, 4), nn.Linear(4, 8)
    model = imr_fast.ImR(
        lambda state, e: (step(state) + e).tanh(),
        head,
        encode=lambda x: embedding(x.clamp(min=0)),
        start=torch.zeros_like,
        mask=(lambda x: x >= 0) if takes_padding else None,
    )
    pairs = [(x, x.cummax(0).values) for x in (torch.randint(8, (n,)) for n in (15, 3, 16, 3))]
    options = {"depth": 6, "task": Sorted(), "lyapunov": True, "restarts": 2}
    with pytest.warns(UserWarning, match="repeats one trajectory"):
        alone = [imr_fast.run_evaluation(model, (x[None], y[None]), **options) for x, y in pairs]
        batches = batches_of(monkeypatch)
        report = imr_fast.run_evaluation(model, pairs, **options)
    assert len(batches) == (2 if takes_padding else 3) and report["valid"]["mean"] == 1
    for row, single in zip(report.rows, alone, strict=True):
        truth = dataclasses.asdict(single.rows[0]) | {"example": row.example}
        assert row.groups == truth.pop("groups")
        assert {name: getattr(row, name) for name in truth} == pytest.approx(truth, abs=1e-4)
    losses = [single["loss"]["mean"][-1] for single in alone]
    assert report["loss"]["mean"][-1] == pytest.approx(sum(losses) / 4, rel=1e-5)


def test_only_the_depths_that_are_asked_for_are_scored():
    model, data, calls = outside.module(), outside.running_maxima(5), []

    def rows(logits, target):
        calls.append(len(logits))
        return logits.flatten(1).amax(1)

    options = {"depth": 9, "window": 2, "metrics": {"m": rows}}
    full = imr_fast.run_evaluation(model, data, **options)
    calls.clear()
    thin = imr_fast.run_evaluation(model, data, score_depths=(1, 4), **options)
    assert sum(calls) == 1 + 3 * 2 * 5
    for name in ("accuracy", "cell_accuracy", "loss"):
        for readout, curve in full[name].items():
            expected = [value if n in (1, 4, 9) else None for n, value in enumerate(curve, 1)]
            assert thin[name][readout] == pytest.approx(expected)
    assert {row.last_settled_at for row in thin.rows} <= {1, 4, 9}
    assert [row.mean_answer for row in thin.rows] == [row.mean_answer for row in full.rows]


def test_negative_targets_of_a_regression_count():
    class Signs(outside.Difference):
        groups = imr_fast.Task.groups

    model = imr_fast.ImR(lambda s, x: x, torch.clone, start=torch.zeros_like)
    data = torch.ones(4, 1), torch.tensor([1, -1, 1, -1])
    report = imr_fast.run_evaluation(model, data, task=Signs(), depth=1)
    assert (report["examples"], report["loss"]["mean"]) == (4, [2])


def test_a_large_vocabulary_is_scored_one_readout_at_a_time():
    model = imr_fast.ImR(lambda s, x: s + x, nn.Linear(2, 2**15), start=torch.zeros_like)
    x, target = torch.randn(3, 4, 2), torch.randint(2**15, (3, 4))
    report = imr_fast.run_evaluation(model, (x, target), depth=3)
    for name, scale in (("mean", 2), ("last", 3)):
        loss = F.cross_entropy(model.head(scale * x).flatten(0, 1), target.flatten())
        assert report["loss"][name][-1] == pytest.approx(loss.item(), rel=1e-5)


def test_the_kernels_hear_of_the_whole_job(monkeypatch):
    announced, job = [], startup.job
    monkeypatch.setattr(startup, "job", lambda **size: announced.append(size) or job(**size))
    options = {"limit": 2, "depth": 3, "restarts": 2, "noise": 0.1}
    imr_fast.run_evaluation(imr_fast.load(DT32), "ood-mazes:9,19", **options)
    assert [math.prod(size.values()) for size in announced] == [4 * 3 * 2]


@pytest.mark.parametrize("heads", [1, 2])
def test_few_frames_lie_between_the_caller_and_the_step(heads):
    depths, package = [], Path(imr_fast.__file__).parent

    def step(state, x):
        files = [Path(frame.filename) for frame in inspect.stack(0)]
        depths.append(sum(package in file.parents for file in files))
        return state / 2 + x

    data, options = (torch.randn(2, 3), torch.arange(2)), {"depth": 2, "restarts": 2, "noise": 0.1}
    models = [imr_fast.ImR(step, nn.Linear(3, 3), start=torch.zeros_like) for _ in range(heads)]
    if heads == 1:
        imr_fast.run_evaluation(*models, data, out="out", **options)
    else:
        evaluate_all([*map(Subject, models)], data, **options)
    assert max(depths) <= 11
