"""Capturing CUDA graphs: the order of the calls on a stand-in for torch.cuda, and on a real GPU."""

import contextlib
import gc
import threading
import warnings
from unittest import mock

import pytest
import torch

from imr_fast.kernels import FallbackWarning, graphs
from tests.helpers import batch_for, error, lively_dt, small_eqr
from tests.kernels.catalogue import force

UNJOINED = "CUDA error: capturing stream has unjoined work"


class Card:
    """The books that torch keeps on pools, cuBLAS's workspace and the random generator.

    With `is_new` it acts as torch 2.14 does after a failed capture, and otherwise as 2.11.
    """

    def __init__(self, is_new):
        self.is_new = is_new
        self.claims = []  # one entry of a pool for each graph that holds it
        self.allocating_to = None
        self.generator_is_capturing = False
        self.workspace = None  # the pool that cuBLAS's workspace came from, or "cache"
        self.failures = 0  # of the next calls of capture_end
        self.captures = 0

    def multiply(self):
        self.workspace = self.workspace or self.allocating_to or "cache"
        return self.workspace

    def clear_workspaces(self):
        self.workspace = None

    def end_allocating(self, device, pool):
        if self.allocating_to != pool:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.allocating_to = None

    def release(self, device, pool):
        self.claims.remove(pool)


class Graph:
    def __init__(self, card):
        self._card = card
        self._releases = False

    def capture_begin(self, pool=None, capture_error_mode=None):
        assert self._card.allocating_to is None, "another capture is under way"
        self._card.captures += 1
        self._card.allocating_to = self._pool = pool or object()
        self._card.claims.append(self._pool)
        self._card.generator_is_capturing = True
        self._releases = self._card.is_new

    def capture_end(self):
        card = self._card
        if card.is_new or not card.failures:
            card.end_allocating(0, self._pool)
        if card.failures:
            card.failures -= 1
            raise RuntimeError(UNJOINED)
        card.generator_is_capturing = False
        self._releases = True

    def pool(self):
        return self._pool

    def reset(self):
        if self._releases:
            self._releases = False
            self._card.release(0, self._pool)

    __del__ = reset


@pytest.fixture(params=["torch 2.11", "torch 2.14"])
def card(request, monkeypatch):
    card = Card(is_new=request.param == "torch 2.14")
    stream = mock.Mock()
    for name, stand_in in {
        "CUDAGraph": lambda: Graph(card),
        "graph_pool_handle": object,
        "Stream": lambda _: mock.Mock(),
        "current_stream": lambda: stream,
        "current_device": lambda: 0,
        "stream": lambda _: contextlib.nullcontext(),
        "device": lambda _: contextlib.nullcontext(),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    for name, stand_in in {
        "_cuda_endAllocateToPool": card.end_allocating,
        "_cuda_releasePool": card.release,
        "_cuda_clearCublasWorkspaces": card.clear_workspaces,
    }.items():
        monkeypatch.setattr(torch._C, name, stand_in, raising=False)
    return card


def test_each_graph_has_cublas_workspace_in_its_own_pool(card):
    used = []
    with graphs.on_capture_stream():
        card.multiply()  # a warm-up
    captured = [graphs.capture(lambda: used.append(card.multiply())) for _ in range(2)]
    assert used == [graph.pool() for graph in captured]
    assert card.multiply() == "cache"


def test_one_thread_at_a_time_is_on_the_capture_stream(card):
    events = []
    is_capturing = threading.Event()
    has_intruded = threading.Event()

    def launches():
        is_capturing.set()
        has_intruded.wait(0.2)
        events.append("captured")

    def intrude():
        is_capturing.wait()
        with graphs.on_capture_stream():
            events.append("other work")
            has_intruded.set()

    other = threading.Thread(target=intrude)
    other.start()
    graphs.capture(launches)
    other.join()
    assert events == ["captured", "other work"]


@pytest.mark.parametrize(("work_fails", "end_fails"), [(False, True), (True, True), (True, False)])
def test_a_failed_capture_leaves_nothing_behind(card, work_fails, end_fails):
    shared = graphs.capture(lambda: None)
    card.failures = int(end_fails)
    launches = mock.Mock(side_effect=RuntimeError("a host read") if work_fails else None)
    with pytest.raises(RuntimeError, match="a host read" if work_fails else "unjoined"):
        graphs.capture(launches, shared)
    gc.collect()
    assert card.claims == [shared.pool()]
    assert card.allocating_to is None and not card.generator_is_capturing and gc.isenabled()


@pytest.mark.kernel
@pytest.mark.parametrize("family", ["eqr", "dt"])
def test_a_loop_whose_capture_fails_goes_on_with_plain_launches(family, monkeypatch):
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if family == "eqr":
        model = small_eqr(low_updates=1).to(device)
        force(monkeypatch, "triton", mixing="reference", swiglu="reference")
    else:
        model = lively_dt(4).to(device)
        force(monkeypatch, "triton", dt_loop="scored")
    if device == "cpu":
        monkeypatch.setattr(graphs, "possible", lambda _: True)
        monkeypatch.setattr(graphs, "pays", lambda _: True)
        monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
        monkeypatch.setattr(torch.cuda, "current_stream", object)
    capture = mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory.\nMore"))
    monkeypatch.setattr(graphs, "capture", capture)
    x = batch_for(model, 2).to(device)
    options = {"depth": 5, "seeds": torch.arange(2), "noise": model.noise}
    with torch.no_grad(), pytest.warns(FallbackWarning, match="without a CUDA graph.*out of mem"):
        out = model(x, **options)
    assert out.backend == "triton" and capture.call_count == 1
    assert error(out.mean_logits, model(x, backend="reference", **options).mean_logits) < 1e-4


@pytest.mark.gpu
def test_a_graph_survives_the_end_of_another():
    # A long sum with few outputs makes cuBLAS use its workspace.
    a = torch.randn(16, 2**18, device="cuda", dtype=torch.float16) / 16
    out = a.new_empty(16, 16)

    def multiply():
        torch.mm(a, a.T, out=out)

    with graphs.on_capture_stream():
        multiply()
    truth = out.clone()
    kept = graphs.capture(multiply)
    graphs.capture(multiply).reset()
    torch.cuda.empty_cache()
    bystanders = [torch.ones(2**23, device="cuda") for _ in range(16)]
    out.zero_()
    kept.replay()
    assert error(out, truth) < 1e-3 and all(bool((each == 1).all()) for each in bystanders)


@pytest.mark.gpu
def test_after_an_unjoined_stream_the_card_still_works():
    def unjoined():
        large = torch.ones(2**26, device="cuda")
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            large.add_(1)

    other = torch.cuda.Stream()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with pytest.raises(RuntimeError):
        graphs.capture(unjoined)
    gc.collect()
    assert torch.randn(8, device="cuda").isfinite().all()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < before + 2**27


@pytest.mark.gpu
def test_two_threads_capture_only_their_own_work():
    def count(counter):
        graphs.Replayed(counter).run(lambda: counter.add_(1), 50)

    counters = [torch.zeros(8, device="cuda") for _ in range(8)]
    threads = [threading.Thread(target=count, args=[counter]) for counter in counters]
    with warnings.catch_warnings(action="error"):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert (torch.stack(counters) == 50).all()
