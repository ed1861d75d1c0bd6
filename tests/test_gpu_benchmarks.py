"""The GPU benchmarks' own logic, so that a GPU's minutes are not spent on finding a typo."""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks import gpu, gpu_check, rows
from benchmarks.devices import DryRun, Gpu
from benchmarks.gpu_cases import TRAINING_BYTES, Case, micro_batches
from benchmarks.gpu_jobs import CASES, JOBS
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
        paths = {row["path"]: row for row in found if row["case"] == name}
        usual = {"auto", "eager", "eager, graph", "compiled", "compiled, graph"}
        assert usual <= paths.keys() or (name in JOBS and name != "job-dt-update")
        best = min(row["ms"] for row in paths.values() if row["plain"])
        assert paths["auto"]["ratio"] == best / paths["auto"]["ms"]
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
    assert calls[-10:] == ["auto", "slow", "slow", "fast", "fast"] * 2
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


def test_a_stage_that_hangs_leaves_the_next_its_time(monkeypatch):
    scripts = {"sweep": "import time; time.sleep(60)", "benchmarks": "print('timed')"}
    monkeypatch.setattr(gpu_check, "commands", lambda name, *_: {name: ["-c", scripts[name]]})
    rows.append(RESULTS, "an earlier call", "auto")
    assert gpu_check.run_stages(list(scripts), gpu_check.GRACE + 4.5, RESULTS) == ["sweep"]
    _, sweep, benchmarks = rows.read(RESULTS)
    assert (sweep["status"], benchmarks["output"]) == (gpu_check.TIMED_OUT, "timed\n")
    assert (sweep["dirty"], benchmarks["dirty"]) == (False, True)


def test_every_stage_runs_and_the_cases_that_are_missing_go_first(monkeypatch):
    ran, (first, second, *rest) = [], CASES
    monkeypatch.setattr(gpu_check, "run_python", lambda words, _: ran.append(words) or (0, ""))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Stand-in")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 1)
    rows.append(RESULTS, second, "auto", ratio=1)
    os.environ[rows.COMMIT] = "other"
    rows.append(RESULTS, first, "auto", ratio=1)
    monkeypatch.setattr("sys.argv", ["", "--results", str(RESULTS), "--commit", "abc1234"])
    assert gpu_check.main() == 0
    stages = [row["path"] for row in rows.read(RESULTS)[2:]]
    assert stages == ["build", "tests", "sweep", "doctor", first, *rest, second, "memory"]
    assert ran[2][:3] == ["-m", "benchmarks.sweep", "--seconds"] and 0 < int(ran[2][3]) < 570 / 3


def test_every_committed_row_says_where_it_came_from():
    found = [row for file in ROOT.glob("benchmarks/results/*.jsonl") for row in rows.read(file)]
    assert found and all(row.keys() >= RECORD and row["commit"] for row in found)
