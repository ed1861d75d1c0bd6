"""Builds, tests, tunes and times the GPU kernels, and adds the results to one file.

It needs no network, and stops a stage that would take more than its share of the time.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import rows

NEEDED = ("setuptools", "pybind11", "ninja", "triton", "safetensors", "tyro", "rich")
NEEDED += ("matplotlib", "yaml", "pytest", "pytest_benchmark", "xdist", "hypothesis")
# In their order, with their weights. Time that a stage leaves goes to those after it.
STAGES = {"build": 2, "tests": 3, "sweep": 3, "doctor": 1, "benchmarks": 6, "memory": 1}
GRACE = 5  # seconds between the interrupt and the kill
TIMED_OUT = 124  # the status that `timeout` gives


def in_order_of_need(cases, results):
    """Those that this commit has timed least come first, so that another call adds the rest."""
    commit = rows.revision()[0]
    timed = [row for row in rows.read(results) if row["commit"] == commit and "ratio" in row]
    timed = [row["case"] for row in timed if row["path"] == "auto"]
    return sorted(cases, key=timed.count)


def commands(stage, seconds, results, cases):
    """The arguments of Python for each process of a stage, by name."""
    if stage == "benchmarks":
        # Imported late, since the package may lack what `main` checks for.
        from benchmarks.gpu_jobs import CASES

        # A process for each, so that a fault or a full card ends only one case.
        names = in_order_of_need(cases or CASES, results)
        return {name: ["-m", "benchmarks.gpu", name, f"--results={results}"] for name in names}
    workers, pytest = str(min(8, os.cpu_count() or 1)), ["-m", "pytest", "-q"]
    arguments = {
        "build": ["setup.py", "-q", "build_ext", "--inplace"],
        "tests": [*pytest, "-n", workers, "-m", "gpu or kernel", "tests"],
        # It must start, and write its tables, within the stage's time.
        "sweep": ["-m", "benchmarks.sweep", "--seconds", str(max(1, int(0.8 * seconds)))],
        "doctor": ["-m", "imr_fast.cli", "doctor"],
        "memory": [*pytest, "-m", "gpu", "benchmarks/test_memory.py", f"--rows={results}"],
    }
    return {stage: arguments[stage]}


def run_python(arguments, seconds):
    """The exit status, and the end of the output."""
    if seconds < 1:
        return TIMED_OUT, "not started: no time was left"
    limit = ["timeout", "-s", "INT", "-k", str(GRACE), f"{seconds:.1f}"]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [*limit, sys.executable, *arguments]
        status = subprocess.run(command, cwd=rows.ROOT, stdout=log, stderr=log).returncode
        log.seek(0)
        output = log.read().replace(str(rows.ROOT), ".").replace(sys.prefix, "PREFIX")
    return status, output[-6000:]


def run_stages(stages, seconds, results, cases=None):
    """The names of what failed or ran out of time."""
    deadline, failed = time.monotonic() + seconds - GRACE, []
    for place, stage in enumerate(stages):
        weight = STAGES[stage] / sum(STAGES[later] for later in stages[place:])
        share = weight * (deadline - time.monotonic())
        end = time.monotonic() + share
        for name, arguments in commands(stage, share, results, cases).items():
            began = time.monotonic()
            status, output = run_python(arguments, end - began)
            print(f"== {name}: status {status}\n{output}", flush=True)
            spent = 1000 * (time.monotonic() - began)
            rows.append(results, "stage", name, ms=spent, status=status, output=output)
            failed += [name] * bool(status)
        if stage == "sweep" and os.environ.get(rows.COMMIT):
            # It rewrites the tile tables, and there is no git to notice.
            os.environ[rows.COMMIT] = f"{rows.revision()[0]}-dirty"
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, help="by default benchmarks/results/CARD.jsonl")
    parser.add_argument("--seconds", type=float, default=570, help="for all stages together")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--cases", nargs="+", help="of the benchmarks; by default all")
    parser.add_argument("--commit", help="HASH or HASH-dirty, where the tree has no .git")
    arguments = parser.parse_args()
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        sys.exit(f"gpu-check: {sys.executable} lacks {', '.join(missing)}")
    if not torch.cuda.is_available():
        sys.exit("gpu-check: torch sees no GPU")
    if arguments.commit:
        os.environ[rows.COMMIT] = arguments.commit
    if rows.revision()[0] is None:
        print("gpu-check: git names no commit here, so no row will; pass --commit", flush=True)
    arch = ".".join(map(str, torch.cuda.get_device_capability()))
    os.environ.setdefault("TORCH_CUDA_ARCH_LIST", arch)

    path = (arguments.results or rows.default_path()).resolve()
    stages = [stage for stage in STAGES if stage in arguments.stages]
    failed = run_stages(stages, arguments.seconds, path, arguments.cases)
    print(f"gpu-check: added to {path}; failed or out of time: {', '.join(failed) or 'nothing'}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
