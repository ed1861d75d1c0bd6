"""What an evaluation has finished so far, and the files from which an interrupted one goes on."""

import contextlib
import dataclasses
import json
import operator
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from imr_fast import distributed, migrate
from imr_fast.core.model import newly_owned_keys
from imr_fast.errors import InputError
from imr_fast.evaluation.job import Job, Options
from imr_fast.files import begins_with, check_format, read_json, refuse_to_replace, write_text
from imr_fast.reports import write
from imr_fast.reports.report import Row

FORMAT = 3  # of a progress file; migrate.py knows the earlier ones
SECONDS_BETWEEN_SAVES = 10.0  # at least. Saving is to take at most a hundredth of the time
SECONDS_TO_SAVE_A_ROW = 2e-5
PRECISIONS = ("float32", "bfloat16", "float16", "float64")

Value = int | float | str | None  # of a group
Key = tuple[str, Value]  # a group's name and value
EVERYONE: Key = ("", None)

# What an example needs of this process.
NOTHING, FIRST_RUN, RERUN = range(3)


def keys_of(row: Row) -> list[Key]:
    """Return the groups whose figures an example counts in."""
    groups = [*row.groups.items(), ("regime", row.regime)]
    return [EVERYONE, *(key for key in groups if key[1] is not None)]


@dataclass
class Results:
    """The finished examples: a row for each, and the sums behind each group's curves.

    Attributes:
        sums: By group, (curves, 3, depth): the sum for the mean readout, that for the last state,
            and what both are to be divided by.
        tf32: Whether any row was computed in TF32, or None where that is not known.
    """

    rows: list[Row] = field(default_factory=list)
    sums: dict[Key, np.ndarray] = field(default_factory=dict)
    backends: set[str] = field(default_factory=set)
    tf32: bool | None = False

    def add_sums(self, keys: Iterable[Key], sums: np.ndarray) -> None:
        for key in keys:
            if key in self.sums:
                self.sums[key] += sums
            else:
                self.sums[key] = sums.astype(np.float64)

    def merge(self, other: "Results") -> None:
        self.rows += other.rows
        self.backends |= other.backends
        if other.rows and not self.tf32 and other.tf32 is not False:
            self.tf32 = other.tf32
        for key, sums in other.sums.items():
            self.add_sums([key], sums)

    def to_json(self) -> dict[str, Any]:
        names = [each.name for each in dataclasses.fields(Row)]
        values_of = operator.attrgetter(*names)  # dataclasses.asdict takes ten times as long
        return {
            "rows": [dict(zip(names, values_of(row), strict=True)) for row in self.rows],
            "sums": [[*key, sums.tolist()] for key, sums in self.sums.items()],
            "backends": sorted(self.backends),
            "tf32": self.tf32,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Results":
        return cls(
            rows=[Row(**row) for row in stored["rows"]],
            sums={(name, value): np.array(sums, float) for name, value, sums in stored["sums"]},
            backends=set(stored["backends"]),
            tf32=stored["tf32"],
        )


def stored_dtype(folder: Path) -> torch.dtype | None:
    """Return the precision of the evaluation that `folder` holds, finished or not."""
    for path in [*_progress_files(folder), *write.written_in(folder, ["report.json"])]:
        name = read_json(path).get("precision")
        if name in PRECISIONS:
            return getattr(torch, name)
    return None


def earlier_defaults(folder: Path, options: Options) -> dict[str, Any]:
    """Return the settings that an earlier release began with, where the caller names no others."""
    names = ["burn_in", "readout", "halt_every"]  # whose defaults have changed
    left_open = [name for name in names if getattr(options, name) == getattr(Options, name)]
    for path in _progress_files(folder):
        with _refusing_damage(path):
            if read_json(path)["format"] != FORMAT:
                stored = _read_progress(path)
                return {name: stored[name] for name in left_open if name in stored}
    return {}


def _read_progress(path: Path) -> dict[str, Any]:
    stored = read_json(path)
    check_format(stored.get("format"), FORMAT, path)
    return migrate.upgrade_progress(stored)


def _progress_files(folder: Path) -> list[Path]:
    return sorted(filter(_is_progress, folder.glob("progress-*.json")))


def _is_progress(path: Path) -> bool:
    return path.stem.removeprefix("progress-").isdigit() and begins_with(path, b'{"format": ')


class Progress:
    """The output folder of an evaluation. Each process keeps its results in a file of its own.

    Args:
        identity: All that decides the results. What the folder holds must agree with it.
    """

    def __init__(self, folder: Path, job: Job, identity: dict[str, Any]) -> None:
        self._folder = folder
        self._model = job.model
        self._identity = identity
        self._overwrites = job.options.overwrite
        self._path = folder / f"progress-{distributed.rank()}.json"
        self._saved_at = time.monotonic()
        self._seconds_to_save = 0.0

    def take_over(self) -> Results:
        """Gather what earlier processes finished into the first one's file, and return it."""
        write.check_replaceable(self._folder, write.REPORT)
        refuse_to_replace([self._path], _is_progress)
        paths = _progress_files(self._folder)
        overwriting = list(filter(self._was_overwriting, paths))
        self._overwrites |= bool(overwriting)
        report = self._folder / "report.json"
        if report.exists() and not self._overwrites:
            self._check_same(report, migrate.upgrade_report(read_json(report)))

        results = Results()
        for path in overwriting if self._overwrites else paths:
            with _refusing_damage(path):
                stored = _read_progress(path)
                self._check_same(path, stored)
                found = Results.from_json(stored)
            # An overlap means that an earlier start merged this file, and died before deleting it.
            if {row.example for row in results.rows}.isdisjoint(row.example for row in found.rows):
                results.merge(found)
        self.save(results)
        for path in set(paths) - {self._path}:
            path.unlink()
        return results

    def save(self, results: Results) -> None:
        began = time.monotonic()
        header = {"format": FORMAT, "overwrites": self._overwrites, **self._identity}
        write_text(self._path, json.dumps(header | results.to_json()))
        self._saved_at = time.monotonic()
        self._seconds_to_save = self._saved_at - began

    def save_if_due(self, results: Results) -> None:
        cost = max(self._seconds_to_save, SECONDS_TO_SAVE_A_ROW * len(results.rows))
        if time.monotonic() - self._saved_at >= max(SECONDS_BETWEEN_SAVES, 100 * cost):
            self.save(results)

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)

    def _was_overwriting(self, path: Path) -> bool:
        """Tell whether the file is from this very evaluation, begun with --overwrite."""
        with contextlib.suppress(InputError), _refusing_damage(path):
            stored = _read_progress(path)
            self._check_same(path, stored)
            return bool(stored.get("overwrites"))
        return False

    def _check_same(self, path: Path, stored: dict[str, Any]) -> None:
        """Refuse another evaluation's file. An older one is not asked for what it never held."""
        for key, ours in self._identity.items():
            theirs = stored.get(key)
            if theirs in (None, ours):
                continue
            if key == "model_sha256" and theirs == self._earlier_hash():
                continue
            name = key.removesuffix("_sha256")
            values = f" ({theirs}, not {ours})" if name == key else ""
            raise InputError(
                f"{path}: belongs to an evaluation with another {name}{values}; "
                "choose another output folder, or pass --overwrite"
            )

    def _earlier_hash(self) -> str:
        model = self._model
        newly_owned = newly_owned_keys(model) if isinstance(model, torch.nn.Module) else ()
        return migrate.earlier_model_hash(model, newly_owned)


@contextlib.contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path}: is damaged ({error}); delete it") from error


class Shard:
    """One process's share of an evaluation's examples, with its results so far.

    Examples that an interrupted run finished are skipped. The rest are dealt out in turn.

    Args:
        is_wanted: For each example of the data, whether it is to be evaluated at all.
        on_progress: Called whenever `done` has grown.

    Attributes:
        needs: For each example, NOTHING, FIRST_RUN or RERUN (in float32).
        regimes_seen: For an example that must run again, the regime that each earlier run found.
        done: The updates that were computed or skipped, out of `total`.
    """

    def __init__(
        self,
        job: Job,
        is_wanted: np.ndarray,
        store: Progress | None,
        on_progress: Callable[[], None],
    ) -> None:
        self.store = store
        self._on_progress = on_progress
        earlier = distributed.on_first(store.take_over if store else Results)
        self.results = earlier if distributed.rank() == 0 else Results()
        remaining = np.setdiff1d(np.flatnonzero(is_wanted), [row.example for row in earlier.rows])
        mine = remaining[distributed.rank() :: distributed.world_size()]
        self.needs = np.full(len(is_wanted), NOTHING, np.int8)
        self.needs[mine] = FIRST_RUN
        self.regimes_seen: dict[int, tuple[int, ...]] = {}
        self._updates_each = job.options.depth * job.options.restarts
        self.done = len(self.results.rows) * self._updates_each
        self.total = self.done + len(mine) * self._updates_each

    def count(self, updates: int) -> None:
        """Note that more updates were computed or skipped."""
        self.done = min(self.total, self.done + updates)
        self._on_progress()

    def run_again(self, examples: np.ndarray, regimes: np.ndarray) -> None:
        """Note that these examples have run, and that their results had to be discarded."""
        self.total += len(examples) * self._updates_each
        for example, regime in zip(examples.tolist(), regimes.tolist(), strict=True):
            self.regimes_seen[example] = (*self.regimes_seen.get(example, ()), regime)

    def finish(self, rows: list[Row], curves: list[tuple[Row, np.ndarray]], tf32: bool) -> None:
        """Keep finished rows. Each of their sums comes with one of the rows that it is over."""
        for row, sums in curves:
            self.results.add_sums(keys_of(row), sums)
        self.results.merge(Results(rows, tf32=tf32))
        self.needs[[row.example for row in rows]] = NOTHING
        if self.store:
            self.store.save_if_due(self.results)

    def save(self) -> None:
        if self.store:
            self.store.save(self.results)
