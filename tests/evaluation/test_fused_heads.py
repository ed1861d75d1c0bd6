"""Several heads within one fused loop: each is scored exactly as on its own."""

import dataclasses
import warnings

import numpy as np
import pytest
import torch

import imr_fast
from imr_fast.evaluation import scoring
from imr_fast.evaluation.run import Subject, evaluate_all
from imr_fast.kernels import select
from tests.evaluation.spying import record_fused_loops
from tests.helpers import DEVICE, batch_for, lively_dt, small_eqr, with_other_head
from tests.kernels.catalogue import force
from tests.kernels.conftest import quicker_interpreter  # noqa: F401


@pytest.fixture(autouse=True)
def no_separate_heads(monkeypatch):
    monkeypatch.delattr(scoring, "SeparateHeadScorer")


def examples_for(model, count=3, image=(7, 10)):
    """EqR's have different numbers of scored cells."""
    x = batch_for(model, count, image)
    if isinstance(model, imr_fast.DeepThinking):
        return x, torch.randint(2, (count, *image)) * (x != 0).any(1)
    return x, x.flip(1).where(torch.arange(x.shape[1]) > torch.arange(count)[:, None], -1)


def assert_as_alone(models, data, **options):
    reports = evaluate_all([*map(Subject, models)], data, **options)
    assert reports[0]["loss"] != reports[-1]["loss"]
    for model, report in zip(models, reports, strict=True):
        alone = imr_fast.run_evaluation(model, data, **options)
        assert [*map(dataclasses.asdict, report.rows)] == [*map(dataclasses.asdict, alone.rows)]
        for name in ("accuracy", "cell_accuracy", "stability", "non_finite", "backend"):
            assert report[name] == alone[name]
        losses = (np.array([*each["loss"].values()], float) for each in (report, alone))
        np.testing.assert_allclose(*losses, rtol=2e-7)  # a float32 of sums in any order
    return reports


def heads_of(model, count=3):
    return [model, *(with_other_head(model) for _ in range(count - 1))]


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: lively_dt(16), {"depth": 70, "window": 9}),
        (lambda: lively_dt(20), {"depth": 11, "window": 4, "burn_in": 5, "batch": 2}),
        (small_eqr, {"depth": 70, "window": 9, "batch": 2}),
        (lambda: small_eqr("attention"), {"depth": 11, "window": 4, "burn_in": 5, "noise": 0.2}),
    ],
)
def test_on_the_cpu(two_threads, monkeypatch, build, options):
    """The threads share the third example, and each step is a native call of its own."""
    monkeypatch.setattr("imr_fast.kernels.native.FLOPS_PER_CALL", 1)
    model = build()
    assert_as_alone(heads_of(model), examples_for(model), backend="native", **options)


@pytest.mark.parametrize("build", [lambda: lively_dt(16), small_eqr])
def test_a_head_that_diverged_spoils_no_other(build):
    models = heads_of(build())
    list(models[1].parameter_roles()["head"])[-1].data.fill_(torch.nan)
    with warnings.catch_warnings(action="ignore"):
        reports = assert_as_alone(models, examples_for(models[0]), depth=9, window=4)
    assert [report["non_finite"] for report in reports] == [0, 3, 0]


@pytest.mark.kernel
@pytest.mark.parametrize(
    "build", [lambda: lively_dt(4), lambda: small_eqr(low_updates=1, width=16)]
)
def test_in_triton(build):
    model, depth = build().to(DEVICE), 3 if DEVICE == "cpu" else 60
    options = {"depth": depth, "window": depth * 2 // 3, "burn_in": 1, "backend": "triton"}
    assert_as_alone(heads_of(model, 2), examples_for(model, 2), **options)


@pytest.mark.parametrize("variant", ["mma", "wgmma"])
@pytest.mark.parametrize("device", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_in_cuda(emulate, monkeypatch, variant, device):
    if device == "cuda" and variant == "wgmma" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    force(monkeypatch, "native", dt_loop=variant)
    if device == "emulator":  # the CPU's distances take no float16
        device, choose = emulate("address" if variant == "mma" else None), select.choose_one
        monkeypatch.setattr(select, "choose_one", lambda op, _, x: choose(op, "reference", x))
    model = lively_dt(4).compute_in(torch.float16).to(device)
    data = examples_for(model, 2, (3, 4))
    assert_as_alone(heads_of(model, 2), data, depth=2, backend="native")


def test_eqrs_recorded_step_scores_every_head(monkeypatch):
    record_fused_loops(monkeypatch)
    model = small_eqr()
    assert_as_alone(heads_of(model), examples_for(model), depth=45, window=7, backend="reference")
