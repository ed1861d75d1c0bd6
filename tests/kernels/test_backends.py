"""Choosing a backend."""

import sys

import pytest
import torch

from imr_fast.errors import BackendError
from imr_fast.kernels import backends, native
from tests.helpers import batch_for, error, lively_dt, small_eqr


def test_a_named_backend_says_why_it_cannot_run(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    model = small_eqr()
    with pytest.raises(BackendError, match="Triton"):
        model(batch_for(model), backend="triton")
    with pytest.raises(BackendError, match=r"float32, not torch\.float64"):
        model.double()(batch_for(model), backend="native")


def test_auto_warns_once_and_names_the_checkout(monkeypatch):
    native.extension.cache_clear()
    monkeypatch.setitem(sys.modules, "imr_fast._native", None)
    model = lively_dt(4)
    with pytest.warns(backends.FallbackWarning, match="pip install -e") as caught:
        used = [model(batch_for(model), depth=1).backend for _ in range(2)]
    assert used == ["reference"] * 2 and len(caught) == 1


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("native dt_loop=fastest", "no variant 'fastest'"),
        ("native dt_loop=winograd/x", "cannot be read"),
        ("native dt_loop=wgmma/128", "cannot run here"),
    ],
)
def test_a_stored_plan_that_does_not_fit_is_refused(backend, message):
    model = lively_dt(4)
    with pytest.raises(BackendError, match=message):
        model(batch_for(model), depth=1, backend=backend)


def test_doctor(command):
    printed = command("doctor", "--device", "cpu", "--batch", 1)
    assert torch.__version__.split("+")[0] in printed
    assert printed.count("reference") == 12 and printed.count("chosen") == 6


@pytest.mark.gpu
@pytest.mark.parametrize("build", [small_eqr, lambda: lively_dt(32)])
def test_a_callers_cuda_graph_can_capture_a_rollout(build):
    model = build().compute_in(torch.bfloat16).cuda()
    x = batch_for(model).cuda()
    options = {"depth": 5, "backend": "triton" if build is small_eqr else "native"}
    options["seeds"] = torch.arange(3, device="cuda")
    model(x, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = model(x, **options)
    x.copy_(batch_for(model))
    graph.replay()
    assert error(out.mean_logits, model(x, **options).mean_logits) < 1e-6
