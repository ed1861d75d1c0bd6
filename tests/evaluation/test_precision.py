"""The commands' default precision, reruns after an overflow, and what reports say of both."""

import csv
import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch

import imr_fast
from imr_fast import cli
from imr_fast.errors import BackendError
from imr_fast.evaluation.loop import EvaluationWorkload
from imr_fast.evaluation.solve import solve_batch
from imr_fast.kernels import registry, select
from imr_fast.reports.tables import remarks
from imr_fast.tasks.mazes import io as maze_files
from imr_fast.tasks.mazes import task as mazes
from imr_fast.tasks.mazes.task import MazeImages
from imr_fast.tasks.sources import load_data
from tests.helpers import DT32, FIXTURES, python, small_eqr

pytestmark = [
    # The CPU kernels take no 16 bits.
    pytest.mark.filterwarnings("ignore::imr_fast.kernels.FallbackWarning"),
    pytest.mark.filterwarnings("error:.*non-finite:RuntimeWarning"),
]
COMMON = ("--limit", 4, "--depth", 6, "--device", "cpu", "--out", "out", "--no-pictures")
MAZES, SUDOKU = ("--data", "ood-mazes:9", *COMMON), ("--data", "sudoku:size=4", *COMMON)
MAZE = mazes.lattice_maze(9, True, "0")


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """They take a second for each report."""
    monkeypatch.setattr("imr_fast.reports.plots.accuracy_plots", lambda _: {})


@pytest.fixture
def card(monkeypatch):
    """card(90) makes the CPU pass for a GPU, and card(None) undoes that."""

    def insert(capability):
        found = capability and registry.Gpu("Stand-in", capability)
        monkeypatch.setattr(registry, "gpu_of", lambda _: found)
        monkeypatch.setattr(select, "candidates", lambda _, case, *__: [case.operation.reference])

    return insert


@pytest.fixture
def binds(monkeypatch):
    """The batch size, backend and dtype of each call of `bind`. The reference then runs it."""
    calls = []
    for family in (imr_fast.DeepThinking, imr_fast.EqR):

        def bind(model, x, noise, backend, bind=family.bind):
            calls.append((len(x), backend, model.dtype))
            dynamics = bind(model, x, noise, "reference")
            dynamics.backend = f"{backend}-{len(x)}"
            return dynamics

        monkeypatch.setattr(family, "bind", bind)
    return calls


def report_in(folder="out"):
    return json.loads(Path(folder, "report.json").read_text())


def loud_mazes():
    """Four mazes, of which 1 and 3 overflow float16. DT has no bias, so their answers stay."""
    x, target = load_data("ood-mazes:9", "test", 4).parts[0].batch(slice(None))
    x[1::2] *= 2**15
    return x, target


def save_loud_model(source):
    """A model that overflows float16 on every maze."""
    model = imr_fast.load(source)
    with torch.no_grad():
        model.projection.weight.mul_(2**20)
        model.recall.weight[:, model.config.width :] *= 2**20
    imr_fast.save(model, "loud")


def interrupt_at(limit):
    def progress(done, total):
        if done > limit:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize(
    ("capability", "flags", "for_eqr", "for_dt"),
    [
        (None, [], torch.float32, torch.float32),
        (75, [], torch.float16, torch.float16),
        (80, [], torch.float16, torch.float16),
        (90, ["--precision", "float32"], torch.float32, torch.float32),
    ],
)
def test_the_precision_of_the_commands(command, card, binds, capability, flags, for_eqr, for_dt):
    card(capability)
    imr_fast.save(small_eqr("attention", cells=None), "eqr")
    for model, data, dtype in (("eqr", SUDOKU, for_eqr), (DT32, MAZES, for_dt)):
        binds.clear()
        command("evaluate", model, *data, *flags, "--overwrite")
        command("solve", model, "#####\n#S G#\n#####", "--depth", 1, "--device", "cpu", *flags)
        assert {call[2] for call in binds} == {dtype}
        assert f"torch.{report_in()['precision']}" == str(dtype)


@pytest.mark.parametrize("how", ["compute_in", "half", "autocast"])
def test_overflows_run_again_in_float32_and_the_model_stays_as_it_was(how):
    model, seen = imr_fast.load(DT32), []
    if how != "autocast":
        model = model.half() if how == "half" else model.compute_in(torch.float16)
    options = {"depth": 6, "window": 2, "backend": "reference"}
    with torch.autocast("cpu", torch.float16, enabled=how == "autocast"):
        report = imr_fast.run_evaluation(
            model, loud_mazes(), progress=lambda *counts: seen.append(counts), **options
        )
        assert model.dtype == torch.float16
    assert model.recall.weight.dtype == (torch.float16 if how == "half" else torch.float32)
    assert report.items() >= {"rerun_in_float32": 2, "non_finite": 0, "updates": 24}.items()
    assert [row.rerun_in_float32 for row in report.rows] == [False, True, False, True]
    assert seen == sorted(seen) and seen[0][1] == 24 and seen[-1] == (36, 36)

    wide = imr_fast.run_evaluation(model.compute_in(torch.float32), loud_mazes(), **options)
    for row, truth in zip(report.rows[1::2], wide.rows[1::2], strict=True):
        residual = pytest.approx(truth.residual, rel=1e-5)
        assert row == dataclasses.replace(truth, residual=residual, rerun_in_float32=True)


def test_one_restart_that_overflows_sends_the_whole_example_again(monkeypatch):
    advance, ran = EvaluationWorkload.advance, []

    def overflow_once(scoring, batch, steps):
        if batch.trajectory.model.dtype == torch.float32:
            ran.append(len(batch))
        else:  # the third restart of the second example
            batch.trajectory.loop.state[0][5] = torch.inf
        return advance(scoring, batch, steps)

    monkeypatch.setattr(EvaluationWorkload, "advance", overflow_once)
    model = small_eqr(cells=16).compute_in(torch.float16)
    report = imr_fast.run_evaluation(model, "sudoku:size=4", limit=3, depth=2, restarts=3)
    assert ran == [3] and [row.rerun_in_float32 for row in report.rows] == [False, True, False]


@pytest.mark.parametrize(("dtype", "reruns"), [(torch.float16, 4), (torch.bfloat16, 0)])
def test_what_float32_cannot_finish_is_still_reported(dtype, reruns):
    model = imr_fast.load(DT32, dtype=dtype)
    model.recall.weight.data[0, 0] = torch.nan
    with pytest.warns(RuntimeWarning, match="4 of 4 examples turned non-finite"):
        report = imr_fast.run_evaluation(model, "ood-mazes:9", limit=4, depth=2)
    assert report["rerun_in_float32"] == reruns


def test_an_interruption_among_the_reruns_loses_none():
    model, options = imr_fast.load(DT32, dtype=torch.float16), {"depth": 6, "batch": 1}
    whole = imr_fast.run_evaluation(model, loud_mazes(), **options)
    options |= {"out": "out", "pictures": False}
    with pytest.raises(KeyboardInterrupt):
        imr_fast.run_evaluation(model, loud_mazes(), progress=interrupt_at(30), **options)
    stored = json.loads(Path("out/progress-0.json").read_text())
    assert [row["example"] for row in stored["rows"]] == [0, 2, 1]
    resumed = imr_fast.run_evaluation(model, loud_mazes(), **options)
    assert resumed.rows == whole.rows and resumed["accuracy"] == whole["accuracy"]


def test_reruns_are_shown_and_drawn_without_the_named_backend(command, card, binds, monkeypatch):
    card(90)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    save_loud_model(DT32)
    printed = command("evaluate", "loud", *MAZES, "--backend", "native", "--pictures")
    remark = "4 examples overflowed float16, and were run again in float32 as TF32"
    assert remark in printed and remark in Path("out/report.html").read_text()
    assert {call[1:] for call in binds} == {("native", torch.float16), ("reference", torch.float32)}
    # The example that is drawn, and then rows of each plane's grid.
    assert binds[-3:] == [(rows, "reference", torch.float32) for rows in (1, 20, 20)]
    assert Path("out/trajectory.png").exists()
    with Path("out/examples.csv").open() as file:
        assert [row["rerun_in_float32"] for row in csv.DictReader(file)] == ["1"] * 4


@pytest.mark.slow
def test_two_processes_keep_a_stored_precision_and_add_up_their_reruns():
    save_loud_model(DT32)
    model = imr_fast.load("loud", dtype=torch.float16)
    with pytest.raises(KeyboardInterrupt):
        imr_fast.run_evaluation(
            model, "ood-mazes:9", limit=4, depth=6, out="out", progress=interrupt_at(0)
        )
    python("-m", "imr_fast.evaluate", "loud", *MAZES, processes=2)
    expected = {"precision": "float16", "rerun_in_float32": 4, "examples_per_process": [2, 2]}
    assert report_in().items() >= expected.items()


def test_solve_counts_reruns_beside_its_json_lines(card, capsys):
    card(90)
    save_loud_model("dt-maze-small")
    assert cli.main(["solve", "loud", maze_files.to_text(MAZE), "--json", "--device", "cpu"]) == 0
    printed = capsys.readouterr()
    answer = {"answer": maze_files.to_text(MAZE, MAZE.path()), "valid": True}
    assert json.loads(printed.out) == {"puzzle": maze_files.to_text(MAZE), **answer}
    assert "1 of 1 overflowed float16" in printed.err and "non-finite" not in printed.err


def test_solving_runs_only_the_overflows_again():
    inputs = loud_mazes()[0]
    half, wide = (
        solve_batch(imr_fast.load(DT32, dtype=dtype), MazeImages(), inputs, 4)
        for dtype in (torch.float16, torch.float32)
    )
    assert [attempt.rerun for attempt in half] == [False, True, False, True]
    assert all((half[row].prediction == wide[row].prediction).all() for row in (1, 3))


def test_progress_of_format_1_goes_on_in_float32_on_a_gpu(command, card):
    card(90)
    Path("out").mkdir()
    shutil.copy(FIXTURES / "progress-format-1.json", "out/progress-0.json")
    assert "another precision" in command(
        "evaluate", DT32, *MAZES, "--precision", "float16", status=2
    )
    command("evaluate", DT32, *MAZES)
    whole = imr_fast.run_evaluation(imr_fast.load(DT32), "ood-mazes:9", limit=4, depth=6)
    expected = {"precision": "float32", "tf32": None, "accuracy": whole["accuracy"]}
    assert report_in().items() >= expected.items()


def test_a_report_of_format_1_keeps_its_precision_and_compares_with_a_new_one(command, card):
    card(90)
    old = FIXTURES / "format-1"
    shutil.copytree(old / "eval", "out")
    same = (old, *SUDOKU, "--limit", 5, "--depth", 4, "--backend", "reference")
    command("evaluate", *same)
    assert report_in()["precision"] == "float32"
    command("evaluate", *same, "--overwrite")
    printed = command("compare", f"old:mean={old}", "new:mean=out", "--out", "joined")
    assert "old: float32, new: float16" in printed


@pytest.mark.parametrize(
    ("family", "capability", "dtype", "allowed", "said"),
    [
        ("dt", 90, torch.float32, "conv", "float32 as TF32,"),
        ("dt", 90, torch.float32, "matmul", "float32 without TF32,"),
        ("dt", 75, torch.float32, "conv", "float32 without TF32,"),
        ("dt", None, torch.float32, "conv", "float32,"),
        ("dt", 90, torch.float16, "conv", "float16,"),
        ("eqr", 90, torch.float32, "conv", "float32 without TF32,"),
        ("eqr", 90, torch.float32, "matmul", "float32 as TF32,"),
    ],
)
def test_reports_say_what_float32_was(card, monkeypatch, family, capability, dtype, allowed, said):
    card(capability)
    monkeypatch.setattr(registry, "uses_tf32", lambda operation: operation == allowed)
    model = imr_fast.load(DT32) if family == "dt" else small_eqr(cells=16)
    data = "ood-mazes:9" if family == "dt" else "sudoku:size=4"
    report = imr_fast.run_evaluation(
        model.compute_in(dtype), data, limit=1, depth=1, backend="reference"
    )
    assert report["tf32"] is ("as TF32" in said) and said in remarks(report)[0]


@pytest.mark.parametrize("format_1", [False, True])
def test_progress_with_nothing_left_still_tells_what_ran(card, binds, monkeypatch, format_1):
    def evaluate():
        return imr_fast.run_evaluation(
            imr_fast.load(DT32), "ood-mazes:9", limit=3, depth=2, out="out", pictures=False
        )

    card(90)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("imr_fast.reports.write.write_figures", lambda *_: 1 / 0)
        evaluate()
    if format_1:
        path = Path("out/progress-0.json")
        stored = json.loads(path.read_text()) | {"format": 1}
        del stored["backends"], stored["tf32"]
        by_degree = [entry for entry in stored.pop("sums") if entry[0] == "start_degree"]
        stored["correct"] = [[9, degree, sums[0][:2]] for _, degree, sums in by_degree]
        for row in stored["rows"]:
            row |= row.pop("groups")
        path.write_text(json.dumps(stored))
    card(None)
    report = evaluate()
    assert (report["backend"], report["tf32"]) == (
        ("unknown", None) if format_1 else ("auto-3", True)
    )


def test_on_a_gpu_auto_sees_only_batches_of_the_real_size(card, binds, monkeypatch):
    card(90)
    monkeypatch.setattr("imr_fast.evaluation.loop.batch_size", lambda *_, **__: 5)
    model = imr_fast.load(DT32)
    report = imr_fast.run_evaluation(model, "ood-mazes:9", limit=6, depth=2, out="out")
    assert [size for size, backend, _ in binds if backend == "auto"] == [3, 3]
    assert report["backend"] == "auto-3" and Path("out/trajectory.png").exists()


def test_a_named_backend_that_cannot_run_raises_before_anything_is_written():
    with pytest.raises(BackendError, match="'cudnn' cannot run"):
        imr_fast.run_evaluation(imr_fast.load(DT32), "ood-mazes:9", backend="cudnn", out="out")
    assert not Path("out").exists()
