"""The run folder. Only a run's own files are replaced, each once its successor is there."""

import contextlib
import json
import warnings
from pathlib import Path
from typing import Any

from imr_fast.checkpoints import own
from imr_fast.checkpoints.finding import locate
from imr_fast.errors import InputError
from imr_fast.files import PARTIAL, begins_with, path_of, refuse_to_replace, write_text
from imr_fast.reports import ownership
from imr_fast.training.resolve import SETTINGS_FILE, read_settings, to_yaml
from imr_fast.training.settings import Settings
from imr_fast.training.setup import Stored

LAST, BEST, METRICS, EVALUATION = "last.safetensors", "best.safetensors", "metrics.jsonl", "eval"
_FILES = (LAST, BEST, METRICS, SETTINGS_FILE)
_EVENTS = "tensorboard/events.out.tfevents.*"


def read_run(folder: Path) -> tuple[dict[str, Any], Stored | None]:
    """The settings of a run that is to be resumed, and its checkpoint if it had saved one."""
    if (folder / LAST).exists():
        sections, header = own.read(folder / LAST)
        if "run" not in header or "slots" not in sections:
            raise InputError(f"{folder / LAST}: holds a model, but no training state")
        return header["run"]["settings"], (sections, header)
    if (folder / BEST).exists():
        raise InputError(
            f"{folder}: has no {LAST} to resume from, and starting again would replace {BEST}; "
            f"to go on from that model, pass --init {folder} with another --out"
        )
    if (folder / SETTINGS_FILE).exists():
        return read_settings(folder / SETTINGS_FILE), None
    raise InputError(f"{folder}: holds no run to resume")


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in _FILES)


def _is_ours(path: Path) -> bool:
    if path.suffix == ".safetensors":
        return begins_with(path, b'\\"run\\": {', within=2**24)
    if path.name == METRICS:
        return path.is_file() and (not path.stat().st_size or begins_with(path, b'{"format": '))
    return begins_with(path, b"format: ", within=8)


def check_free(folder: Path, settings: Settings) -> None:
    """Refuse a run that would replace what it must not."""
    held = [folder / name for name in _FILES if (folder / name).exists()]
    reports = ownership.written_in(folder / EVALUATION, ownership.REPORT)
    if settings.resume:
        _earlier_lines(folder / METRICS, 0)
    elif (held or reports) and not settings.overwrite:
        raise InputError(
            f"{folder}: already holds a run; pass --resume or --overwrite, or choose another folder"
        )
    else:
        refuse_to_replace(held, _is_ours)
        if settings.init and any(locate(settings.init).samefile(path) for path in held):
            raise InputError(
                f"{folder}: holds the model that this run starts from, which --overwrite would "
                "replace; choose another folder"
            )
    if settings.evaluate:
        ownership.check_replaceable(folder / EVALUATION, ownership.REPORT)


def _earlier_lines(path: Path, step: int, tell: bool = False) -> str:
    """Lines from after the checkpoint will be written again. Only the last can have been torn."""
    lines, kept = path.read_bytes().splitlines() if path.exists() else [], []
    for number, line in enumerate(lines, 1):
        try:
            kept += [f"{line.decode('utf-8-sig')}\n"] * (json.loads(line)["step"] <= step)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            if not line.strip():
                continue
            if number < len(lines):
                raise InputError(
                    f"{path}, line {number}: is damaged; mend it, or move the file away"
                ) from error
            if tell:
                warnings.warn(f"{path}: its last line is incomplete, and is dropped", stacklevel=2)
    return "".join(kept)


class RunFolder:
    """For the first process. Over an earlier run, `metrics` is a scratch file until `take_over`."""

    def __init__(self, path: Path, settings: Settings, step: int) -> None:
        self.path, self._settings, self.metrics = path, settings, path / METRICS
        for name in _FILES:
            for stale in path.glob(f".{name}.*{PARTIAL}"):
                stale.unlink()
        self._events = list(path.glob(_EVENTS)) if settings.overwrite else []
        if settings.overwrite and any((path / name).exists() for name in (LAST, BEST)):
            self.metrics = path / f".{METRICS}.new{PARTIAL}"
            self.metrics.touch()
            return
        lines = _earlier_lines(self.metrics, step, tell=True) if settings.resume else ""
        write_text(path / SETTINGS_FILE, to_yaml(settings))
        write_text(self.metrics, lines)

    def take_over(self) -> None:
        """Once the new run has a last checkpoint."""
        if self.metrics.name != METRICS:
            write_text(self.path / SETTINGS_FILE, to_yaml(self._settings))
            self.metrics = self.metrics.replace(self.path / METRICS)
        while self._events:
            self._events.pop().unlink(missing_ok=True)

    def drop_earlier_report(self) -> None:
        """Once the model that it describes has been replaced."""
        for path in ownership.written_in(self.path / EVALUATION, ownership.REPORT):
            path.unlink()
        with contextlib.suppress(OSError):
            (self.path / EVALUATION).rmdir()


def named_by(out: str | None, resumes: bool) -> Path | None:
    if resumes and out is None:
        raise InputError("resume needs the run's folder (--out)")
    return None if out is None else path_of(out)
