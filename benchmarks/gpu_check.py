"""Builds the extension, runs every GPU test and benchmark, and writes one results file.

It needs no network, and stops a stage that would take it past its time limit.
"""

import argparse
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NEEDED = ("setuptools", "pybind11", "ninja", "torch", "triton", "safetensors", "tyro", "rich")
NEEDED += ("matplotlib", "yaml", "pytest", "pytest_benchmark", "xdist", "hypothesis")


def run_stage(arguments, seconds, environment):
    began = time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        command = ["timeout", "-s", "INT", "-k", "10", str(max(1, int(seconds))), sys.executable]
        done = subprocess.run(
            [*command, *arguments], cwd=ROOT, env=environment, stdout=log, stderr=log
        )
        log.seek(0)
        output = log.read().replace(str(ROOT), ".")
    print(output[-6000:], flush=True)
    return {
        "status": done.returncode,
        "seconds": time.monotonic() - began,
        "output": output[-6000:],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, help="by default benchmarks/results/GPU-NAME.json")
    parser.add_argument("--seconds", type=float, default=570)
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        sys.exit(f"gpu-check: {sys.executable} lacks {', '.join(missing)}")
    import torch

    if not torch.cuda.is_available():
        sys.exit("gpu-check: torch sees no GPU")
    name = re.sub(r"\W+", "-", torch.cuda.get_device_name()).lower()
    path = arguments.results or ROOT / "benchmarks" / "results" / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    arch = ".".join(map(str, torch.cuda.get_device_capability()))
    environment = {"TORCH_CUDA_ARCH_LIST": arch, **os.environ}

    results = {"format": 1, "stages": {}}
    with tempfile.TemporaryDirectory() as scratch:
        measured = Path(scratch, "benchmarks.json")
        workers = str(min(8, os.cpu_count() or 1))
        stages = {
            "build": ["setup.py", "-q", "build_ext", "--inplace"],
            "tests": ["-m", "pytest", "-q", "-n", workers, "-m", "gpu or kernel", "tests"],
            "doctor": ["-m", "imr_fast.cli", "doctor"],
            "benchmarks": [
                "-m",
                "pytest",
                "-q",
                "-m",
                "gpu",
                "benchmarks",
                f"--results={measured}",
            ],
        }
        for stage, command in stages.items():
            results["stages"][stage] = run_stage(command, deadline - time.monotonic(), environment)
            if measured.exists():
                results |= json.loads(measured.read_text())
            path.write_text(json.dumps(results, indent=1) + "\n")
    failed = [stage for stage, result in results["stages"].items() if result["status"]]
    print(f"gpu-check: wrote {path}; failed or ran out of time: {', '.join(failed) or 'nothing'}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
