"""Builds, checks and times everything that runs on a GPU, in one run of under ten minutes.

It needs no network. Each result is added to a results file as it comes, the most telling first, and
a page of Markdown beside that file sums them up.
"""

import argparse
import contextlib
import importlib.util
import os
import re
import shlex
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import rows, tables
from benchmarks.processes import OUTPUT_KEPT, Process

NEEDED = (
    *("setuptools", "pybind11", "ninja", "triton", "safetensors", "tyro", "rich", "matplotlib"),
    *("yaml", "filelock", "pytest", "pytest_benchmark", "xdist", "hypothesis"),
)
# In their order, with their shares of the time. What a stage leaves goes to those after it.
STAGES = {
    "build": 6,
    "compile": 14,
    "benchmarks": 18,
    "checks": 9,
    "commands": 7,
    "doctor": 3,
    "sweep": 2,  # last, since it changes the tiles that the other stages measure
}
IDLE_BYTES = 1e9  # of the card's memory, for a process that waits for its turn
LEAST_SECONDS_FOR_A_CASE = 45
POLL_SECONDS = 0.05
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]


def in_order_of_need(cases, results):
    """Put first the cases that this commit has timed least, so that another run adds the rest."""
    timed = [
        row["case"]
        for row in rows.of_this_commit(results)
        if row["path"] == "auto" and "ratio" in row
    ]
    return sorted(cases, key=timed.count)


def readme_commands():
    """Return the arguments of the README's commands, but for `doctor`, which is a stage."""
    text = (rows.ROOT / "README.md").read_text(encoding="utf-8")
    lines = re.findall(r"^imr-fast (?!doctor)(.+)$", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


class Check:
    """One run. Each stage is a method that takes its deadline on the monotonic clock."""

    def __init__(self, results, cases, *, dry_run=False):
        self.results = results
        self.cases = in_order_of_need(cases, results)
        self.dry_run = dry_run
        self.failed = []  # the names of the processes that failed or ran out of time
        self._prepared = {}  # by case, the process that has compiled it and waits
        self._cores = sorted(os.sched_getaffinity(0))
        self._flags = ["--dry-run"] if dry_run else []
        self._cleanup = contextlib.ExitStack()

    @property
    def page(self):
        return self.results.with_suffix(".md")

    def run(self, stages, seconds):
        """Run the stages within `seconds` in all."""
        end = time.monotonic() + seconds
        with self._cleanup:
            for place, stage in enumerate(stages):
                share = STAGES[stage] / sum(STAGES[later] for later in stages[place:])
                now = time.monotonic()
                getattr(self, stage)(now + share * (end - now))

    def build(self, deadline):
        """Build the extension in place. A dry run builds a quick copy, and throws it away."""
        arguments = ["setup.py", "-q", "build_ext"]
        if self.dry_run:
            scratch = self._scratch()
            arguments += [f"--build-lib={scratch}", f"--build-temp={scratch}"]
            process = self._start(arguments, variables={"IMR_FAST_CUDA": "0", "CXXFLAGS": "-O0"})
        else:
            process = self._start([*arguments, "--inplace"])
        self._finish("build", process, deadline)

    def compile(self, deadline):
        """Compile the cases and check their kernels, in as many processes as the machine holds."""
        waiting = list(self.cases)
        compiling = {}
        while (waiting or compiling) and time.monotonic() < deadline:
            for case, process in list(compiling.items()):
                if process.has_ended():
                    self._finish(f"compile {case}", compiling.pop(case), deadline, counts=False)
                elif process.is_ready():
                    self._record(f"compile {case}", process, status=0)
                    self._prepared[case] = compiling.pop(case)
            for case in list(waiting):
                if self._has_room(case, compiling):
                    waiting.remove(case)
                    compiling[case] = self._start_case(case, "--prepare-on", *self._cores_for(case))
            if not compiling:
                break
            time.sleep(POLL_SECONDS)
        for case, process in compiling.items():
            self._finish(f"compile {case}", process, deadline, counts=False)

    def benchmarks(self, deadline):
        """Time each case alone. One that is not compiled yet comes last, in a new process."""
        queue = sorted(self.cases, key=lambda case: case not in self._prepared)
        for place, case in enumerate(queue):
            now = time.monotonic()
            twice_its_share = 2 * (deadline - now) / (len(queue) - place)
            limit = now + max(twice_its_share, LEAST_SECONDS_FOR_A_CASE)
            process = self._prepared.pop(case, None) or self._start_case(case)
            process.release()
            self._finish(case, process, min(limit, deadline))

    def checks(self, deadline):
        """Run, side by side, all that gives right or wrong and not a time."""
        trial = ["-m", "benchmarks.gpu_trials", f"--results={self.results}", *self._flags]
        memory = ["benchmarks/test_memory.py", "-m", "gpu", f"--rows={self.results}"]
        # A GPU runs the tests marked `kernel` in seconds, and Triton's interpreter in minutes.
        tests = ["-m", "gpu", "tests/kernels"]
        if not self.dry_run:
            tests = ["-n", str(min(8, len(self._cores))), "-m", "gpu or kernel", "tests"]
        running = {
            "precision": self._start([*trial, "precision"]),
            "nccl": self._start([*trial, "nccl"]),
            "memory": self._start([*PYTEST, *memory]),
            "tests": self._start([*PYTEST, *tests]),
        }
        while running:
            time.sleep(POLL_SECONDS)
            for name, process in list(running.items()):
                if process.has_ended() or time.monotonic() > deadline:
                    self._finish(name, running.pop(name), deadline)

    def commands(self, deadline):
        """Time the README's commands as a new user meets them, each with empty caches."""
        for arguments in readme_commands():
            if self.dry_run and arguments[0] == "train":
                arguments += ["--steps=2", "--test-examples=4", "--test-depth=4"]
            scratch = self._scratch()
            caches = ("IMR_FAST_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
            variables = {name: str(scratch / name) for name in caches}
            command = ["-m", "imr_fast.cli", *arguments]
            process = self._start(command, folder=scratch, variables=variables)
            self._finish(shlex.join(["imr-fast", *arguments]), process, deadline, case="command")

    def doctor(self, deadline):
        """Check and time every variant, also those that no case has chosen."""
        self._finish("doctor", self._start(["-m", "imr_fast.cli", "doctor"]), deadline)

    def sweep(self, deadline):
        """Search for faster tiles for the time that is left."""
        seconds = max(1, int(0.8 * (deadline - time.monotonic())))
        arguments = ["-m", "benchmarks.sweep", f"--seconds={seconds}", *self._flags]
        self._finish("sweep", self._start(arguments), deadline)

    def _has_room(self, case, compiling):
        """Say whether a core, and enough of the card's memory, are free to compile `case`."""
        from benchmarks.gpu_cases import bytes_to_compile  # needs what `main` checks for

        if len(compiling) >= len(self._cores):
            return False
        if self.dry_run:
            return True
        memory = torch.cuda.get_device_properties(0).total_memory
        needed = sum(bytes_to_compile(name, memory) for name in (case, *compiling))
        return needed + IDLE_BYTES * len(self._prepared) <= 0.9 * memory

    def _cores_for(self, case):
        """Give a case two cores, since its compilers start a process on each that they see."""
        first = self.cases.index(case)
        return [str(self._cores[place % len(self._cores)]) for place in (first, first + 1)]

    def _start_case(self, case, *flags):
        results = f"--results={self.results}"
        return self._start(["-m", "benchmarks.gpu", case, results, *self._flags, *flags])

    def _start(self, arguments, **options):
        process = Process(arguments, **options)
        self._cleanup.callback(process.kill)
        return process

    def _scratch(self):
        return Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))

    def _finish(self, name, process, deadline, *, case="stage", counts=True):
        """Wait for a process, and record how it ended. `counts` is false if it gets another try."""
        status = process.finish(deadline)
        self._record(name, process, status, case)
        if status and counts:
            self.failed.append(name)

    def _record(self, name, process, status, case="stage"):
        output = process.output()[-OUTPUT_KEPT:]
        milliseconds = 1000 * (time.monotonic() - process.began)
        print(f"== {name}: status {status}\n{output}", flush=True)
        rows.append(self.results, case, name, ms=milliseconds, status=status, output=output)
        self.page.write_text(tables.page(rows.of_this_commit(self.results)), encoding="utf-8")


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, help="by default benchmarks/results/CARD.jsonl")
    parser.add_argument("--seconds", type=float, default=570, help="for all stages together")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--cases", nargs="+", help="of the benchmarks; by default all")
    parser.add_argument("--commit", help="HASH or HASH-dirty, where the tree has no .git")
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes on the CPU")
    arguments = parser.parse_args(words)

    missing = [name for name in NEEDED if importlib.util.find_spec(name) is None]
    if missing:
        parser.error(f"{sys.executable} lacks {', '.join(missing)}")
    from benchmarks.gpu_jobs import CASES

    unknown = [name for name in arguments.cases or () if name not in CASES]
    if unknown:
        parser.error(f"no case {unknown[0]!r}; there are {', '.join(CASES)}")
    if arguments.dry_run:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        results = arguments.results or rows.ROOT / "build" / "dry-run.jsonl"
    elif torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", f"{major}.{minor}")
        results = arguments.results or rows.default_path()
    else:
        parser.error("torch sees no GPU; --dry-run tries every stage on the CPU")
    if arguments.commit:
        os.environ[rows.COMMIT] = arguments.commit
    if rows.revision()[0] is None:
        print("gpu-check: git names no commit here, so no row will; pass --commit", flush=True)

    check = Check(results.resolve(), arguments.cases or list(CASES), dry_run=arguments.dry_run)
    check.run([stage for stage in STAGES if stage in arguments.stages], arguments.seconds)
    print(f"gpu-check: failed or out of time: {', '.join(check.failed) or 'nothing'}")
    print(f"gpu-check: the results are in {check.results}; please send us {check.page}")
    return int(bool(check.failed))


if __name__ == "__main__":
    sys.exit(main())
