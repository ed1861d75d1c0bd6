"""Against numbers that the upstream EqR, TRM and Deep Thinking code computed."""

import json

import numpy as np
import pytest
import torch

import imr_fast
from tests import conformance
from tests.helpers import DT32, FIXTURES, error

CASES = json.loads((FIXTURES / "cases" / "cases.json").read_text())


def check(name, backend, device):
    found = conformance.measure(CASES[name], backend, device)
    expected = dict(np.load(FIXTURES / "cases" / f"{name}.npz"))
    worst, where = conformance.worst_error(CASES[name], found, expected)
    assert worst <= 1, where


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n == "sudoku-plain")) for n in CASES]
)
def test_on_cpu(name, backend):
    check(name, backend, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "auto"])
@pytest.mark.parametrize("name", CASES)
def test_on_gpu(name, backend):
    check(name, backend, "cuda")


@pytest.mark.parametrize(
    ("build", "head", "total"),
    [
        (lambda: imr_fast.EqR("maze"), 768, 264_066),
        (lambda: imr_fast.EqR("maze", prefix=0), 768, 263_938),
        (lambda: imr_fast.EqR("sudoku"), 5632, 5_029_378),
        (lambda: imr_fast.EqR("sudoku", prefix=0), 5632, 4_855_298),
        (imr_fast.DeepThinking, 39_312, 783_504),
    ],
)
def test_parameter_counts_of_table_4(build, head, total):
    sizes = {name: weight.numel() for name, weight in build().named_parameters()}
    assert sum(sizes.values()) == total
    assert sum(size for name, size in sizes.items() if name.startswith("head")) == head


@pytest.mark.parametrize("file", ["eqr-trainer.pth", "eqr-omegaconf.pth"])
@pytest.mark.parametrize(("ema", "key"), [(True, "last_ema"), (False, "last_raw")])
def test_eqr_checkpoints(file, ema, key):
    stored = np.load(FIXTURES / "checkpoints" / "eqr-expected.npz")
    x, high, low, last = (torch.from_numpy(stored[name]) for name in ("x", "high", "low", key))
    model = imr_fast.load(FIXTURES / "checkpoints" / file, ema=ema)
    assert not model.training
    assert error(model(x, depth=3, state=(high, low)).last_logits, last) < 2e-5


def test_trm_checkpoint():
    stored = np.load(FIXTURES / "checkpoints" / "trm-expected.npz")
    out = imr_fast.load(FIXTURES / "checkpoints" / "trm" / "step_100")(
        torch.from_numpy(stored["x"]), depth=3
    )
    assert error(out.last_logits, torch.from_numpy(stored["last"])) < 2e-5


@pytest.mark.parametrize(
    ("size", "count", "mean", "last"),
    [
        (9, 100, [71, 98, 100, 100, 99], [93, 98, 98, 98, 98]),
        pytest.param(19, 30, [0, 3, 9, 18, 28], [2, 5, 19, 27, 28], marks=pytest.mark.slow),
    ],
)
def test_trained_dt_solves_as_many_mazes_as_upstream(size, count, mean, last):
    report = imr_fast.run_evaluation(
        imr_fast.load(DT32), f"ood-mazes:{size}", limit=count, depth=100
    )
    assert report["backend"] == "native"
    for readout, expected in (("mean", mean), ("last", last)):
        solved = [report["accuracy"][readout][depth - 1] * count for depth in (10, 20, 30, 50, 100)]
        assert solved == pytest.approx(expected, abs=1.001)  # rounding may move a count by one
