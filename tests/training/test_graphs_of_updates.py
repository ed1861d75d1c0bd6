"""Updates that never wait for the host, as graphs, and in the memory that there is."""

import json
import warnings
import weakref
from pathlib import Path

import pytest
import torch

import imr_fast
from imr_fast import startup
from imr_fast.kernels import FallbackWarning, graphs
from imr_fast.training import memory as planning
from tests import outside, recording
from tests.helpers import flags, lively_dt
from tests.training.runs import TINY, last, logged

PLAIN = TINY | {"backend": "reference", "log_every": 5, "steps": 12, "ema": 0.9, "clip": 1.0}
DT = PLAIN | {"preset": "dt-imr", "data": "dt-mazes:size=5", "width": 4, "depth": 3, "batch": 2}
METHODS = {
    "deep supervision": PLAIN | {"optimizer": "adam-atan2", "replace_probability": 0.3},
    "lean micro-batches": PLAIN | {"lean": True, "micro_batch": 4, "loss": "stablemax"},
    "images": DT | {"grad_steps": 3},
    "progressive": DT | {"preset": "dt-progressive", "steps": 30},
    "progressive with noise": DT | {"preset": "dt-progressive", "depth": 2, "noise": 0.1},
    "finetune": DT | {"preset": "dt-finetune", "burn_in": 1, "validation_depth": 3, "init": "base"},
}


def lines(folder):
    found = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [line for line in found if "task_loss" in line]


def own_run(model, **settings):
    data, usual = outside.running_maxima(40), {"batch": 6, "steps": 9, "evaluate": False}
    usual["decay_steps"] = 1500
    return imr_fast.run_training(model=model, data=data, **usual | {"device": "cpu"} | settings)


def assert_same_runs(device, *folders):
    tolerance = {"rtol": 0, "atol": 0} if device == "cpu" else {"rtol": 1e-5, "atol": 1e-7}
    torch.testing.assert_close(*(last(folder).sections for folder in folders), **tolerance)
    ours, theirs = ([line["task_loss"] for line in lines(folder)] for folder in folders)
    assert ours == pytest.approx(theirs, rel=tolerance["rtol"], abs=0)


@pytest.mark.parametrize("name", METHODS)
def test_replayed_updates_equal_eager_ones(graphed, name):
    imr_fast.save(lively_dt(4), "base")
    settings = METHODS[name] | {"device": graphed.device, "precision": "float64"}
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        imr_fast.run_training(settings, out="graphs")
    captures, replays = graphed.captures, graphed.replays
    imr_fast.run_training(settings, out="eager", cuda_graph=False)
    assert_same_runs(graphed.device, "graphs", "eager")
    assert graphed.replays == replays >= captures + settings["steps"] - 3
    assert captures == 1 or "progressive" in name
    assert lines("graphs")[0]["startup_seconds"] > 0 and "startup_seconds" not in lines("eager")[1]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["deep supervision", "lean micro-batches", "progressive"])
def test_the_fused_kernels_in_a_graph(name):
    settings = METHODS[name] | {"device": "cuda", "backend": "auto"}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "training without a CUDA graph")
        imr_fast.run_training(settings, out="graphs")
    imr_fast.run_training(settings, out="eager", cuda_graph=False)
    ours, theirs = ([line["task_loss"] for line in lines(out)] for out in ("graphs", "eager"))
    assert ours == pytest.approx(theirs, rel=0.02)


def test_a_module_with_dropout_and_batch_norm(graphed):
    for out in ("graphs", "eager"):
        torch.manual_seed(0)
        model, data = outside.busy_module().double(), outside.Jittered(30)
        settings = {"batch": 6, "steps": 9, "evaluate": False, "device": graphed.device}
        imr_fast.run_training(settings, model=model, data=data, out=out, cuda_graph=out == "graphs")
    assert_same_runs(graphed.device, "graphs", "eager")
    assert graphed.replays == 7


class Troubled(outside.Step):
    def __init__(self, trouble):
        super().__init__()
        self.trouble, self.calls, self.scale = trouble, 0, 1.0

    def forward(self, state, x):
        if self.trouble == "counter" and self.training:
            self.calls += 1
        elif self.trouble == "read":
            x = x / x.abs().max().item()
        elif self.trouble == "memory" and len(x) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().forward(state, self.scale * x)


def troubled(trouble):
    torch.manual_seed(0)
    module = outside.module()
    module.step = Troubled(trouble)
    return module.double()


def test_an_update_that_cannot_be_captured_runs_eagerly(graphed):
    with pytest.warns(FallbackWarning, match="training without a CUDA graph") as caught:
        own_run(troubled("read"), out="graphs", device=graphed.device, cuda_graph=True)
    own_run(troubled("read"), out="eager", device=graphed.device)
    assert_same_runs(graphed.device, "graphs", "eager")
    assert len(caught) == 1 and not graphed.replays


def test_a_users_code_is_graphed_only_if_that_is_asked_for(graphed):
    model = troubled("counter")
    own_run(model, device=graphed.device, depth=1, grad_steps=1, lean=False)
    assert model.step.calls == 9

    class Mine(imr_fast.Task):
        pass

    settings = PLAIN | {"device": graphed.device, "steps": 5}
    imr_fast.run_training(settings, task=Mine())
    assert not graphed.captures
    own_run(outside.module(cuda_graph=True), device=graphed.device, cuda_graph=False, outer_steps=1)
    assert not graphed.captures
    own_run(outside.module(cuda_graph=True), device=graphed.device)
    assert graphed.captures


@pytest.mark.parametrize("room", [6, 2])
def test_validation_that_runs_out_of_memory_drops_the_graphs_and_goes_on(
    graphed, monkeypatch, room
):
    """The card is full while an update's graph lives, and then holds `room` examples."""
    alive, capture, forward = weakref.WeakSet(), graphs.capture, outside.Step.forward

    def captured(*arguments, **options):
        graph = capture(*arguments, **options)
        alive.add(graph)
        return graph

    def crowded(step, state, x):
        is_probe = Path("run").exists() and not Path("run/last.safetensors").exists()
        if not (step.training or is_probe) and (alive or len(x) > room):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(step, state, x)

    settings = {"validate_every": 6, "steps": 12, "device": graphed.device}
    own_run(troubled(None), out="eager", **settings)
    monkeypatch.setattr(graphs, "capture", captured)
    monkeypatch.setattr(outside.Step, "forward", crowded)
    settings |= {"evaluate": room == 6, "test_examples": 2, "test_depth": 2}
    monkeypatch.setattr("imr_fast.reports.write.write_page", lambda *_: None)
    own_run(troubled(None), out="run", cuda_graph=True, **settings)
    assert graphed.captures == 2 and not alive
    assert_same_runs(graphed.device, "run", "eager")
    assert logged("run", "validation_loss") == pytest.approx(logged("eager", "validation_loss"))


def test_the_kernels_are_told_how_much_work_is_left(monkeypatch):
    jobs, job = [], startup.job
    imr_fast.run_training(PLAIN, steps=2, out="run")
    monkeypatch.setattr(startup, "job", lambda **size: jobs.append(size) or job(**size))
    imr_fast.run_training(resume=True, steps=5, out="run")
    assert jobs[0] == {"examples": 3 * 6, "depth": 3, "batch": 6}


def test_an_attribute_that_changes_between_log_lines_is_seen(graphed):
    for out in ("graphs", "eager"):
        model = troubled(None)

        def anneal(stage, done, total, figures, model=model):
            model.step.scale = 1 + done

        options = {"log_every": 5, "steps": 10, "cuda_graph": out == "graphs", "progress": anneal}
        own_run(model, out=out, device=graphed.device, **options)
    assert_same_runs(graphed.device, "graphs", "eager")
    assert graphed.captures == 2


def test_kernels_that_a_recording_misses_fail_its_check(monkeypatch):
    recording.stand_in(monkeypatch)
    settings = PLAIN | {"backend": "native"}
    with pytest.warns(FallbackWarning, match="gives other results"):
        imr_fast.run_training(settings, out="graphs")
    imr_fast.run_training(settings, out="eager", cuda_graph=False)
    assert_same_runs("cpu", "graphs", "eager")


@pytest.mark.parametrize("name", ["deep supervision", "progressive", "finetune", "module"])
def test_the_host_reads_twice_for_each_log_line(name):
    imr_fast.save(lively_dt(4), "base")

    def reads(steps):
        changes = {"steps": steps, "log_every": 10}
        if name == "module":
            return recording.counted(lambda: own_run(outside.module(), **changes))[1]
        return recording.counted(lambda: imr_fast.run_training(METHODS[name] | changes))[1]

    assert reads(20) - reads(10) <= 2


def test_a_batch_that_does_not_fit_is_split_and_resumed_alike():
    notes = []

    def listen(stage, done, total, figures):
        notes.append(figures.get("note", ""))

    own_run(troubled("memory"), out="split", steps=4, progress=listen)
    assert [note.partition("going on with ")[2] for note in notes if "memory with" in note] == [
        "6 examples at a time, with activations recomputed",
        "3 examples at a time, with activations recomputed",
    ]
    own_run(troubled("memory"), out="split", resume=True, progress=listen)
    assert sum("memory with" in note for note in notes) == 2
    own_run(troubled(None), out="asked", lean=True, micro_batch=3)
    torch.testing.assert_close(last("split").sections, last("asked").sections, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("memory", "arguments", "lean", "is_split"),
    [
        (2**30, [], False, False),
        (2**30, ["--lean"], True, False),
        (2**21, [], True, False),
        (2**18, [], True, True),
        (2**21, ["--no-lean"], False, True),
    ],
)
def test_activations_are_kept_where_they_fit(
    command, monkeypatch, memory, arguments, lean, is_split
):
    monkeypatch.setattr(planning, "memory_of", lambda _: memory)
    settings = DT | {"grad_steps": 8, "depth": 8, "batch": 4, "steps": 1}
    command("train", *flags(settings), *arguments, "--out", "run")
    chosen = last("run").run["memory_plan"]
    assert (chosen["lean"], chosen["micro_batch"] < 4) == (lean, is_split)
