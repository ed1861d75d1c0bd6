"""imr-fast doctor: versions, the device, and each operation's variants, checked and timed."""

import importlib.metadata
import platform
import re
from pathlib import Path
from statistics import median

import torch

from imr_fast.cli import console
from imr_fast.core.tensors import working_device
from imr_fast.errors import BackendError, check_count
from imr_fast.kernels import autotune, native, registry, select
from imr_fast.kernels.check import CheckResult
from imr_fast.kernels.eqr.loops import UPDATE
from imr_fast.kernels.registry import Case, Operation, size_of
from imr_fast.reports.tables import Table

PAPER_SIZES = {  # a key of select.FAMILIES, and the fields of its record of sizes
    "EqR Sudoku": ("eqr", (97, 512, 2, 0, 512, 1536, 0)),
    "EqR maze": ("eqr", (916, 128, 1, 8, 128, 512, 1)),
    "DT": ("dt", (128,)),
    "EqR's head": ("scoring", (81, 512, 11)),
    "All models": ("distances", ()),
}


def machine() -> dict[str, str]:
    """Describe the software, the processor, the GPU and the compiled kernels."""
    facts = {"python": platform.python_version()}
    for package in ("imr_fast", "torch", "triton"):
        found = importlib.metadata.distributions(name=package)
        facts[package] = next((distribution.version for distribution in found), "not installed")
    described = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    model = re.search(r"model name\s*: (.*)", described)
    processor = model[1] if model else platform.machine()
    facts["processor"] = f"{processor}, {torch.get_num_threads()} threads"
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


def _dtypes(family: str, gpu: registry.Gpu | None) -> list[torch.dtype]:
    """List the dtypes that the commands use by default, in evaluation or in training."""
    if gpu is None:
        return [torch.float32]
    if family == "dt":
        return [torch.float16]
    return [torch.float16, torch.bfloat16 if gpu.capability >= 80 else torch.float32]


def _operations(family: str, numbers: tuple[int, ...], device: torch.device) -> list[Operation]:
    kind = select.FAMILIES[family]
    assert kind.operations is not None
    if family == "eqr" and registry.gpu_of(device) is None:
        return [UPDATE]  # on a CPU, the steps with gradient are the library's anyway
    if kind.triton_only:
        reason = select.obstacle(family, "triton", device, torch.float32)
        if reason:
            console.say(f"Its Triton kernels are not checked here: {reason}")
            return []
    sizes = kind.sizes(*numbers)
    return kind.operations(sizes, gradient=False) + kind.operations(sizes, gradient=True)


def _entries(
    family: str, numbers: tuple[int, ...], batch: int, device: torch.device
) -> autotune.Entries:
    """List what "auto" would choose among, and the reference."""
    sizes = select.FAMILIES[family].sizes(*numbers)
    gpu = registry.gpu_of(device)
    entries = []
    for operation in _operations(family, numbers, device):
        for dtype in _dtypes(family, gpu):
            case = Case(operation, sizes, size_of(batch * sizes.positions), dtype, device, gpu)
            choices = select.candidates(family, case, "auto" if gpu else "native")
            entries.append((case, list(dict.fromkeys([*choices, operation.reference]))))
    return entries


def _rows(model: str, tuning: autotune.Autotune) -> list[list[str]]:
    case = tuning.case
    if case.gpu is not None:
        model += ", " + str(case.dtype).removeprefix("torch.")
    seconds = {choice: median(rounds) for choice, rounds in tuning.times.items()}
    library = seconds.get(case.operation.reference)
    rows = []
    for choice in tuning.choices:
        result = tuning.result(choice) or CheckResult()
        taken = seconds.get(choice)
        error = "–" if result.error is None else f"{result.error:.1e}"
        time = f"{1000 * taken:.3f}" if taken else "–"
        ratio = f"{library / taken:.2f}×" if library and taken else "–"
        note = result.problem or ("chosen" if choice == tuning.winner else "")
        names = [model, case.operation.name, choice.variant.name, choice.variant.backend]
        rows.append([*names, error, time, ratio, note])
    return rows


def _stored_rows(record: autotune.Record) -> list[list[str]]:
    rows = []
    for choice, result in record.results.items():
        sizes = [rivals.split()[0] for rivals, best in record.winners.items() if best == choice]
        note = f"fastest on {' and '.join(dict.fromkeys(sizes))} rows" if sizes else "right"
        rows.append([record.case, choice, result.problem or note])
    return rows


def doctor(device: str = "auto", batch: int | None = None) -> int:
    """Check and time each operation's variants at the paper's sizes, and show the choice.

    Args:
        device: auto, cpu or cuda.
        batch: The examples that the choice is for; by default 2 on a CPU and 768 on a GPU.
    """
    place = working_device(device)
    on_gpu = registry.gpu_of(place) is not None
    if batch is None:
        batch = 768 if on_gpu else 2
    check_count("batch", batch, 1)
    console.say(*(f"{name}: {value}" for name, value in machine().items()), "")
    rows = []
    failed = False
    for model, (family, sizes) in PAPER_SIZES.items():
        console.say(f"Checking {model}…")
        entries = _entries(family, sizes, batch, place)
        for tuning in autotune.check_everything(entries, None if on_gpu else batch):
            rows += _rows(model, tuning)
            failed |= bool(tuning.problems)
    header = ["model", "operation", "variant", "backend", "error", "ms", "speed", ""]
    title = f"Relative error against float64, and time, for a batch of {batch} on {place}"
    console.show(Table(title, header, rows, keys=3))
    stored = [row for record in autotune.stored_records() for row in _stored_rows(record)]
    if stored:
        title = f'What "auto" has stored in {autotune.cache_folder()}'
        console.show(Table(title, ["case", "variant and tiles", ""], stored, keys=2))
    return int(failed)
