"""imr-fast doctor: versions, the device, and each operation's variants, checked and timed."""

import importlib.metadata
import platform
import re
from pathlib import Path
from statistics import median

import torch

from imr_fast.cli import console
from imr_fast.errors import BackendError, check_count
from imr_fast.kernels import backends, cards, native
from imr_fast.kernels.check import cache, first_use
from imr_fast.kernels.eqr.whole import UPDATE
from imr_fast.kernels.variants import Case, Choice, size_of
from imr_fast.models.base import working_device
from imr_fast.reports.tables import Table

PAPER_SIZES = {
    "EqR Sudoku": ("eqr", (97, 512, 2, 0, 512, 1536, 0)),
    "EqR maze": ("eqr", (916, 128, 1, 8, 128, 512, 1)),
    "DT": ("dt", (128,)),
    "EqR's head": ("scoring", (81, 512, 11)),
    "Any": ("distances", ()),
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


def _entries(
    family: str, numbers: tuple[int, ...], batch: int, device: torch.device
) -> list[tuple[Case, list[Choice]]]:
    """What "auto" would choose among, in the precision that the commands default to."""
    record, operations = backends.FAMILIES[family]
    sizes, card = record(*numbers), cards.card_of(device)
    wanted = operations(sizes, False) + operations(sizes, True)
    if card is None and family == "eqr":
        wanted = [UPDATE]  # on a CPU, the steps with gradient are the library's anyway
    dtype = torch.float16 if family == "dt" else torch.bfloat16
    if card is None or (card.capability < 80 and family == "eqr"):
        dtype = torch.float32
    entries = []
    for operation in wanted:
        case = Case(operation, sizes, size_of(batch * sizes.positions), dtype, device, card)
        choices = backends.candidates(family, case, "auto" if card else "native")
        entries.append((case, list(dict.fromkeys([*choices, operation.reference]))))
    return entries


def _rows(model: str, contest: first_use.Contest) -> list[list[str]]:
    operation, rows = contest.case.operation, []
    seconds = {choice: median(rounds) for choice, rounds in contest.times.items()}
    library = seconds.get(operation.reference)
    for choice in contest.choices:
        verdict, taken = contest.record.verdicts[str(choice)], seconds.get(choice)
        error = "–" if verdict.error is None else f"{verdict.error:.1e}"
        time = f"{1000 * taken:.3f}" if taken else "–"
        ratio = f"{library / taken:.2f}×" if library and taken else "–"
        note = verdict.problem or "chosen" * (choice == contest.winner)
        names = [model, operation.name, choice.variant.name, choice.variant.backend]
        rows.append([*names, error, time, ratio, note])
    return rows


def _stored_rows(record: cache.Record) -> list[list[str]]:
    rows = []
    for choice, verdict in record.verdicts.items():
        sizes = [rivals.split()[0] for rivals, best in record.winners.items() if best == choice]
        note = f"fastest on {' and '.join(dict.fromkeys(sizes))} rows" if sizes else "right"
        rows.append([record.case, choice, verdict.problem or note])
    return rows


def doctor(device: str = "auto", batch: int | None = None) -> int:
    """Check and time each operation's variants at the paper's sizes, and show the choice.

    Args:
        device: auto, cpu or cuda.
        batch: The examples that the choice is for; by default 2 on a CPU and 768 on a GPU.
    """
    place = working_device(device)
    on_gpu = cards.card_of(place) is not None
    batch = (768 if on_gpu else 2) if batch is None else batch
    check_count("batch", batch, 1)
    console.say(*(f"{name}: {value}" for name, value in machine().items()), "")
    rows, failed = [], False
    for model, (family, sizes) in PAPER_SIZES.items():
        console.say(f"Checking {model}…")
        entries = _entries(family, sizes, batch, place)
        for contest in first_use.afresh(entries, None if on_gpu else batch):
            rows += _rows(model, contest)
            failed |= bool(contest.problems)
    header = ["model", "operation", "variant", "backend", "error", "ms", "speed", ""]
    title = f"Relative error against float64, and time, for a batch of {batch} on {place}"
    console.show(Table(title, header, rows, 3))
    if stored := [row for record in cache.records() for row in _stored_rows(record)]:
        title = f'What "auto" has stored in {cache.folder()}'
        console.show(Table(title, ["case", "variant and tiles", ""], stored, 2))
    return int(failed)
