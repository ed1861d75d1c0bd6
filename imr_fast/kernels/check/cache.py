"""What the check has found, on disk: a file for each case, at all sizes of batch."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

import torch

from imr_fast.files import write_text
from imr_fast.kernels import cards
from imr_fast.kernels.check import settings
from imr_fast.kernels.check.values import Verdict
from imr_fast.kernels.variants import Case

FORMAT = 1


@dataclass
class Record:
    case: str
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # by choice
    winners: dict[str, str] = field(default_factory=dict)  # by the size and the choices timed


def folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("IMR_FAST_CACHE") or home / "imr_fast")


@functools.cache
def _software() -> str:
    """Changes with any code that could change a verdict."""
    package = Path(__file__).parents[2]
    versions = torch.__version__, torch.version.cuda, cards.cudnn_version()
    digest = hashlib.sha256(repr(versions).encode())
    for distribution in importlib.metadata.distributions(name="triton"):
        digest.update(distribution.version.encode())
    for path in sorted([*package.glob("kernels/**/*.py"), *package.glob("_native*")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def describe(case: Case) -> str:
    dtype, place = str(case.dtype).removeprefix("torch."), case.card.name if case.card else "CPU"
    return f"{case.operation.name} {list(case.sizes)}, {dtype}, {place}"


def key(case: Case) -> str:
    return repr((describe(case), case.card, settings.read()))


def _path(case: Case) -> Path:
    return folder() / f"{_software()}-{hashlib.sha256(key(case).encode()).hexdigest()[:16]}.json"


def _read(path: Path) -> Record | None:
    # A cache can always be made again.
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        stored = json.loads(path.read_bytes())
        if stored["format"] == FORMAT:
            verdicts = {name: Verdict(**found) for name, found in stored["verdicts"].items()}
            return Record(stored["case"], verdicts, dict(stored["winners"]))
    return None


def read(case: Case) -> Record:
    return _read(_path(case)) or Record(describe(case))


def write(case: Case, record: Record) -> None:
    with contextlib.suppress(OSError):
        write_text(_path(case), json.dumps({"format": FORMAT, **dataclasses.asdict(record)}))


def records() -> list[Record]:
    """All that hold for this software."""
    found = filter(None, map(_read, folder().glob(f"{_software()}-*.json")))
    return sorted(found, key=lambda record: record.case)
