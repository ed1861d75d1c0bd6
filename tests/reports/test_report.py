"""What one report shows: on its page, in the terminal, in a notebook and in its CSV files."""

import csv
import html
import math
import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

import imr_fast
from imr_fast.cli import console
from imr_fast.reports import plots, tables, write
from imr_fast.reports.report import paired_difference
from tests.reports.known import evaluation, rows_of


def lines_of(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_report_shows_its_tables_and_plots_in_a_notebook():
    shown = evaluation(range(70), last=range(40), name="<i>")._repr_html_()
    assert "<td>70.0</td>" in shown and "<td>40.0</td>" in shown and "data:image/png" in shown
    assert "<i>" not in shown and "body" not in shown.partition("</style>")[0]
    assert not list(Path().glob("*.png"))


@pytest.mark.parametrize(("first", "second"), [(0.25, 0.05), (0.02, 0.02), (0.01, 0.0)])
@pytest.mark.parametrize("examples", [20, 200])
def test_the_interval_covers_the_true_difference(first, second, examples):
    """`first` and `second` are the chances that only that model is right."""
    draws = np.random.default_rng(0).choice(
        3, (1000, examples), p=[first, second, 1 - first - second]
    )
    found = [paired_difference(draw == 0, draw == 1) for draw in draws]
    assert np.mean([each["low"] <= first - second <= each["high"] for each in found]) >= 0.93
    assert all(-1 <= each["low"] <= each["accuracy"] <= each["high"] <= 1 for each in found)


def test_examples_csv_holds_the_rows_and_keeps_text_from_running():
    kinds = ["=1+1", " -x", "plain", "two\nlines"] * 25
    report = evaluation(range(70), groups={"kind": kinds, "odd": [False, True] * 50}, out="out")
    lines = lines_of("out/examples.csv")
    assert [line["group_kind"] for line in lines[:4]] == ["'=1+1", "' -x", "plain", "two\nlines"]
    assert [line["mean_correct"] for line in lines] == ["1"] * 70 + ["0"] * 30
    assert [float(line["residual"]) for line in lines] == [row.residual for row in report.rows]
    assert {(line["size"], line["start_degree"], line["regime"]) for line in lines} == {("",) * 3}


def test_diverging_examples_have_their_rows_in_the_tables():
    report = evaluation(range(70))
    report |= {"lyapunov": True, "by_regime": {"diverging": dict(report)}}
    rows = rows_of(imr_fast.compare({"a:mean": report}), "By regime")
    assert [row[:4] for row in rows] == [["diverging", "a", "100.0", "70.0"]]


def test_every_figure_that_stopping_changes_has_a_star():
    options = {"limit": 4, "depth": 12, "halt": True, "halt_every": 2, "restarts": 2}
    report = imr_fast.run_evaluation(imr_fast.load("sudoku-small"), "sudoku", **options)
    report |= {
        "voted_puzzles": 1,
        "pass@1": {"mean": 1, "last": 1},
        "pass@2": {"mean": 1, "last": 1},
    }
    for table in tables.report_tables(report).all:
        assert all("*" in " ".join(row[: table.keys]) for row in table.rows), table.title
    (restarts,) = [line for line in tables.remarks(report) if "restarts" in line]
    assert restarts.count("%*") == restarts.count("%") == 4
    assert "periods*" in report._repr_html_()


TEXT = ["<script>", " =1+1", "\n", "\x1b[2J", " $x$"]


def text_report():
    report = evaluation(range(70), out="out")
    report["perplexity"] = {"mean": [None, 12.5], "last": [None, 80.25]}
    report["tokens"] = [
        {
            "example": 0,
            "text": TEXT,
            "mean_prediction": TEXT[::-1],
            "last_prediction": TEXT,
            "mean_changing": [False] * 5,
            "last_changing": [True, False, False, True, False],
            "lyapunov": None,
            "regime": ["chaos", "fixed point", "fixed point", "diverging", "cycle"],
        }
    ]
    return report


def test_a_text_report_leads_with_perplexity_and_its_tokens_stay_text(capsys):
    report = text_report()
    write.write_figures(Path("out"), report)
    write.write_page(Path("out"), report, None, imr_fast.Task())
    console.show_report(report)
    printed = capsys.readouterr().out
    assert printed.startswith("Perplexity by depth") and re.search(r"2 +12.5 +80.25", printed)
    assert "'<script>'" in printed and "diverging" in printed and "\x1b" not in printed

    page = Path("out/report.html").read_text(encoding="utf-8")
    assert page.index("Perplexity by depth") < page.index("token accuracy")
    assert "<script>" not in page and "Whole-grid" not in page
    by_change, by_regime = re.findall(r'<p class="text">(.*?)</p>', page, re.DOTALL)
    for text in (by_change, by_regime):
        assert html.unescape(re.sub(r"<[^>]*>", "", text)) == "".join(TEXT).replace("\x1b", r"\x1b")
    assert re.findall(r'class="(.*?)"', by_change) == ["last", "", "", "last", ""]
    assert re.findall(r'class="(.*?)"', by_regime)[:2] == ["chaos", "fixed-point"]
    texts = [line["text"] for line in lines_of("out/example-tokens.csv")]
    assert texts == [TEXT[0], "' =1+1", *TEXT[2:]]


def test_a_text_report_has_no_tables_on_whole_texts_where_none_is_right():
    report = text_report()
    assert "Difference in accuracy" in report._repr_html_()
    report["accuracy"] = {"mean": [0, 0], "last": [0, 0]}
    assert not re.search("Difference in accuracy|stable correct", report._repr_html_())


def test_a_comparison_of_text_reports_can_be_written_again():
    report = text_report()
    for _ in range(2):
        comparison = imr_fast.compare({"a": report}, out="both")
    assert comparison.tables[0].rows == [["2", "12.5", "80.25"]]


def test_a_long_table_of_perplexities_keeps_the_powers_of_two():
    curve = [math.sqrt(depth) for depth in range(1, 21)]
    report = text_report() | {"perplexity": {"mean": curve, "last": curve}}
    depths = [row[0] for row in tables.report_tables(report).headline[0].rows]
    assert depths == ["1", "2", "4", "8", "16", "20"]


def panel(curves, figure=None):
    axes = (figure or Figure()).add_subplot()
    reports = [{"accuracy": {"mean": curve}, "extrapolated": None} for curve in curves]
    entries = [tables.Entry(str(n), "mean", [report]) for n, report in enumerate(reports)]
    plots.draw_panel(axes, entries, tables.ACCURACY, "")
    return axes


def test_a_plot_joins_the_depths_that_were_scored():
    line = panel([[0.1, 0.2, None, 0.4, None, None, None, 0.8]]).lines[0]
    assert line.get_xydata().tolist() == [[1, 10], [2, 20], [4, 40], [8, 80]]
    assert plots.accuracy_plots(tables.entries_of(text_report()))["accuracy.png"][1:4] == b"PNG"


def test_a_very_deep_curve_is_drawn_by_few_points_and_keeps_its_peaks():
    curve = [0.5] * 200_000
    curve[123_456], curve[150_000] = 1.0, 0.0
    points = panel([curve]).lines[0].get_xydata().tolist()
    assert len(points) <= plots.MOST_POINTS
    assert all(point in points for point in ([1, 50], [123_457, 100], [150_001, 0], [200_000, 50]))


def test_a_figure_that_the_task_derives_from_its_loss_is_in_the_tables():
    class InBits(imr_fast.Task):
        def figures_from_loss(self, loss):
            return {"bits": loss / math.log(2)}

    report = evaluation(range(70), task=InBits())
    further = tables.report_tables(report).headline[1]
    assert further.header[-1] == "bits"
    assert further.rows[0][-1] == f"{report['loss']['mean'][-1] / math.log(2):.4g}"


def test_a_swinging_curve_has_no_more_marks_than_a_flat_one():
    axes = panel([[0.5] * 5000, [0.2, 0.8] * 2500])
    marks = [line.get_xdata() for line in axes.lines if line.get_markevery() != []]
    assert [*map(len, marks)] == [6, 6] and not {*marks[0]} & {*marks[1]}


@pytest.mark.parametrize("count", [2, 4, 8])
def test_equal_curves_all_show(count):
    figure = Figure(figsize=(5, 3), dpi=110)
    panel([[0.5] * 200] * count, figure)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[..., :3] / 255
    for number in range(count):
        assert (abs(pixels - to_rgb(f"C{number}")).max(-1) < 0.05).sum() > 20
