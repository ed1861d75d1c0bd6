"""Judging a variant in a process of its own, where a fault or a hang costs the caller nothing."""

import dataclasses
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from imr_fast.files import write_text
from imr_fast.kernels.check import settings, values
from imr_fast.kernels.check.values import Verdict
from imr_fast.kernels.variants import Case, Choice

SECONDS = 40.0
BYTES_EACH = 4 * 2**30  # a context, and the scratch tensors of a large case
# Not multiprocessing, whose children would run the user's script again.
_PROGRAM = f"from {__name__} import main; main()"
_VERDICT = "verdict.json"
_STOPPED_FROM_OUTSIDE = (-signal.SIGINT, -signal.SIGTERM)


def at_once(device: torch.device) -> int:
    """How many children the processors and the device's memory have room for."""
    processors = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    memory = torch.cuda.mem_get_info(device)[0] // BYTES_EACH if device.type == "cuda" else 8
    return max(1, min(8, processors, memory))


def judge(case: Case, choice: Choice, batch: int, seconds: float | None = None) -> Verdict:
    path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    seconds = seconds or SECONDS
    with tempfile.TemporaryDirectory() as folder:  # which also takes any core file away
        try:
            done = subprocess.run(
                [sys.executable, "-c", _PROGRAM],
                input=pickle.dumps((settings.read(), case, choice, batch)),
                capture_output=True,
                timeout=seconds,
                cwd=folder,
                env=os.environ | {"PYTHONPATH": path},
            )
        except subprocess.TimeoutExpired:
            return Verdict(problem=f"did not finish in {seconds:.0f} s", failures=1)
        except OSError as error:
            return values.failure(error, to_blame=False)
        if (written := Path(folder, _VERDICT)).exists():
            return Verdict(**json.loads(written.read_bytes()))
    last = (done.stderr.decode(errors="replace").strip().splitlines() or [""])[-1][:200]
    problem = f"crashed (status {done.returncode}) {last}".strip()
    return Verdict(problem=problem, failures=int(done.returncode not in _STOPPED_FROM_OUTSIDE))


def main() -> None:
    flags, case, choice, batch = pickle.load(sys.stdin.buffer)
    settings.apply(flags)
    verdict = values.judge(case, choice, batch)
    write_text(Path(_VERDICT), json.dumps(dataclasses.asdict(verdict)))
