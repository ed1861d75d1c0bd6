"""An ImR's steps as graphs: recorded ones on the CPU, and real ones on a GPU."""

import gc
import itertools
import random
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

import imr_fast
from imr_fast.engine import cuda_graphs
from imr_fast.kernels import FallbackWarning, graphs
from tests import outside, recording
from tests.helpers import assert_same, gradients

DEEP = {"depth": 101, "grad_steps": None}


def graphed_module(step, head=torch.clone, start=torch.zeros_like):
    return imr_fast.ImR(step, head, start=start, cuda_graph=True)


def eagerly(module, *arguments, **options):
    module.cuda_graph = False
    try:
        return module(*arguments, **options)
    finally:
        module.cuda_graph = True


def same(found, truth):
    fields = ("mean_logits", "last_logits", "halt_logit")
    torch.testing.assert_close(*([getattr(out, name) for name in fields] for out in (found, truth)))


@pytest.fixture(autouse=True)
def no_unexpected_fallback():
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        yield


@pytest.mark.parametrize("options", [{}, {"burn_in": 70, "depth": 150}, {"noise": 0.1}])
def test_graphs_are_reused_and_see_changed_weights(graphed, options):
    module = outside.module(cuda_graph=True).to(graphed.device)
    options = DEEP | options | {"seeds": torch.arange(3)}

    def check(seed):
        x = outside.running_maxima(3, seed)[0].to(graphed.device)
        found = module(x, **options)
        same(found, eagerly(module, x, **options))
        return found, found.last_logits.clone()

    first, kept = check(0)
    check(1), check(2)
    captures, replays = graphed.captures, graphed.replays
    module.step.net[0].weight.data.mul_(0.5)
    check(3)
    assert graphed.captures == captures and graphed.replays >= replays + 12
    module.step.net[0].weight = nn.Parameter(torch.randn_like(module.step.net[0].weight) / 20)
    check(4)
    module.step.net[4].eps = 0.5
    check(5)
    assert torch.equal(first.last_logits, kept)


def test_dropout_batch_norm_and_a_state_whose_parts_change_places(graphed):
    def run(cuda_graph):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Tanh())
        module = imr_fast.ImR(
            lambda s, x: {"a": 0.5 * net(s["b"]) + x, "b": s["a"]},
            lambda s: s["b"],
            cuda_graph=cuda_graph,
        )
        net.to(graphed.device)
        x = torch.randn(5, 4, device=graphed.device)
        return (
            module(x, {"a": x, "b": -x}, **DEEP).mean_logits,
            net.state_dict(),
            torch.rand_like(x),
        )

    torch.testing.assert_close(run(True), run(False))
    assert graphed.replays > 8


def test_the_gradient_after_replayed_steps_under_autocast(graphed):
    module = outside.module(depth=90, cuda_graph=True).to(graphed.device)
    x, found = outside.running_maxima(3)[0].to(graphed.device), []
    for call in (module, module, lambda x: eagerly(module, x)):
        with torch.autocast(graphed.device):
            out = call(x)
        found.append(gradients(module, out))
    assert_same(found[1], found[2], 1e-6)
    assert graphed.replays > 8


def test_graphs_are_opt_in(graphed, capsys):
    module = imr_fast.ImR(lambda s, x: print("step") or s + x, torch.clone, start=torch.zeros_like)
    module(torch.ones(1, device=graphed.device), **DEEP)
    assert capsys.readouterr().out.count("step") == DEEP["depth"] and not graphed.captures


def test_a_head_that_takes_the_input_sees_each_batchs(graphed):
    module = graphed_module(torch.add, lambda s, x: s * x)
    for value in (1.0, 2.0, 3.0):
        x = torch.full((1,), value, device=graphed.device)
        assert module(x, **DEEP).mean_logits == 51 * value**2
    assert graphed.replays > 24


PLANTED = {
    "item": (lambda: lambda s, x: s + x * (s.sum().item() < 200), "not be captured"),
    "if": (lambda: lambda s, x: s + x if s.max() < 80 else s, "not be captured"),
    "tolist": (lambda: lambda s, x: s + (s.tolist()[0] < 80), "not be captured"),
    "mask": (lambda: lambda s, x: s + s[s < 80].numel(), "not be captured"),
    "random": (lambda: lambda s, x: s + (random.random() < 0.03), "random numbers on the host"),
    "input": (lambda: lambda s, x: s + x.add_(1), "writes to its input"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_what_a_graph_would_get_wrong_runs_eagerly_with_one_warning(graphed, name):
    build, reason = PLANTED[name]

    def twice(cuda_graph):
        random.seed(0)
        module = imr_fast.ImR(build(), torch.sin, start=torch.zeros_like, cuda_graph=cuda_graph)
        return [module(torch.ones(3, device=graphed.device), **DEEP).state for _ in range(2)]

    with pytest.warns(FallbackWarning, match=reason) as caught:
        found = twice(True)
    torch.testing.assert_close(found, twice(False))
    assert len(caught) == 1 and "cuda_graph=False" in str(caught[0].message)


def test_a_step_that_counts_its_calls_fails_the_comparison(graphed):
    numbers = itertools.count()
    module = graphed_module(lambda s, x: s + next(numbers))
    with pytest.warns(FallbackWarning, match="gives other results"):
        module(torch.ones(1, device=graphed.device), **DEEP)
    assert graphed.replays == 1


def test_a_sum_by_a_kernel_that_no_graph_records_is_not_taken_twice(monkeypatch):
    recording.stand_in(monkeypatch)

    def add(total, term):
        with _disable_current_modes():
            total.add_(term)

    monkeypatch.setattr("imr_fast.engine.module.adder", lambda _: add)
    module = graphed_module(torch.add)
    with pytest.warns(FallbackWarning, match="gives other results"):
        assert module(torch.ones(1), **DEEP).mean_logits == 51


def test_tangents_and_a_sparse_input(graphed):
    module, x = graphed_module(torch.add), torch.ones(1, 1, device=graphed.device)
    assert torch.func.jvp(lambda x: module(x, 0 * x, **DEEP).mean_logits, (x,), (x,))[1] == 51
    with pytest.warns(FallbackWarning, match="sparse"):
        assert module(x.to_sparse(), 0 * x, **DEEP).mean_logits == 51


def test_a_state_that_grows(graphed):
    module = graphed_module(lambda s, x: torch.cat([s, x], 1), lambda s: s.sum(1), torch.clone)
    with pytest.warns(FallbackWarning, match="changes the shape"):
        assert module(torch.ones(1, 1, device=graphed.device), **DEEP).last_logits == 102


def test_a_replay_that_differs_is_never_used(graphed, monkeypatch):
    capture = graphs.capture
    monkeypatch.setattr(
        graphs, "capture", lambda work, pool: capture(lambda: (work(), work()), pool)
    )
    module = graphed_module(torch.add)
    with pytest.warns(FallbackWarning, match="gives other results"):
        assert module(torch.ones(1, device=graphed.device), **DEEP).mean_logits == 51


@pytest.mark.gpu
def test_the_gpu_is_usable_after_a_failed_capture():
    def step(state, x):
        torch.cuda.current_stream().synchronize()
        return state + x

    module = graphed_module(step)
    with pytest.warns(FallbackWarning, match="could not be captured"):
        assert module(torch.ones(1, device="cuda"), **DEEP).mean_logits == 51
    torch.cuda.empty_cache()
    assert torch.rand(9, device="cuda").std() > 0


def test_graphs_go_with_their_model(graphed):
    module = outside.module(cuda_graph=True).to(graphed.device)
    module(outside.running_maxima(3)[0].to(graphed.device), **DEEP)
    (stage,) = map(weakref.ref, cuda_graphs._graphs_of[module].stages.values())
    del module
    gc.collect()
    assert graphed.replays and stage() is None
