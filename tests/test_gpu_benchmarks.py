"""The GPU benchmarks' own logic, so that a GPU's minutes are not spent on finding a typo."""

import os
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks import gpu, gpu_check, gpu_trials, rows, tables
from benchmarks.devices import DryRun, Gpu
from benchmarks.gpu_cases import TRAINING_BYTES, Case, micro_batches
from benchmarks.gpu_jobs import CASES, JOBS
from benchmarks.processes import READY, TIMED_OUT
from tests.helpers import ROOT

RESULTS = Path("results.jsonl")
RECORD = {"format", "case", "path", "ms", "spread_ms", "card", "versions", "commit", "dirty"}


@pytest.fixture(autouse=True)
def commit(monkeypatch):
    monkeypatch.setenv(rows.COMMIT, "abc1234")


def test_a_dry_run_of_every_case(capsys):
    assert gpu.main(["--dry-run", "--rounds", "2", "--results", str(RESULTS)]) == 0
    found = rows.read(RESULTS)
    for name in CASES:
        paths = {row["path"]: row for row in found if row["case"] == name and row["ms"]}
        usual = {"auto", "eager", "eager, graph", "compiled", "compiled, graph"}
        assert usual <= paths.keys() or (name in JOBS and name != "job-dt-update")
        best = min(row["ms"] for row in paths.values() if row["plain"])
        assert paths["auto"]["ratio"] == best / paths["auto"]["ms"]
    assert {row["case"] for row in found if row.get("kernels")} == set(CASES)
    assert any(row.get("pieces", 1) > 1 for row in found)
    assert all(row.keys() >= RECORD and row["commit"] == "abc1234" for row in found)
    assert capsys.readouterr().out.count("; target ") == len(CASES) - 1


def test_paths_take_turns_and_a_failed_baseline_is_not_hidden():
    class Scripted(DryRun):
        def milliseconds(self, work):
            return work() or 0

    def path(name, milliseconds):
        return lambda: calls.append(name) or milliseconds

    def too_large():
        raise torch.OutOfMemoryError("no room")

    calls = []
    plain = {"slow": path("slow", 9), "fast": path("fast", 3), "large": too_large}
    case = Case(torch.float16, 1, {"auto": path("auto", 2)}, plain, {"auto": 1.6})
    figures = gpu.race(case, Scripted(), rounds=2)
    # A baseline that is three times as slow as another gets one round.
    assert calls[-8:] == ["auto", "slow", "slow", "fast", "fast", "auto", "fast", "fast"]
    printed = gpu.line("auto", figures["auto"])
    assert "1.50× fast (NOT every baseline ran); target 1.6×: MISSED" in printed
    assert "no room" in gpu.line("large", figures["large"])


def test_the_calls_to_cuda_fit_its_signatures(monkeypatch):
    names = ["mem_get_info", "graph_pool_handle", "Event", "synchronize", "empty_cache", "stream"]
    names += ["Stream", "CUDAGraph", "graph", "reset_peak_memory_stats", "max_memory_allocated"]
    for name in names:
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    device, work = Gpu(), mock.Mock()
    replay = device.capture(work)
    device.milliseconds(replay)
    assert work.call_count == 2 and torch.cuda.CUDAGraph.return_value.replay.call_count == 1
    assert device.peak_bytes(work) is torch.cuda.max_memory_allocated.return_value


def test_on_an_h100_the_compiled_baselines_train_in_quarters():
    assert [micro_batches(768, each, 85e9) for each in TRAINING_BYTES.values()] == [4, 4]


CRASH = "import os; print('a planted crash'); os.abort()"
HANG = "import time; time.sleep(600)"
# Compiles, waits for its turn, and notes when it was timed.
HEALTHY = f"""
import sys, time
print({READY!r})
sys.stdin.read()
began = time.time()
time.sleep(0.2)
print("timed", began, time.time())
"""


def plant(monkeypatch, scripts):
    """Run these scripts in place of the cases that they name."""
    start_case = gpu_check.Check._start_case

    def planted(check, case, *flags):
        if case in scripts:
            return check._start(["-c", scripts[case]])
        return start_case(check, case, *flags)

    monkeypatch.setattr(gpu_check.Check, "_start_case", planted)


def statuses():
    return {row["path"]: row["status"] for row in rows.read(RESULTS) if "status" in row}


def test_a_crash_or_a_hang_ends_only_its_own_case(monkeypatch):
    scripts = {"crash": CRASH, "first": HEALTHY, "second": HEALTHY, "hang": HANG}
    scripts["late crash"] = HEALTHY + CRASH
    plant(monkeypatch, scripts)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    check = gpu_check.Check(RESULTS.resolve(), list(scripts), dry_run=True)
    check.run(["compile", "benchmarks"], 8)

    assert check.failed == ["late crash", "crash", "hang"]
    assert statuses()["compile hang"] == statuses()["hang"] == TIMED_OUT
    timed = [row for row in rows.read(RESULTS) if row["path"] in ("first", "second")]
    moments = [float(word) for row in timed for word in row["output"].split()[-2:]]
    assert len(moments) == 4 and moments == sorted(moments)  # one after the other
    page = check.page.read_text()
    assert "**ok:** first, second" in page and "a planted crash" in page and "abc1234" in page


def test_the_cases_that_this_commit_lacks_go_first(monkeypatch):
    first, second, *rest = CASES
    rows.append(RESULTS, second, "auto", ratio=1)
    with monkeypatch.context() as other:
        other.setenv(rows.COMMIT, "other")
        rows.append(RESULTS, first, "auto", ratio=1)
    assert gpu_check.in_order_of_need(CASES, RESULTS) == [first, *rest, second]


@pytest.mark.parametrize(("gigabytes", "fits"), [(85, True), (40, False)])
def test_cases_compile_side_by_side_only_where_the_card_holds_them(monkeypatch, gigabytes, fits):
    card = types.SimpleNamespace(total_memory=gigabytes * 1e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    others = ["maze-training-768", "dt-eval-99"]
    assert gpu_check.Check(RESULTS, CASES)._has_room("sudoku-training-768", others) == fits


@pytest.mark.parametrize("trial", gpu_trials.TRIALS)
def test_a_dry_run_of_each_trial(trial):
    assert gpu_trials.main([trial, "--dry-run", "--results", str(RESULTS)]) == 0
    expected = {"precision": "| `sudoku-expert` | bfloat16 |", "nccl": "the losses agree"}
    assert expected[trial] in tables.page(rows.read(RESULTS))


@pytest.mark.slow
def test_a_dry_run_goes_through_every_stage(monkeypatch):
    plant(monkeypatch, {"maze-eval-8": CRASH, "dt-eval-9": HANG})
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setitem(gpu_check.STAGES, "compile", 4)  # the hang takes all of these two
    monkeypatch.setitem(gpu_check.STAGES, "benchmarks", 3)
    cases = ["maze-eval-8", "dt-eval-9", "sudoku-eval-8", "job-module"]
    assert gpu_check.main(["--dry-run", "--results", str(RESULTS), "--cases", *cases]) == 1

    found = statuses()
    failed = {name for name, status in found.items() if status}
    assert failed == {"maze-eval-8", "dt-eval-9", "compile maze-eval-8", "compile dt-eval-9"}
    assert {"build", "tests", "precision", "nccl", "memory", "doctor", "sweep"} <= found.keys()
    page = RESULTS.with_suffix(".md").read_text()
    for expected in ("| `sudoku-eval-8` | auto |", "## Time by kernel", "| `imr-fast solve"):
        assert expected in page


def test_the_manuals_tables_are_those_of_the_results_files():
    assert "**1.91×**" in tables.manual()
    assert tables.manual() == tables.MANUAL.read_text(encoding="utf-8")


def test_every_committed_row_says_where_it_came_from():
    found = [row for file in ROOT.glob("benchmarks/results/*.jsonl") for row in rows.read(file)]
    assert found and all(row.keys() >= RECORD and row["commit"] for row in found)
