"""Choosing a backend, and the check at first use."""

import sys
import time
import warnings

import pytest
import torch

from imr_fast.errors import BackendError
from imr_fast.kernels import backends, dt, first_use, native
from imr_fast.kernels.dt.reference import Kernels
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


class Wrong(Kernels):
    def head(self, state):
        return super().head(state) * 1.01


class WrongGradient(Kernels):
    def step(self, state, depth):
        state = super().step(state, depth)
        return 2 * state - state.detach()


class HidesNan(Kernels):
    def head(self, state):
        return super().head(state.nan_to_num(0))


class Failing(Kernels):
    def step(self, state, depth):
        raise RuntimeError("out of shared memory")


@pytest.fixture
def candidates(monkeypatch):
    """Checks on the CPU, with stand-ins for the kernels and a clock that they advance."""
    clock, built = [0.0], []

    def arrange(**kinds):
        def build(backend, *arguments):
            kind, cost = kinds.get(backend, (Kernels, 10))

            class Timed(kind):
                def step(self, state, depth):
                    clock[0] += cost
                    return super().step(state, depth)

            built.append(backend)
            return Timed(backend, *arguments)

        monkeypatch.setattr(dt, "build", build)
        monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
        monkeypatch.setattr(backends, "CHECKED_DEVICES", ("cpu",))
        monkeypatch.setattr(backends, "obstacle", lambda *_: None)
        monkeypatch.setitem(backends.CANDIDATES, ("dt", "cpu"), list(kinds))
        return built

    return arrange


def chosen(batch=3, **options):
    return lively_dt(4)(torch.ones(batch, 3, 5, 5), depth=1, **options).backend


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        (Wrong, {}, "results are wrong"),
        (WrongGradient, {"grad_steps": 1}, "results are wrong"),
        (HidesNan, {}, "hides a NaN"),
        (Failing, {}, "out of shared memory"),
    ],
)
def test_a_wrong_or_failing_candidate_gives_way_to_the_next(candidates, kind, options, reason):
    candidates(native=(kind, 1), cudnn=(Kernels, 5))
    with pytest.warns(backends.FallbackWarning, match=reason):
        assert chosen(**options) == "cudnn"
    assert bool(first_use.cached()) == (kind is not Failing)


def test_a_slow_candidate_gives_way_to_the_library(candidates):
    candidates(native=(Kernels, 11))
    with pytest.warns(backends.FallbackWarning, match="library path is faster"):
        assert chosen() == "reference"


def test_the_choice_is_cached_on_disk_by_bucket(candidates):
    built = candidates(native=(Kernels, 3), cudnn=(Kernels, 2))
    with warnings.catch_warnings(action="error"):
        assert chosen(3) == "cudnn"
    first_use._known.clear()
    built.clear()
    assert chosen(4) == "cudnn" and built == ["cudnn"]
    assert chosen(5) == "cudnn" and "reference" in built
    for path in first_use.cache_folder().iterdir():
        path.write_text("{")
    first_use._known.clear()
    assert chosen(4) == "cudnn" and len(first_use.cached()) == 1


def test_the_check_leaves_the_random_stream_alone(candidates):
    candidates(native=(Kernels, 3))
    before = torch.get_rng_state()
    with torch.inference_mode():
        assert backends.choose("dt", "auto", torch.ones(1, 3, 5, 5), (4, 5, 5)) == "native"
    assert torch.equal(before, torch.get_rng_state())


def test_no_check_during_compilation(monkeypatch):
    monkeypatch.setattr(backends, "CHECKED_DEVICES", ("cpu",))
    torch.compiler.reset()
    model = small_eqr()
    with pytest.warns(backends.FallbackWarning, match="cannot be checked"):
        out = torch.compile(model, backend="eager", fullgraph=True)(batch_for(model), depth=2)
    assert out.backend == "reference" and not first_use.cached()


def test_doctor(command):
    printed = command("doctor", "--device", "cpu", "--batch", 1)
    assert torch.__version__.split("+")[0] in printed
    assert printed.count("native") == 4 and printed.count("fastest") == 4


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
