"""Several heads on one trajectory, and the regimes of --lyapunov."""

import copy
import csv
import dataclasses
import itertools
import json
import math
from pathlib import Path
from unittest import mock

import pytest
import torch

import imr_fast
from imr_fast.errors import InputError
from imr_fast.evaluation import collector, resume
from imr_fast.evaluation.run import Subject, evaluate_all
from tests.evaluation.spying import batches_of
from tests.helpers import DT32, with_other_head


def assert_same_report(found, truth):
    for ours, theirs in zip(found.rows, truth.rows, strict=True):
        assert dataclasses.asdict(ours) | {"groups": 0} == pytest.approx(
            dataclasses.asdict(theirs) | {"groups": 0}, abs=1e-5
        )
    for name in ("accuracy", "cell_accuracy", "stability", "model_sha256", "noise", "periods"):
        assert found[name] == truth[name]
    for readout, curve in truth["loss"].items():
        assert found["loss"][readout] == pytest.approx(curve, rel=1e-3, abs=1e-6)


@pytest.fixture
def windows(monkeypatch):
    """One entry for each window that was really computed."""
    return batches_of(monkeypatch)


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("sudoku-small", "sudoku:givens=30", {"noise": 0.1, "burn_in": 7, "restarts": 2}),
        ("sudoku-small", "sudoku", {"backend": "reference"}),
        (DT32, "ood-mazes:9", {"max_confidence": True}),
    ],
)
def test_each_heads_figures_are_those_of_evaluating_it_alone(windows, name, data, options):
    first = imr_fast.load(name)
    models = [first, with_other_head(first), with_other_head(first)]
    options = {"limit": 3, "depth": 23, "window": 10, "stability_window": 5, "batch": 6, **options}
    reports = evaluate_all([*map(Subject, models)], data, **options)
    assert len(windows) == 3 and reports[0]["loss"] != reports[1]["loss"]
    for model, report in zip(models, reports, strict=True):
        assert_same_report(report, imr_fast.run_evaluation(model, data, **options))


def test_heads_under_graphs(graphed):
    first = imr_fast.load("sudoku-small", device=graphed.device)
    subjects = [Subject(first), Subject(with_other_head(first))]
    options = {"limit": 3, "depth": 25, "window": 10, "stability_window": 5, "batch": 2}
    reports = evaluate_all(subjects, "sudoku", **options)
    graphed.off()
    for subject, report in zip(subjects, reports, strict=True):
        assert_same_report(report, imr_fast.run_evaluation(subject.model, "sudoku", **options))


def test_what_cannot_share_a_pass(windows):
    first = imr_fast.load("sudoku-small")
    head, block = with_other_head(first), copy.deepcopy(first)
    block.layers[0].down.data[0, 0] += 1
    options = {"limit": 1, "depth": 8, "window": 2, "stability_window": 2}
    evaluate_all([Subject(first), Subject(block), Subject(head, seed=1)], "sudoku", **options)
    evaluate_all([Subject(first), Subject(head)], "sudoku", early_stop=True, **options)
    assert sum(not depths.any() for depths in windows) == 5


def test_a_head_that_the_step_reads_is_part_of_the_trajectory(windows):
    def build(is_tied):
        torch.manual_seed(0)
        head, step = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        inner = torch.nn.Sequential(step, head) if is_tied else step
        return imr_fast.ImR(lambda s, x: inner(s), head, start=torch.clone)

    for is_tied in (False, True):
        first, second = build(is_tied), build(is_tied)
        second.head.bias.data += 1
        windows.clear()
        data = torch.randn(3, 2), torch.zeros(3, dtype=torch.long)
        evaluate_all([Subject(first), Subject(second)], data, depth=2)
        assert len(windows) == 1 + is_tied


def test_finished_examples_are_saved_as_time_passes(monkeypatch):
    """A process that is killed gets no chance to save them."""
    clock = mock.Mock(monotonic=itertools.count(step=1000).__next__)
    monkeypatch.setattr(resume, "time", clock)
    monkeypatch.setattr(collector, "time", clock)
    saved = []

    def look(done, total):
        saved.append(len(json.loads(Path("out/progress-0.json").read_text())["rows"]))
        for _ in range(200):  # far longer than the save has taken
            clock.monotonic()

    model = imr_fast.ImR(lambda s, x: x, torch.clone, start=torch.zeros_like)
    data = torch.randn(4, 2), torch.zeros(4, dtype=torch.long)
    imr_fast.run_evaluation(model, data, depth=2, batch=1, out="out", pictures=False, progress=look)
    assert saved == [0, 1, 2, 3]


def test_the_command_compares_and_goes_on_after_an_interruption(command):
    first = imr_fast.load("sudoku-small")
    for folder, model in (("a", first), ("b", with_other_head(first))):
        imr_fast.save(model, f"{folder}/best.safetensors")
    options = {"limit": 4, "depth": 9, "batch": 1, "stability_window": 3, "pictures": False}

    def stop(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        imr_fast.run_evaluation(first, "sudoku", out="out/a", progress=stop, **options)
    flags = "--data sudoku --limit 4 --depth 9 --stability-window 3 --no-pictures --out out"
    printed = command("evaluate", "a", "b", *flags.split())
    assert "b last" in printed and Path("out/comparison.html").exists()
    for name in "ab":
        alone = imr_fast.run_evaluation(imr_fast.load(name), "sudoku", **options)
        report = json.loads(Path(f"out/{name}/report.json").read_text())
        assert (report["examples"], report["accuracy"]) == (4, alone["accuracy"])


def logistic_family():
    """x is the map's parameter."""

    def head(state):
        return torch.cat([torch.zeros_like(state), state - 0.55], 1)

    return imr_fast.ImR(lambda s, r: r * s * (1 - s), head, start=lambda r: torch.full_like(r, 0.3))


def test_the_regimes_of_the_logistic_map():
    data = torch.tensor([[2.5], [3.2], [3.83], [3.9]]), torch.ones(4, dtype=torch.long)
    model = logistic_family()
    report = imr_fast.run_evaluation(model, data, depth=600, lyapunov=True, batch=3, out="out")
    assert [row.regime for row in report.rows] == ["fixed point", "cycle", "cycle", "chaos"]
    exponents = [row.lyapunov for row in report.rows]
    assert exponents[:2] == pytest.approx([math.log(0.5), math.log(0.16) / 2], abs=1e-3)
    assert exponents[2] < 0 and exponents[3] == pytest.approx(0.5, abs=0.1)
    direct = imr_fast.lyapunov(model, data[0], depth=600, burn_in=300)
    assert exponents == pytest.approx(direct[:, 0].tolist(), abs=1e-5)

    regimes = report["by_regime"]
    assert regimes["chaos"]["stability"]["last"]["unstable"] == 1
    assert regimes["chaos"]["stability"]["mean"]["stable_correct"] == 1
    assert regimes["fixed point"]["median_settled_at"]["mean"] < 5
    with Path("out/examples.csv").open() as file:
        assert [float(row["lyapunov"]) for row in csv.DictReader(file)] == exponents
    assert "settled at depth" in Path("out/report.html").read_text()
    assert Path("out/accuracy-by-regime.png").exists()
    plain = imr_fast.run_evaluation(model, data, depth=600)
    assert report["accuracy"] == plain["accuracy"]
    fewer = report | {"seed": 1, "by_regime": {"chaos": regimes["chaos"]}}
    assert "12.5 ± 17.7" in str(imr_fast.compare({"two seeds": [report, fewer]}))


def test_tangents_follow_the_noisy_trajectory_that_is_evaluated():
    seen = []

    def step(state, x):
        seen.append((torch.is_grad_enabled(), state.detach().clone()))
        return (2 * state).sin() + 0.1 * torch.randn_like(state)

    model = imr_fast.ImR(step, lambda s: torch.cat([s, -s], 1), start=lambda x: x)
    data, options = (
        (torch.ones(1, 1), torch.zeros(1).long()),
        {"depth": 8, "window": 3, "noise": 0.1},
    )
    report = imr_fast.run_evaluation(model, data, lyapunov=True, stability_window=2, **options)
    states = torch.cat([state for has_gradient, state in seen if not has_gradient][-4:])
    truth = (2 * (2 * states).cos()).abs().log().mean()
    assert report.rows[0].lyapunov == pytest.approx(truth.item(), abs=1e-5)
    plain = imr_fast.run_evaluation(model, data, stability_window=2, **options)
    assert report["loss"] == plain["loss"]


def test_lyapunov_on_the_command_line_and_tables_of_80_columns(command):
    flags = "--data ood-mazes:9,19 --limit 2 --depth 8 --stability-window 2 --no-pictures"
    printed = command("evaluate", "dt-maze-small", *flags.split(), "--lyapunov", "--out", "out")
    tables = printed.partition("4 examples of")[0]
    assert "By regime" in tables and "By size" in tables
    assert max(map(len, tables.splitlines())) <= 80
    assert "another lyapunov" in command(
        "evaluate", "dt-maze-small", *flags.split(), "--out", "out", status=2
    )
    with pytest.raises(InputError, match="cannot go with stopping"):
        imr_fast.run_evaluation(logistic_family(), "sudoku", lyapunov=True, early_stop=True)
