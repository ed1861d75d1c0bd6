"""The run folder."""

import json
import shutil
from pathlib import Path
from typing import Any

from imr_fast.checkpoints import own
from imr_fast.errors import InputError
from imr_fast.files import PARTIAL, unused_folder, write_text
from imr_fast.training.resolve import SETTINGS_FILE, read_settings, to_yaml
from imr_fast.training.settings import Settings
from imr_fast.training.setup import Stored

LAST, BEST, METRICS, EVALUATION = "last.safetensors", "best.safetensors", "metrics.jsonl", "eval"
_CONTENT = (LAST, BEST, METRICS, SETTINGS_FILE, EVALUATION, "tensorboard")


def read_run(out: str | None) -> tuple[dict[str, Any], Stored | None]:
    """The settings of a run that is to be resumed, and its checkpoint if it had saved one."""
    if out is None:
        raise InputError("resume needs the run's folder (--out)")
    if Path(out, LAST).exists():
        sections, header = own.read(Path(out, LAST))
        if "run" not in header or "slots" not in sections:
            raise InputError(f"{Path(out, LAST)}: holds a model, but no training state")
        return header["run"]["settings"], (sections, header)
    if Path(out, SETTINGS_FILE).exists():
        return read_settings(Path(out, SETTINGS_FILE)), None
    raise InputError(f"{out}: holds no run to resume")


def check_free(settings: Settings) -> None:
    if settings.out is None or settings.resume or settings.overwrite:
        return
    if any(Path(settings.out, name).exists() for name in _CONTENT):
        raise InputError(
            f"{settings.out}: already holds a run; pass --resume or --overwrite, "
            "or choose another folder"
        )


def prepare(settings: Settings, step: int) -> Path:
    """Make the folder ready for a run that goes on from `step`."""
    folder = unused_folder(settings.preset) if settings.out is None else Path(settings.out)
    folder.mkdir(parents=True, exist_ok=True)
    stale = list(folder.glob(f".*{PARTIAL}"))
    for path in stale + [folder / name for name in _CONTENT if settings.overwrite]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    write_text(folder / SETTINGS_FILE, to_yaml(settings))
    lines = (folder / METRICS).read_text().splitlines() if (folder / METRICS).exists() else []
    write_text(folder / METRICS, "".join(f"{line}\n" for line in lines if _is_before(line, step)))
    return folder


def _is_before(line: str, step: int) -> bool:
    """Lines from after the checkpoint will be written again, and a torn one is dropped."""
    try:
        return json.loads(line)["step"] <= step
    except (ValueError, KeyError, TypeError):
        return False
