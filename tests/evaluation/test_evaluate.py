import csv
import dataclasses
import json
from pathlib import Path

import pytest
import torch

import imr_fast
from imr_fast.evaluation import pca
from imr_fast.tasks.sources import load_data
from tests.evaluation.spying import batches_of
from tests.helpers import DT32, python, small_eqr

MAZES = ("--data", "ood-mazes:9,19", "--limit", 3, "--device", "cpu")


def report_in(folder):
    return json.loads(Path(folder, "report.json").read_text())


def answers(report):
    return [dataclasses.replace(row, residual=None) for row in report.rows]


def test_fused_scoring_equals_plain_scoring_and_single_rollouts():
    model = imr_fast.load(DT32)
    options = {"limit": 12, "depth": 30, "stability_window": 15, "window": 8}
    fused, plain = (
        imr_fast.run_evaluation(model, "ood-mazes:9", backend=b, **options)
        for b in ("native", "reference")
    )
    assert fused["accuracy"] == plain["accuracy"] and answers(fused) == answers(plain)
    x, target = load_data("ood-mazes:9", "test", 12).parts[0].batch(slice(None))
    for depth in (6, 7):
        out = model(x, depth=depth)
        for readout, logits in (("mean", out.mean_logits), ("last", out.last_logits)):
            solved = (model.predict(logits, x) == target).flatten(1).all(1).sum()
            assert 0 < solved < 12 and fused["accuracy"][readout][depth - 1] == int(solved) / 12


@pytest.mark.slow
def test_early_stopping_on_a_trained_model():
    report = imr_fast.run_evaluation(
        imr_fast.load(DT32), "ood-mazes:9", depth=5000, early_stop=True
    )
    assert report["accuracy"]["mean"][-1] == 0.98 and report["updates"] < 500_000 / 15


def contracting_eqr():
    model = small_eqr(cells=16).compute_in(torch.float64)
    with torch.no_grad():
        model.embedding.mul_(5)
        model.prefix.mul_(5)
        model.halt_bias.zero_()
        for weight in model.layers.parameters():
            weight.mul_(0.6)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"noise": 0.05, "restarts": 2},
        {"early_stop": True, "noise": 1e-4, "depth": 83},
        {"halt": True, "halt_every": 5, "seed": 3},
        {"halt": True, "halt_every": 3, "early_stop": True, "restarts": 2},
    ],
)
def test_results_do_not_depend_on_the_batch(options):
    model = contracting_eqr()
    options = {"limit": 7, "depth": 33, "window": 5, "backend": "reference", **options}
    one, three, all_ = (
        imr_fast.run_evaluation(model, "sudoku:size=4", batch=n, **options) for n in (1, 3, 50)
    )
    assert answers(one) == answers(three) == answers(all_)
    assert [row.residual for row in one.rows] == pytest.approx(
        [row.residual for row in three.rows], rel=1e-5
    )
    assert one["accuracy"] == three["accuracy"]
    if "early_stop" in options or "halt" in options:
        assert one["stopped_examples"] > 0


def test_a_stopped_example_gives_its_place_to_the_next(monkeypatch):
    batches = batches_of(monkeypatch)
    imr_fast.run_evaluation(
        imr_fast.load(DT32), "ood-mazes:9", limit=12, depth=200, early_stop=True, batch=4, window=10
    )
    assert any(len(set(depths)) > 1 for depths in batches)


def test_the_max_confidence_readout():
    model = imr_fast.load(DT32)
    x, target = load_data("ood-mazes:9", "test", 12).parts[0].batch(slice(None))
    logits = torch.stack([model(x, depth=depth).last_logits for depth in range(1, 8)])
    best = (logits.softmax(2).amax(2) * x.amax(1)).sum((2, 3)).argmax(0)
    expected = (model.predict(logits[best, range(12)], x) == target).flatten(1).all(1)
    report = imr_fast.run_evaluation(
        model, "ood-mazes:9", limit=12, depth=7, max_confidence=True, window=3
    )
    assert [row.max_confidence_correct for row in report.rows] == expected.tolist()


def test_the_command_writes_a_report(command):
    printed = command("evaluate", DT32, *MAZES, "--depth", 60, "--out", "out")
    report = report_in("out")
    assert "stable correct" in printed and "By size" in printed
    expected = {
        "format": 2,
        "examples": 6,
        "examples_per_process": [6],
        "depth": 60,
        "backend": "native",
        "updates": 360,
    }
    assert report.items() >= expected.items()
    assert {
        "model_sha256",
        "data_sha256",
        "noise",
        "precision",
        "seed",
        "versions",
    } <= report.keys()
    assert len(report["accuracy"]["mean"]) == 60 and list(report["by_size"]) == ["9", "19"]
    assert sum(report["stability"]["last"].values()) == pytest.approx(1)
    page = Path("out/report.html").read_text()
    assert (
        page.count("data:image/png") == len(list(Path("out").glob("*.png"))) >= 4
        and "://" not in page
    )
    assert not list(Path("out").glob("progress*"))
    assert "another depth" in command(
        "evaluate", DT32, *MAZES, "--depth", 5, "--out", "out", status=2
    )
    assert report_in("out") == report


def test_names_stay_text(command):
    name = "=1+<script>$\\x$"
    command("data", "export", "dt-mazes:count=2", "--out", name)
    command("evaluate", DT32, "--data", name, "--depth", 2, "--out", "out", "--no-pictures")
    command("compare", "<script>$\\x$=out", "--out", "joined")
    for page in ("out/report.html", "joined/comparison.html"):
        assert (
            "<script>" not in Path(page).read_text() and "&lt;script&gt;" in Path(page).read_text()
        )
    with Path("out/examples.csv").open() as file:
        assert [row["data"] for row in csv.DictReader(file)] == [f"'{name}"] * 2


def test_an_interrupted_evaluation_resumes():
    model, seen = imr_fast.load(DT32), []
    options = {"limit": 5, "depth": 12, "batch": 2, "pictures": False}

    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        imr_fast.run_evaluation(model, "ood-mazes:9,19", out="out", progress=interrupt, **options)
    with pytest.raises(ValueError, match="another seed"):
        imr_fast.run_evaluation(model, "ood-mazes:9,19", out="out", seed=1, **options)
    resumed = imr_fast.run_evaluation(
        model,
        "ood-mazes:9,19",
        out="out",
        progress=lambda *a: seen.append(a),
        **options,
    )
    whole = imr_fast.run_evaluation(model, "ood-mazes:9,19", **options)
    assert seen == [(84, 120), (108, 120), (120, 120)]
    assert resumed.rows == whole.rows and resumed["accuracy"] == whole["accuracy"]


@pytest.mark.slow
def test_two_processes_count_each_example_once():
    model = small_eqr(cells=16)
    imr_fast.save(model, "model")
    arguments = [
        "model",
        "--data",
        "sudoku:size=4",
        "--limit",
        7,
        "--depth",
        3,
        "--out",
        "out",
        "--device",
        "cpu",
    ]
    python("-m", "imr_fast.evaluate", *arguments, processes=2)
    alone = imr_fast.run_evaluation(model, "sudoku:size=4", limit=7, depth=3)
    assert report_in("out")["examples_per_process"] == [4, 3]
    with Path("out/examples.csv").open() as file:
        assert [row["mean_answer"] for row in csv.DictReader(file)] == [
            row.mean_answer for row in alone.rows
        ]


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (DT32, ["--data", "sudoku:size=4"], "does not fit"),
        ("eqr", ["--data", "ood-mazes:9"], "does not fit"),
        ("eqr", ["--data", "sudoku:size=6"], "does not fit"),
        ("missing.pth", ["--data", "ood-mazes"], "missing.pth: no such checkpoint"),
        (DT32, ["--data", "ood-mazes:9", "--depth", 0], "depth must be"),
        (DT32, ["--data", "ood-mazes:9", "--halt"], "halting head"),
        (DT32, ["--data", "ood-mazes:9", "--backend", "quick"], "error: backend must be"),
        (DT32, ["--data", "ood-mazes:9", "--device", "abacus"], "abacus"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(command, model, arguments, message):
    imr_fast.save(small_eqr(cells=16), "eqr")
    assert message in command("evaluate", model, *arguments, "--limit", 1, status=2)
    assert not Path("runs").exists()


def test_a_model_for_other_tokens_does_not_fit():
    with pytest.raises(ValueError, match="the model has 11 classes, and the data 6"):
        imr_fast.run_evaluation(
            imr_fast.EqR("maze", tokens=11, width=16), "maze-unique:size=8", limit=1
        )


def test_compare_gives_the_mean_and_sd_over_seeds(command):
    report = imr_fast.run_evaluation(imr_fast.load(DT32), "ood-mazes:9", limit=4, depth=2)
    for name, accuracy in (("a", 0.5), ("b", 0.7), ("c", 0.9)):
        report["accuracy"]["mean"][-1] = accuracy
        Path(name).write_text(json.dumps(report))
    assert "70.0 ± 20.0" in command("compare", "ImR:mean=a,b,c", "base:last=a", "--out", "joined")
    assert "| ImR | 70.0 ± 20.0 |" in Path("joined/comparison.md").read_text()
    Path("d").write_text(json.dumps({**report, "depth": 3}))
    assert "its depth differs" in command("compare", "a", "d", status=2)


@pytest.fixture
def drawn(monkeypatch):
    """The portraits that would have gone onto a page."""
    portraits = []
    monkeypatch.setattr(
        "imr_fast.reports.write.write_page", lambda *given: portraits.append(given[2])
    )
    return portraits


@pytest.mark.parametrize("kept", [0, pca.MOST_KEPT])
def test_the_principal_components_equal_those_of_the_stored_trajectory(monkeypatch, drawn, kept):
    monkeypatch.setattr(pca, "MOST_KEPT", kept)
    model, part = imr_fast.load(DT32), load_data("ood-mazes:9", "test", 1).parts[0]
    imr_fast.run_evaluation(model, "ood-mazes:9", limit=1, depth=20, out="out")
    plane = drawn[0].planes[0]
    with torch.no_grad():
        x = part.batch([0])[0]
        states = [
            model.projection(x).relu(),
            *(model(x, depth=depth).state for depth in range(1, 21)),
        ]
    states = torch.cat(states).flatten(1).double()
    left, values, _ = torch.linalg.svd(states - states.mean(0), full_matrices=False)
    assert plane.explained == pytest.approx(values[:2] ** 2 / (values**2).sum(), rel=0.02)
    assert torch.cosine_similarity(torch.tensor(plane.path), left[:, :2], 0).abs().min() > 0.99


@pytest.mark.parametrize("budget", [0, 2**20])
def test_the_portrait_of_a_step_that_draws_its_own_noise(monkeypatch, drawn, budget):
    """With no budget, every pass computes the states again. The counter has no batch's axis."""
    monkeypatch.setattr(pca, "MOST_KEPT", budget)
    scales = torch.tensor([9.0, 1.0, 0.0])
    model = imr_fast.ImR(
        lambda state, x: (scales * torch.randn_like(x), state[1] + 1),
        lambda state: torch.stack([-state[0][:, 0], state[0][:, 0]], 1),
        start=lambda x: (torch.zeros_like(x), torch.zeros(())),
    )
    data, stream = (torch.ones(1, 3), torch.ones(1).long()), torch.get_rng_state()
    imr_fast.run_evaluation(model, data, depth=100, out="out")
    assert torch.equal(torch.get_rng_state(), stream)
    plane, right = drawn[0].planes[0], drawn[0].correct["last"]
    assert plane.explained[0] > 0.95 and plane.explained.sum() == pytest.approx(1)
    # The verdict of the nearest point of the grid is the real one, except at the border.
    places = (
        abs(axis - at[1:, None]).argmin(1)
        for axis, at in zip(plane.axes, plane.path.T, strict=True)
    )
    columns, rows = places
    assert (plane.regions[rows, columns] == right).mean() > 0.85


@pytest.mark.parametrize(("name", "data"), [(DT32, "ood-mazes:9"), ("sudoku-small", "sudoku")])
def test_the_regions_are_the_same_point_by_point_as_in_batches(monkeypatch, drawn, name, data):
    for budget in (pca.STATES_AT_ONCE, 0):
        monkeypatch.setattr(pca, "STATES_AT_ONCE", budget)
        imr_fast.run_evaluation(imr_fast.load(name), data, limit=1, depth=60, out=str(budget))
    batched, single = (each.planes[0].regions for each in drawn)
    assert 0 < batched.mean() < 1 and (batched == single).all()
