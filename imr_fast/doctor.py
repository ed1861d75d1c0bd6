"""imr-fast doctor: versions, the device, and each kernel's error and time against the library."""

import importlib.metadata
import platform
import re
from pathlib import Path

import torch

from imr_fast import console
from imr_fast.errors import BackendError
from imr_fast.evaluation.tables import Table
from imr_fast.kernels import backends, first_use, native
from imr_fast.kernels.trials import Workload
from imr_fast.models.base import check_device

_PAPER_SIZES = {
    "EqR Sudoku": ("eqr", (97, 512, 2, 0, 512, 1536, 0)),
    "EqR maze": ("eqr", (916, 128, 1, 8, 128, 512, 1)),
    "DT 24×24": ("dt", (128, 24, 24)),
}


def machine() -> dict[str, str]:
    facts = {"python": platform.python_version()}
    for package in ("imr_fast", "torch", "triton"):
        found = importlib.metadata.distributions(name=package)
        facts[package] = next((distribution.version for distribution in found), "not installed")
    described = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    model = re.search(r"model name\s*: (.*)", described)
    facts["processor"] = (
        f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"
    )
    facts["GPU"] = torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
    for name, build in (
        ("CPU", lambda: native.cpu_build()[0]),
        ("CUDA", lambda: native.cuda_build() and "built"),
    ):
        try:
            facts[f"{name} kernels"] = build()
        except BackendError as error:
            facts[f"{name} kernels"] = str(error)
    return facts


def _rows(name: str, verdicts: dict[str, first_use.Verdict]) -> list[list[str]]:
    library, best, rows = verdicts["reference"].seconds, first_use.winner(verdicts), []
    for backend, verdict in verdicts.items():
        error = "–" if verdict.error is None else f"{verdict.error:.1e}"
        time = f"{1000 * verdict.seconds:.1f}" if verdict.seconds else "–"
        ratio = f"{library / verdict.seconds:.2f}×" if library and verdict.seconds else "–"
        rows.append(
            [name, backend, error, time, ratio, verdict.problem or "fastest" * (backend == best)]
        )
    return rows


def doctor(device: str = "auto", batch: int | None = None) -> int:
    """Check every kernel at the paper's sizes against the reference, and time it.

    Args:
        device: auto, cpu or cuda.
        batch: Examples in each trial; by default 2 on a CPU and 64 on a GPU.
    """
    place = check_device(device)
    console.say(*(f"{name}: {value}" for name, value in machine().items()), "")
    on_gpu = place.type == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    rows, reasons, failed = [], [], False
    for name, (family, sizes) in _PAPER_SIZES.items():
        able = []
        for backend in backends.CANDIDATES.get((family, place.type), []):
            if reason := backends.obstacle(family, backend, place, dtype):
                reasons.append(f"{name} falls back from {backend}: {reason}")
            else:
                able.append(backend)
        # On a CPU, EqR's steps with gradient are the library's anyway.
        for gradient in (False, True) if on_gpu or family == "dt" else (False,):
            workload = Workload(
                family, sizes, batch or (64 if on_gpu else 2), dtype, place, gradient
            )
            verdicts = first_use.check(workload, able)
            rows += _rows(name + ", with gradient" * gradient, verdicts)
            failed |= any(verdict.problem for verdict in verdicts.values())
    header = ["workload", "backend", "error", "ms", "speed", ""]
    console.show(
        Table(f"Relative error against float64, and time, in {dtype} on {place}", header, rows)
    )
    console.say(*reasons)
    if stored := first_use.cached():
        rows = [row for name, verdicts in stored.items() for row in _rows(name, verdicts)]
        console.show(Table(f'What "auto" has stored in {first_use.cache_folder()}', header, rows))
    return int(failed)
