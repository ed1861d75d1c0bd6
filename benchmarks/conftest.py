"""Prints each path beside the fastest plain PyTorch of the same run, and stores the results."""

import json
import platform
import time
from pathlib import Path
from statistics import median

import pytest

from benchmarks import rows as results_file
from imr_fast.cli.doctor import machine

TIMES, MEMORY = [], []


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="write the results to this JSON file")
    parser.addoption("--rows", type=Path, help="add each memory figure to this GPU results file")


@pytest.fixture
def race(benchmark):
    """race(case, path, function, updates): a path whose name starts with "plain" is a baseline.

    `rivals` maps further paths to functions. They take turns with this one, so that a busy spell of
    the machine slows all alike.
    """

    def run(case, path, function, updates, target=None, rounds=5, rivals=None):
        rivals = rivals or {}
        seconds = {name: [] for name in (*rivals, path)}

        def timed(name, work):
            began = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - began)

        def run_rivals():
            for name, work in rivals.items():
                timed(name, work)

        run_rivals()
        timed(path, function)
        benchmark.group = case
        benchmark.pedantic(lambda: timed(path, function), setup=run_rivals, rounds=rounds)
        for name, (cold, *warm) in seconds.items():
            times = {"cold": cold, "best": min(warm), "median": median(warm), "worst": max(warm)}
            aim = target if name == path else None
            TIMES.append({"case": case, "path": name, "updates": updates, "target": aim, **times})

    return run


@pytest.fixture
def record_memory(request):
    def record(case, measured, baseline, versus, target):
        sizes = {"bytes": measured, "baseline_bytes": baseline, "ratio": measured / baseline}
        MEMORY.append({"case": case, "versus": versus, "target": target, **sizes})
        if file := request.config.getoption("--rows", None):
            results_file.append(file, path="lean", **MEMORY[-1])

    return record


def pytest_terminal_summary(terminalreporter, config):
    say = terminalreporter.write_line
    terminalreporter.section(f"example-updates per second on {platform.machine()}")
    for case in dict.fromkeys(row["case"] for row in TIMES):
        rows = [row for row in TIMES if row["case"] == case]
        baseline = min((r["best"] for r in rows if r["path"].startswith("plain")), default=None)
        say(case)
        for row in rows:
            line = f"  {row['path']:<28}{row['updates'] / row['best']:>12,.1f}/s"
            line += f"  cold {row['cold']:6.2f} s  warm {row['best']:.3f} to {row['worst']:.3f} s"
            if baseline:
                row["ratio"] = baseline / row["best"]
                line += f"  {row['ratio']:5.2f}×"
                if row["target"]:
                    line += f"  target {row['target']:.2f}×: "
                    line += "met" if row["ratio"] >= row["target"] else "MISSED"
            say(line)
    if MEMORY:
        terminalreporter.section("peak memory")
    for row in MEMORY:
        say(
            f"{row['case']}: {row['bytes'] / 1e6:,.0f} MB, "
            f"against {row['baseline_bytes'] / 1e6:,.0f} MB "
            f"({row['versus']}); ratio {row['ratio']:.3f}, target at most {row['target']:.3f}: "
            + ("met" if row["ratio"] <= row["target"] else "MISSED")
        )
    if path := config.getoption("--results", None):
        path.parent.mkdir(parents=True, exist_ok=True)
        results = {"format": 1, "machine": machine(), "times": TIMES, "memory": MEMORY}
        path.write_text(json.dumps(results, indent=1) + "\n")
