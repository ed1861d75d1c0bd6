import statistics
from pathlib import Path

import pytest

import imr_fast
from tests import outside
from tests.helpers import FIXTURES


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
    assert Path("out/comparison.html").exists()


@pytest.mark.parametrize("models", [{}, [], {"a": []}, {"a": [3]}, {"a": [{"format": 1}]}])
def test_what_is_no_report_is_refused(models):
    with pytest.raises(ValueError, match="report"):
        imr_fast.compare(models)
