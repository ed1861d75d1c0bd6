"""The output folder of an evaluation, and what an interrupted one leaves there."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any

import torch

from imr_fast import distributed
from imr_fast.errors import InputError
from imr_fast.evaluation.options import Options
from imr_fast.evaluation.results import Results
from imr_fast.files import begins_with, check_format, read_json, refuse_to_replace, write_text
from imr_fast.reports import ownership

FORMAT = 2  # 1 knew no reruns, backends, TF32, or curves but the accuracy
SECONDS_BETWEEN_SAVES = 10.0
_BEFORE_THEY_EXISTED: dict[str, Any] = {
    "burn_in": 0,
    "metric_names": [],
    "group_names": [],
    "lyapunov": False,
    "vote": False,
}
_PRECISIONS = ("float32", "bfloat16", "float16", "float64")


def stored_dtype(folder: Path) -> torch.dtype | None:
    """The precision of the evaluation that `folder` holds, finished or not."""
    for path in [*_progress_files(folder), *ownership.written_in(folder, ["report.json"])]:
        if (name := read_json(path).get("precision")) in _PRECISIONS:
            return getattr(torch, name)
    return None


def _progress_files(folder: Path) -> list[Path]:
    return sorted(filter(_is_progress, folder.glob("progress-*.json")))


def _is_progress(path: Path) -> bool:
    return path.stem.removeprefix("progress-").isdigit() and begins_with(path, b'{"format": ')


class Progress:
    """Each process keeps its finished examples in a file of its own."""

    def __init__(self, folder: Path, identity: dict[str, Any], overwrites: bool) -> None:
        self._folder, self._identity, self._overwrites = folder, identity, overwrites
        self._path = folder / f"progress-{distributed.rank()}.json"
        self._next_save = time.monotonic() + SECONDS_BETWEEN_SAVES

    def _files(self) -> list[Path]:
        return _progress_files(self._folder)

    def _difference(self, stored: dict[str, Any]) -> str | None:
        stored = _BEFORE_THEY_EXISTED | {"task": self._identity["task"]} | stored
        return next((k for k, value in self._identity.items() if stored.get(k) != value), None)

    def _check_same(self, path: Path, stored: dict[str, Any]) -> None:
        if differing := self._difference(stored):
            raise InputError(
                f"{path}: belongs to an evaluation with another {differing}; "
                "choose another output folder, or pass --overwrite"
            )

    def _replaces(self, path: Path) -> bool:
        """Whether it is from this very evaluation, begun with --overwrite."""
        with contextlib.suppress(InputError):
            stored = read_json(path)
            return bool(stored.get("overwrites")) and not self._difference(stored)
        return False

    def take_over(self, options: Options) -> Results:
        """Gather what earlier processes finished into the first one's file."""
        ownership.check_replaceable(self._folder, ownership.REPORT)
        refuse_to_replace([self._path], _is_progress)
        report, replacing = (
            self._folder / "report.json",
            list(filter(self._replaces, self._files())),
        )
        self._overwrites |= bool(replacing)
        if report.exists() and not self._overwrites:
            self._check_same(report, read_json(report))
        if options.resume and not self._files() and not report.exists():
            raise InputError(f"{self._folder}: holds no evaluation to resume")
        results = Results()
        for path in replacing if self._overwrites else self._files():
            stored = read_json(path)
            check_format(stored.get("format"), FORMAT, path)
            self._check_same(path, stored)
            try:
                found = Results.from_json(stored)
            except (LookupError, TypeError, ValueError) as error:
                raise InputError(f"{path}: is damaged ({error}); delete it") from error
            # An overlap means that an earlier start merged this file, and died before deleting it.
            if {row.example for row in results.rows}.isdisjoint(row.example for row in found.rows):
                results.merge(found)
        self.save(results)
        for path in set(self._files()) - {self._path}:
            path.unlink()
        return results

    def save(self, results: Results) -> None:
        began = time.monotonic()
        write_text(
            self._path,
            json.dumps(
                {
                    "format": FORMAT,
                    "overwrites": self._overwrites,
                    **self._identity,
                    **results.to_json(),
                }
            ),
        )
        now = time.monotonic()
        self._next_save = now + max(SECONDS_BETWEEN_SAVES, 50 * (now - began))

    def save_if_due(self, results: Results) -> None:
        if time.monotonic() >= self._next_save:
            self.save(results)

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)
