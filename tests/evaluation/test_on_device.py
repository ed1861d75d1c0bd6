"""Evaluation that leaves the work of each depth to the kernels, and reads a window late."""

import dataclasses

import pytest
import torch

import imr_fast
from imr_fast.core.tensors import tensors_in
from imr_fast.engine.trajectory import Trajectory
from imr_fast.evaluation.job import Job, Options
from imr_fast.evaluation.scoring import BatchScorer, Carried
from imr_fast.evaluation.solve import solve_batch
from imr_fast.tasks.mazes.task import Pixels
from imr_fast.tasks.sources import load_data
from imr_fast.tasks.sudoku.task import Sudoku
from tests import outside, recording
from tests.evaluation.spying import batches_of, record_fused_loops
from tests.evaluation.test_defaults import counter
from tests.helpers import DEVICE, DT32, batch_for, lively_dt, small_eqr
from tests.kernels.conftest import quicker_interpreter  # noqa: F401

STOPPING = {"early_stop": True, "window": 5, "depth": 63}


def contracting(mixing="mixer", **sizes):
    model = small_eqr(mixing, cells=16, **sizes)
    with torch.no_grad():
        model.embedding.mul_(5)
        model.halt_bias.zero_()
        for weight in model.layers.parameters():
            weight.mul_(0.6)
    return model


def tokens(count):
    """With cells that are not scored, and an example that has none."""
    x, y = torch.randint(6, (2, count, 16), generator=torch.Generator().manual_seed(1))
    y[:, ::3], y[1] = -1, -1
    return x, y


def assert_same_reports(found, truth):
    ours, theirs = (
        [dataclasses.replace(r, residual=0) for r in each.rows] for each in (found, truth)
    )
    assert ours == theirs
    residuals = ([row.residual for row in each.rows] for each in (found, truth))
    assert next(residuals) == pytest.approx(next(residuals), rel=1e-3, abs=1e-5)
    assert (found["accuracy"], found["cell_accuracy"]) == (
        truth["accuracy"],
        truth["cell_accuracy"],
    )
    for readout in ("mean", "last"):
        assert found["loss"][readout] == pytest.approx(truth["loss"][readout], rel=1e-4)


@pytest.mark.parametrize("plain", [False, True])
def test_a_further_depth_takes_under_two_operators_and_a_window_one_read(plain):
    model, data = imr_fast.load("sudoku-small"), load_data("sudoku", "test", 2)
    if plain:
        data = tuple(each.flip(1).roll(1, 1) for each in data.parts[0].batch([0, 1]))
    (operators, reads), (more_operators, more_reads) = (
        recording.counted(lambda: imr_fast.run_evaluation(model, data, depth=depth))  # noqa: B023
        for depth in (150, 250)
    )
    assert more_operators - operators <= 100 and more_reads - reads == 2


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({}, {"depth": 80, "window": 9}),
        ({"mixing": "attention", "prefix": 0}, {"depth": 20, "burn_in": 7, "window": 3}),
        ({"prefix": 11}, {**STOPPING, "batch": 3, "burn_in": 6}),
        (
            {},
            {"depth": 23, "window": 5, "noise": 0.2, "restarts": 2, "halt": True, "halt_every": 5},
        ),
    ],
)
def test_the_native_loop_scores_as_plain_pytorch_does(two_threads, sizes, options):
    model = contracting(**sizes)
    fused, plain = (
        imr_fast.run_evaluation(model, tokens(5), backend=backend, **options)
        for backend in ("native", "reference")
    )
    assert_same_reports(fused, plain)
    assert fused["stopped_examples"] or len(options) < 4


@pytest.mark.parametrize("name", ["eqr", "dt"])
def test_the_native_watch_equals_the_plain_one(two_threads, monkeypatch, name):
    """Three examples, so that the threads share one, and a native call for each step."""
    monkeypatch.setattr("imr_fast.kernels.native.FLOPS_PER_CALL", 1)
    model = contracting() if name == "eqr" else lively_dt(16)
    x, task = batch_for(model), imr_fast.Task() if name == "eqr" else Pixels()
    job = Job(model, task, Options(early_stop=True, window=5, restarts=2))
    target, found = model.predict(model(x, depth=1).mean_logits, x), []
    for backend in ("native", "reference"):
        with torch.no_grad():
            trajectory = Trajectory(model, x, seeds=torch.arange(3), backend=backend)
            scorer = BatchScorer([job], trajectory, Carried(target))
            scorer.advance(5), scorer.advance(5)
        assert scorer.is_fused == (backend == "native")
        found.append(tensors_in((scorer.watch.norms, scorer.watch.sums, scorer.watch.observed)))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_an_overflow_ends_its_example(backend):
    model, (x, y) = contracting(), tokens(3)
    x[:2], x[2, 0] = x[:2].clamp(max=4), 5
    model.embedding.data[5] = torch.nan
    with pytest.warns(RuntimeWarning, match="1 of 2"):
        report = imr_fast.run_evaluation(model, (x, y), depth=130, backend=backend)
    assert [row.updates for row in report.rows] == [130, 30]
    alone = imr_fast.run_evaluation(model, (x[:1], y[:1]), depth=130, backend=backend)
    assert report["loss"]["mean"] == pytest.approx(alone["loss"]["mean"], rel=1e-4)


@pytest.mark.kernel
def test_the_triton_loop_scores_as_plain_pytorch_does():
    model = contracting(low_updates=1, width=16).to(DEVICE)
    depth = 4 if DEVICE == "cpu" else 100
    options = {"depth": depth, "window": depth // 2, "burn_in": 1, "early_stop": True}
    fused, plain = (
        imr_fast.run_evaluation(model, tokens(2), backend=backend, **options)
        for backend in ("triton", "reference")
    )
    assert_same_reports(fused, plain)


def test_a_recorded_window_of_the_fused_loop(monkeypatch):
    """Its operations run on their references here, which a recording can see."""
    model, options = contracting(), {**STOPPING, "batch": 3, "noise": 1e-4}
    plain = imr_fast.run_evaluation(model, tokens(5), backend="reference", **options)
    fused_loops = record_fused_loops(monkeypatch)
    found = imr_fast.run_evaluation(model, tokens(5), backend="reference", **options)
    assert_same_reports(found, plain)
    assert found["stopped_examples"] == found["examples"] == 4 and fused_loops


def test_a_row_that_is_done_may_run_on_beside_the_others(graphed):
    """A GPU's batch of four keeps its shape when one row reaches the full depth."""
    model, data = counter([3, 3, 3, 900, 900, 900, 900])
    options = {"depth": 250, "halt": True, "batch": 4}
    late = imr_fast.run_evaluation(model, data, **options)
    graphed.off()
    assert_same_reports(late, imr_fast.run_evaluation(model, data, **options))


@pytest.mark.parametrize("options", [{"depth": 25}, {"early_stop": True, "depth": 73}])
def test_reading_late_changes_nothing_and_batches_shrink_by_halves(graphed, monkeypatch, options):
    model, batches = imr_fast.load(DT32, device=graphed.device), batches_of(monkeypatch)
    options = {"limit": 9, "batch": 6, "window": 5, **options}
    late = imr_fast.run_evaluation(model, "dt-mazes:size=5", **options)
    assert set(map(len, batches)) <= {6, 3, 2, 1}
    graphed.off()
    assert_same_reports(late, imr_fast.run_evaluation(model, "dt-mazes:size=5", **options))
    assert not late["early_stop"] or len({row.updates for row in late.rows}) > 2


@pytest.mark.parametrize("options", [{}, {"early_stop": True, "noise": 1e-3, "batch": 3}])
def test_a_module_is_evaluated_on_its_graphs(graphed, options):
    module, data = outside.module(cuda_graph=True).to(graphed.device), outside.running_maxima(5)
    found = imr_fast.run_evaluation(module, data, depth=150, window=20, burn_in=3, **options)
    graphed.off()
    truth = imr_fast.run_evaluation(module, data, depth=150, window=20, burn_in=3, **options)
    assert_same_reports(found, truth)
    assert graphed.replays > 20 and found["startup_seconds"] > 0 == truth["startup_seconds"]


def test_solving_a_check_late_gives_the_same_answers(graphed):
    model = imr_fast.load("sudoku-small", device=graphed.device)
    x = load_data("sudoku:givens=33", "test", 5).parts[0].batch(slice(None))[0]

    def attempts():
        found = solve_batch(model, Sudoku(), x, 40, range(3))
        return [(each.valid, each.depth, each.prediction.tolist()) for each in found]

    late = attempts()
    graphed.off()
    assert late == attempts() and len({depth for _, depth, _ in late}) > 1
