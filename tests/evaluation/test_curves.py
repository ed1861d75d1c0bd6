"""Cell accuracy, the loss, the user's metrics and groups, and the burn-in, against rollouts."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import imr_fast
from imr_fast.tasks.sources import load_data
from tests import outside
from tests.evaluation.test_known_systems import rotation, system
from tests.helpers import DT32


def margin(logits, target):
    return logits.flatten(1).amax(1)


def readouts(model, x, depth, burn_in):
    with torch.no_grad():
        out = imr_fast.rollout(model, x, depth=depth, burn_in=min(burn_in, depth - 1))
    return {"mean": out.mean_logits, "last": out.last_logits}


@pytest.mark.parametrize(("own", "given"), [(0, None), (2, None), (2, 0), (0, 5)])
def test_every_curve_at_every_depth(own, given):
    model, (x, target) = outside.module(burn_in=own).eval(), outside.running_maxima(9)
    target[::2, 6:] = -1
    groups = {"odd": [n % 2 for n in range(9)], "first": lambda x, target: x[:, 0] > 3}
    options = {"depth": 8, "window": 3, "batch": 4, "burn_in": given, "groups": groups}
    report = imr_fast.run_evaluation(model, (x, target), metrics={"m": margin}, **options)
    sections = [(report, slice(None)), (report["by_odd"]["1"], slice(1, None, 2))]
    sections.append((report["by_first"]["True"], x[:, 0] > 3))
    for depth in range(1, 9):
        for name, logits in readouts(model, x, depth, own if given is None else given).items():
            for section, rows in sections:
                z, y = logits[rows], target[rows]
                losses = [F.cross_entropy(*one, ignore_index=-1) for one in zip(z, y, strict=True)]
                truth = (z.argmax(-1) == y)[y >= 0].double(), torch.stack(losses), margin(z, y)
                curves = section["cell_accuracy"], section["loss"], section["metrics"]["m"]
                found = [curve[name][depth - 1] for curve in curves]
                assert found == pytest.approx([float(t.mean()) for t in truth], rel=1e-5)


@pytest.mark.parametrize("burn_in", [0, 4])
@pytest.mark.parametrize("backend", ["native", "triton", "reference"])
def test_fused_scoring_gives_the_same_curves(backend, burn_in):
    model, data = imr_fast.load(DT32), "ood-mazes:9"
    options = {"limit": 3, "depth": 7, "window": 3, "burn_in": burn_in, "backend": backend}
    report = imr_fast.run_evaluation(model, data, **options)
    x, target = load_data(data, "test", 3).parts[0].batch(slice(None))
    for depth in range(1, 8):
        for name, logits in readouts(model, x, depth, burn_in).items():
            loss = F.cross_entropy(logits, target, reduction="none")[x.amax(1) > 0].mean()
            right = (model.predict(logits, x) == target).double().mean()
            assert report["loss"][name][depth - 1] == pytest.approx(float(loss), rel=1e-3)
            assert report["cell_accuracy"][name][depth - 1] == pytest.approx(float(right))


@pytest.mark.parametrize("burn_in", [0, 170])
@pytest.mark.parametrize(
    "model", [rotation(2 / 7, -0.2), system(lambda s, x: 0.5 * s + 0.5, (-700.5, 1.0, 1.0))]
)
def test_early_stopping_completes_the_curves(model, burn_in):
    data = torch.zeros(3, 1, dtype=torch.long), torch.ones(3, 1, dtype=torch.long)
    options = {"depth": 1000, "burn_in": burn_in, "batch": 2, "metrics": {"m": margin}}
    full, early = (imr_fast.run_evaluation(model, data, early_stop=on, **options) for on in (0, 1))
    assert burn_in < early["extrapolated"]["after_depth"] < 300
    assert early["cell_accuracy"] == full["cell_accuracy"]
    # The true mean still swings with each unfinished period: by up to 0.8 / 30 after this burn-in.
    for name, close in (("mean", 0.03), ("last", 1e-5)):
        assert early["loss"][name] == pytest.approx(full["loss"][name], abs=close)
        assert early["metrics"]["m"][name] == pytest.approx(full["metrics"]["m"][name], abs=close)


def test_a_non_finite_example_has_no_cell_right_and_no_loss():
    model = imr_fast.ImR(lambda s, x: s * x, lambda s: F.pad(s, (1, 0)), start=torch.ones_like)
    data = torch.tensor([[1.0], [1e30]]), torch.tensor([1, 1])
    with pytest.warns(RuntimeWarning, match="non-finite"):
        report = imr_fast.run_evaluation(model, data, depth=3, out="out", pictures=False)
    assert report["cell_accuracy"]["mean"] == [1, 0.5, 0.5]
    assert report["loss"]["last"][-1] == pytest.approx(float(F.softplus(torch.tensor(-1.0))))
    assert "NaN" not in Path("out/report.json").read_text()


def test_a_reasoner_of_release_1_whose_logits_are_no_classes_still_evaluates():
    model, (x, y) = outside.Relaxation(), outside.differences(20)
    report = imr_fast.run_evaluation(model, (x, y > 0), depth=4, noise=0.0, restarts=2)
    right = model.predict(imr_fast.rollout(model, x, depth=4).mean_logits, x) == (y > 0)
    assert report["accuracy"]["mean"][-1] == pytest.approx(float(right.double().mean()))
    assert report["loss"] is None


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_a_grid_of_integers_reaches_the_model_as_it_needs_it(dtype):
    x = torch.randint(4, (5, 3, 3), dtype=dtype)
    for encode in (nn.Embedding(4, 4), nn.Sequential(nn.Unflatten(2, (3, 1)), nn.Linear(1, 4))):
        model = imr_fast.ImR(lambda s, e: e, lambda s: s, encode=encode, start=torch.zeros_like)
        assert imr_fast.run_evaluation(model, (x, x), depth=1)["examples"] == 5


def test_classes_on_another_axis():
    class Segmenting(imr_fast.Task):
        class_axis = 1

    x = torch.randn(4, 3, 3, 3)
    model = imr_fast.ImR(lambda s, x: x, lambda s: s, start=torch.zeros_like)
    report = imr_fast.run_evaluation(model, (x, x.argmax(1)), task=Segmenting(), depth=1)
    assert report["accuracy"]["mean"] == [1]
    assert report["loss"]["mean"][0] == pytest.approx(float(F.cross_entropy(x, x.argmax(1))))


def test_an_interrupted_evaluation_keeps_its_curves_and_groups():
    model, data = outside.module(), outside.running_maxima(6)
    options = {"depth": 3, "batch": 2, "metrics": {"m": margin}, "groups": ["a", "b"] * 3}

    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        imr_fast.run_evaluation(model, data, out="out", progress=interrupt, **options)
    assert json.loads(Path("out/progress-0.json").read_text())["rows"]
    with pytest.raises(ValueError, match="another metric_names"):
        imr_fast.run_evaluation(model, data, out="out", **options | {"metrics": {}})
    resumed, whole = (imr_fast.run_evaluation(model, data, out=o, **options) for o in ("out", None))
    assert all(resumed[key] == whole[key] for key in ("loss", "metrics", "by_group"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": {"m": lambda z, y: z.mean()}}, "one value for each example"),
        ({"metrics": [margin]}, "must map names"),
        ({"groups": {"g": [1, 2]}}, "each of the 4 examples"),
        ({"groups": {"g": lambda x, y: x}}, "one value for each example"),
        ({"burn_in": 3}, "burn_in"),
        ({"halt": True}, "halting head"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(options, message):
    with pytest.raises(ValueError, match=message):
        data = outside.running_maxima(4)
        imr_fast.run_evaluation(outside.module(), data, depth=3, out="out", **options)
    assert not Path("out").exists()
