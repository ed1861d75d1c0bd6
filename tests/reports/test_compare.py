import json
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch

import imr_fast
from tests import outside
from tests.helpers import FIXTURES, TINY
from tests.reports.known import evaluation, rows_of

RELEASE_2 = FIXTURES / "reports" / "release-2"
DIFFERENCES = "Difference in accuracy"


def test_compare_from_python():
    data = outside.running_maxima(8)
    reports = [
        imr_fast.run_evaluation(outside.module(), data, depth=2, out=f"r{n}") for n in (0, 1)
    ]
    comparison = imr_fast.compare({"both:mean": [reports[0], Path("r1")], "one": reports[0]})
    losses = [report["loss"]["mean"][-1] for report in reports]
    expected = f"{statistics.mean(losses):.4g} ± {statistics.stdev(losses):.4g}"
    assert comparison.tables[1].rows[0][::2] == ["both", expected] and expected in str(comparison)
    assert [row[0] for row in comparison.tables[0].rows] == ["both", "one mean", "one last"]
    assert not Path("runs").exists()


def test_a_report_of_release_1_has_blanks_for_the_new_figures():
    old = FIXTURES / "format-1"
    new = imr_fast.run_evaluation(imr_fast.load(old), "sudoku:size=4", limit=5, depth=4)
    comparison = imr_fast.compare({"old:mean": old, "new:mean": new}, out="out")
    assert comparison.tables[1].rows[0] == ["old", "–", "–"]
    assert comparison.differences["old", "new"]["accuracy"] == 0
    assert Path("out/comparison.html").exists()


@pytest.mark.parametrize("name", ["lyapunov", "halted"])
def test_a_report_of_release_2_gives_all_the_tables_that_it_gave_then(name):
    comparison = imr_fast.compare({"old": RELEASE_2 / name})
    for paragraph in (RELEASE_2 / name / "tables.md").read_text(encoding="utf-8").split("\n\n"):
        assert paragraph.strip() in str(comparison)
    accuracy = json.loads((RELEASE_2 / name / "report.json").read_text())["accuracy"]
    found = comparison.differences["old mean", "old last"]["accuracy"]
    assert found == pytest.approx(accuracy["mean"][-1] - accuracy["last"][-1])


def test_a_report_of_release_2_compares_with_a_new_one_of_its_data():
    options = {"limit": 4, "depth": 12, "stability_window": 4}
    new = imr_fast.run_evaluation(imr_fast.load("dt-maze-small"), "ood-mazes:9,19", **options)
    comparison = imr_fast.compare({"old:mean": RELEASE_2 / "lyapunov", "new:mean": new})
    assert comparison.tables[0].rows[0][1:] == comparison.tables[0].rows[1][1:]
    assert comparison.differences["old", "new"]["accuracy"] == 0


@pytest.mark.parametrize("models", [{}, [], {"a": []}, {"a": [3]}, {"a": [{"format": 1}]}])
def test_what_is_no_report_is_refused(models):
    with pytest.raises(ValueError, match="report"):
        imr_fast.compare(models)


def test_labels_get_their_paired_difference_from_memory_and_from_disk(command):
    # Of 100 examples both solve 50, the first another 20, and the second another 10.
    first = evaluation(range(70), out="first")
    second = evaluation([*range(50), *range(70, 80)], out="second")
    found = imr_fast.compare({"a:mean": first, "b:mean": second}).differences["a", "b"]
    # Bonett and Price: one more example for each alone, and then Wald's interval.
    margin = 1.959964 * np.sqrt(21 + 11 - 10**2 / 102) / 102
    expected = {"accuracy": 0.1, "low": 10 / 102 - margin, "high": 10 / 102 + margin}
    assert found == pytest.approx(expected, abs=1e-6)
    assert imr_fast.compare({"a:mean": "first", "b:mean": "second"}).differences["a", "b"] == found
    assert "-0.9 to +20.5" in command("compare", "a:mean=first", "b:mean=second", "--out", "both")


def test_a_difference_averages_each_example_over_the_seeds():
    seeds = [evaluation(range(60)), evaluation(range(40, 100))]
    comparison = imr_fast.compare({"a:last": seeds, "b:last": evaluation(range(50))})
    assert comparison.differences["a", "b"]["accuracy"] == pytest.approx(0.1)
    assert "takes the seeds as given" in str(comparison)


def test_both_readouts_of_one_name_stay_apart():
    report = evaluation(range(70), last=range(40))
    comparison = imr_fast.compare({"a:mean": report, "a:last": report})
    assert rows_of(comparison, DIFFERENCES)[0][:3] == ["a mean", "a last", "+30.0"]


@pytest.mark.parametrize("damage", ["missing", "of another report", "semicolons"])
def test_no_difference_comes_from_rows_that_are_not_the_reports_own(damage):
    evaluation(range(70), out="first")
    evaluation(range(50), out="second")
    rows = Path("first/examples.csv")
    if damage == "missing":
        rows.unlink()
    elif damage == "semicolons":
        rows.write_text(rows.read_text().replace(",", ";"))
    else:
        shutil.copy("second/examples.csv", rows)
    comparison = imr_fast.compare({"a:mean": "first", "b:mean": "second"})
    assert comparison.differences == {("a", "b"): None}
    assert "needs the examples.csv" in str(comparison)


def test_rows_that_a_spreadsheet_has_sorted_still_pair_up():
    first = evaluation(range(70), out="first")
    second = evaluation(range(50))
    header, *lines = Path("first/examples.csv").read_text().splitlines()
    Path("first/examples.csv").write_text("\r\n".join([header, *lines[::-1]]), encoding="utf-8-sig")
    found, expected = (imr_fast.compare({"a": each, "b": second}) for each in ("first", first))
    assert found.differences == expected.differences


def test_a_row_does_not_pool_models_that_were_trained_on_different_readouts():
    reports = [evaluation(range(70)), evaluation(range(50))]
    for report, readout in zip(reports, ("mean", "last"), strict=True):
        report["trained_readout"] = readout
    with pytest.raises(ValueError, match="its trained_readout differs"):
        imr_fast.compare({"a": reports})


def test_a_note_names_the_rows_that_it_is_about():
    guessed = evaluation(range(70))
    guessed["notes"] = [*guessed["notes"], "GroupNorm was guessed."]
    comparison = imr_fast.compare({"a:mean": guessed, "b:mean": evaluation(range(50))})
    assert "a: GroupNorm was guessed." in comparison.remarks


def test_a_comparison_shows_its_tables_and_plots_in_a_notebook():
    html = imr_fast.compare({"<b>$a$": evaluation(range(70))})._repr_html_()
    assert "<td>70.0</td>" in html and "data:image/png" in html
    assert "&lt;b&gt;$a$" in html and "<b>" not in html


def test_an_own_models_run_compares_until_its_best_checkpoint_is_replaced():
    options = {"data": outside.Jittered(12), "steps": 2, "batch": 4, "test_depth": 2}
    for seed in range(2):
        imr_fast.run_training(model=outside.busy_module, **options, seed=seed, out=f"run{seed}")
    assert imr_fast.compare({"a": ["run0", "run1"]}).tables
    shutil.copy("run1/best.safetensors", "run0")
    with pytest.raises(ValueError, match="another checkpoint"):
        imr_fast.compare({"a": "run0"})


def test_a_run_that_was_resumed_without_an_evaluation_has_no_report_of_its_earlier_best():
    options = {"model": outside.module, "data": outside.running_maxima(64), "out": "run"}
    imr_fast.run_training(**options, steps=1, batch=16, test_depth=2, decay_steps=30)
    assert imr_fast.run_training(**options, steps=30, resume=True, evaluate=False).best_step > 1
    with pytest.raises(ValueError, match="evaluate"):
        imr_fast.compare({"a": "run"})


@pytest.mark.parametrize("source", ["run", "run/eval", "run/eval/report.json"])
def test_a_runs_report_of_another_checkpoint_is_refused(source):
    imr_fast.run_training(TINY, steps=1, evaluate=True, out="run")
    assert imr_fast.compare({"a": source}).tables
    model = imr_fast.load("run")
    with torch.no_grad():
        next(model.parameters()).add_(1)
    imr_fast.save(model, "other.safetensors")
    Path("other.safetensors").replace("run/best.safetensors")
    with pytest.raises(ValueError, match="another checkpoint"):
        imr_fast.compare({"a": source})
