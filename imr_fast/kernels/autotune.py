"""The check at first use: test each variant's values, time the right ones, and store the results.

Only comparisons of values and clear timings are stored. A crash, a time-out or a full GPU passes a
variant over in this process alone.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

from imr_fast import startup
from imr_fast.files import write_text
from imr_fast.kernels import check, graphs
from imr_fast.kernels.check import CheckResult
from imr_fast.kernels.registry import Case, Choice, parse_choice

# After this many seconds, only each operation's first candidate still gets a child process. The
# other candidates wait for the next process.
PATIENCE = 15.0
ROUNDS = 7
REPEATS = 8  # in a round on a GPU, so that a launch's latency does not count
CLOSE = 1.05  # a variant within this factor of the best is as good
NOISY = 1.2  # from one variant's best round to its second worst
FORMAT = 2
RAN_ON_FILE = Path(__file__).with_name("ran_on.json")

Entries = Sequence[tuple[Case, Sequence[Choice]]]  # cases, each with its candidates
Times = Mapping[Choice, Sequence[float]]

_log = logging.getLogger("imr_fast")


# The cache on disk has one file for each case, which covers all sizes of batch.


@dataclass
class Record:
    """What is known about one case."""

    case: str
    results: dict[str, CheckResult] = field(default_factory=dict)  # by choice
    winners: dict[str, str] = field(default_factory=dict)  # by the size and the choices timed


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("IMR_FAST_CACHE") or home / "imr_fast")


@functools.cache
def source_hash(*, with_extension: bool) -> str:
    """Hash the kernels' Python source, and optionally the compiled extension."""
    folder = Path(__file__).parent
    paths = list(folder.rglob("*.py"))
    if with_extension:
        paths += folder.parent.glob("_native*")
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:16]


@functools.cache
def software_hash() -> str:
    """Hash all the code that could change a result."""
    try:
        cudnn: object = torch.backends.cudnn.version()
    except RuntimeError:  # another cuDNN on the library path, or a GPU too old for it
        cudnn = "not usable"
    triton = [found.version for found in importlib.metadata.distributions(name="triton")]
    parts = torch.__version__, torch.version.cuda, cudnn, triton, source_hash(with_extension=True)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _describe(case: Case) -> str:
    dtype = str(case.dtype).removeprefix("torch.")
    place = case.gpu.name if case.gpu else "CPU"
    return f"{case.operation.name} {list(case.sizes)}, {dtype}, {place}"


def _path(case: Case) -> Path:
    key = repr((_describe(case), case.gpu, check.torch_settings()))
    name = f"{software_hash()}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    return cache_folder() / name


def _stored_paths() -> list[Path]:
    return sorted(cache_folder().glob(f"{software_hash()}-*.json"))


def _read(path: Path) -> Record | None:
    # A missing or damaged file is made again.
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        stored = json.loads(path.read_bytes())
        if stored["format"] == FORMAT:
            results = {name: CheckResult(**found) for name, found in stored["results"].items()}
            return Record(stored["case"], results, dict(stored["winners"]))
    return None


def _write(path: Path, record: Record) -> None:
    with contextlib.suppress(OSError):  # a read-only cache only costs time
        write_text(path, json.dumps({"format": FORMAT, **dataclasses.asdict(record)}))


def _store(case: Case, record: Record) -> None:
    """Add a record's conclusive results to those that other processes have stored."""
    stored = _read(_path(case)) or Record(record.case)
    stored.results |= {name: r for name, r in record.results.items() if r.is_conclusive}
    stored.winners |= record.winners
    _write(_path(case), stored)


def stored_records() -> list[Record]:
    """Read all the records that hold for this software."""
    return sorted(filter(None, map(_read, _stored_paths())), key=lambda record: record.case)


# A variant that has run on an architecture, as its source now stands, needs no child process.


def _mark(case: Case, choice: Choice) -> str:
    assert case.gpu is not None
    source = source_hash(with_extension=choice.variant.backend == "native")
    return f"{source} sm_{case.gpu.capability} {case.operation.name}={choice}"


def needs_child(case: Case, choice: Choice) -> bool:
    """Tell whether a choice could crash the process, as far as anyone knows."""
    if case.gpu is None or choice.variant.backend == "reference":
        return False
    return _mark(case, choice) not in json.loads(RAN_ON_FILE.read_bytes())["marks"]


def mark_as_run(passed: Iterable[tuple[Case, Choice]]) -> None:
    """Add choices that passed on a GPU to `ran_on.json`, and drop the marks of older source."""
    current = source_hash(with_extension=False), source_hash(with_extension=True)
    earlier = json.loads(RAN_ON_FILE.read_bytes())["marks"]
    marks = {mark for mark in earlier if mark.startswith(current)}
    marks |= {_mark(case, choice) for case, choice in passed}
    write_text(RAN_ON_FILE, json.dumps({"format": 1, "marks": sorted(marks)}, indent=2) + "\n")


# Timing


def _seconds(device: torch.device, work: Callable[[], object]) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        work()
        return time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _timer(case: Case, choice: Choice, batch: int) -> Callable[[], float]:
    """Build a choice, and return a function that times one round of it."""
    trial = case.operation.trial(choice, check.Scratch(case, case.dtype, check.copies_for(batch)))
    on_gpu = case.device.type == "cuda"
    repeats = REPEATS if on_gpu else 1

    def launches() -> None:
        for _ in range(repeats):
            trial.run()

    launches()  # compiles, and lets a loop capture its own graph
    if not (on_gpu and trial.replayable):
        return lambda: _seconds(case.device, launches) / repeats
    # A graph holds only addresses, so the trial's tensors must live as long as it does.
    kept = graphs.capture(launches), trial
    kept[0].replay()
    return lambda: _seconds(case.device, kept[0].replay) / repeats


def measure(case: Case, choices: Sequence[Choice], batch: int) -> Times:
    """Return each choice's seconds for one run, in each round.

    The choices take turns, so that a busy spell of the device slows all alike.
    """
    with check.undisturbed(case.device):
        timers = [_timer(case, choice, batch) for choice in choices]
        rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
    return dict(zip(choices, zip(*rounds, strict=True), strict=True))


def pick(times: Times) -> tuple[Choice, bool]:
    """Return the fastest choice, and whether the times left no doubt.

    In doubt, the order of `times` decides.
    """
    usual = {choice: sorted(rounds)[:-1] for choice, rounds in times.items()}
    first = next(iter(usual))
    best = min(usual, key=lambda choice: median(usual[choice]))
    if any(usual[choice][-1] > NOISY * usual[choice][0] for choice in (first, best)):
        return first, False
    close = [choice for choice in usual if usual[choice][0] <= CLOSE * usual[best][-1]]
    return close[0], len(close) == 1


# Deciding


@dataclass
class Autotune:
    """The search for one case's fastest right variant."""

    case: Case
    choices: Sequence[Choice]  # in the table's order
    record: Record
    batch: int | None = None  # by default, a typical one
    times: Times = field(default_factory=dict)
    winner: Choice | None = None

    def result(self, choice: Choice) -> CheckResult | None:
        return self.record.results.get(str(choice))

    @property
    def unchecked(self) -> list[Choice]:
        if list(self.choices) == [self.case.operation.reference]:
            return []  # there is nothing to choose
        return [choice for choice in self.choices if self.result(choice) is None]

    @property
    def passed(self) -> list[Choice]:
        """The right choices. The reference is one, even on a device too full to try it."""
        right = {name for name, result in self.record.results.items() if not result.problem}
        return [c for c in self.choices if str(c) in right or c == self.case.operation.reference]

    @property
    def problems(self) -> dict[str, str]:
        """The reasons why choices failed, by "operation=variant"."""
        found = {}
        for choice in self.choices:
            result = self.result(choice)
            if choice not in self.passed and result and result.problem:
                found[f"{self.case.operation.name}={choice.variant.name}"] = result.problem
        return found

    @property
    def _timing_key(self) -> str:
        return " ".join([self.case.size, *map(str, self.passed)])

    @property
    def is_untimed(self) -> bool:
        return len(self.passed) > 1 and self._timing_key not in self.record.winners

    def check(self, choice: Choice, run: Callable[[Case, Choice, int], CheckResult]) -> CheckResult:
        """Check one choice with `check_here` or `check_in_child`, and note the result."""
        # No kernel is compiled for the size of its batch, so a large one stands for all.
        batch = self.batch or dataclasses.replace(self.case, size="many").typical_batch
        result = run(self.case, choice, batch)
        self.record.results[str(choice)] = result
        return result

    def time(self) -> None:
        """Time the right choices, and take the fastest."""
        try:
            self.times = measure(self.case, self.passed, self.batch or self.case.typical_batch)
        except RuntimeError:  # a full GPU, or a failed capture: the table's order decides
            return
        self.winner, is_certain = pick(self.times)
        if is_certain:
            self.record.winners[self._timing_key] = str(self.winner)

    def conclude(self) -> None:
        """Without new times, take the stored winner, or else the first right choice."""
        if self.winner is None and self.passed:
            stored = self.record.winners.get(self._timing_key)
            self.winner = next((c for c in self.passed if str(c) == stored), self.passed[0])

    def use_checked_tiles(self) -> None:
        """Give each unchecked variant the tiles with which it passed at another size of batch."""
        results = self.record.results
        right = dict(parse_choice(name) for name, result in results.items() if not result.problem)
        self.choices = [
            choice
            if self.result(choice)
            else Choice(choice.variant, right.get(choice.variant.name, choice.tiles))
            for choice in self.choices
        ]


class _Task(NamedTuple):
    rank: int  # among its operation's unchecked choices
    tuning: Autotune
    choice: Choice


def _check_all(tunings: Sequence[Autotune], patience: float) -> None:
    deadline = time.monotonic() + patience
    tasks = [_Task(rank, t, choice) for t in tunings for rank, choice in enumerate(t.unchecked)]
    tasks.sort(key=lambda task: task.rank)
    risky = [task for task in tasks if needs_child(task.tuning.case, task.choice)]
    safe = [task for task in tasks if not needs_child(task.tuning.case, task.choice)]
    gpu_is_locked = threading.Event()

    def is_due(task: _Task) -> bool:
        return task.rank == 0 or not task.tuning.passed or time.monotonic() < deadline

    def try_child(task: _Task) -> bool:
        """Return whether this process must do the task, since no other can open the GPU."""
        if gpu_is_locked.is_set():
            return True
        if is_due(task) and task.tuning.check(task.choice, check.check_in_child).found_gpu_locked:
            gpu_is_locked.set()
            del task.tuning.record.results[str(task.choice)]
            return True
        return False

    pool = ThreadPoolExecutor(check.children_at_once(tunings[0].case.device))
    try:
        children = [(task, pool.submit(try_child, task)) for task in risky]
        for done, task in enumerate(safe, 1):
            task.tuning.check(task.choice, check.check_here)
            startup.report("checking kernels", done, len(tasks))
        for done, (task, child) in enumerate(children, len(safe) + 1):
            if child.result() and is_due(task):
                task.tuning.check(task.choice, check.check_here)
            startup.report("checking kernels", done, len(tasks))
    finally:
        pool.shutdown(cancel_futures=True)


def _run(tunings: Sequence[Autotune], patience: float) -> None:
    """Check and time what the records leave open, and store them."""
    _check_all(tunings, patience)
    for tuning in tunings:
        if tuning.is_untimed:
            tuning.time()
        tuning.conclude()
        if tuning.case.gpu is not None:
            _store(tuning.case, tuning.record)
    if tunings[0].case.device.type == "cuda":
        torch.cuda.empty_cache()


def check_everything(entries: Entries, batch: int | None = None) -> list[Autotune]:
    """Check and time every candidate, whatever is stored and however long it takes."""
    tunings = [Autotune(case, choices, Record(_describe(case)), batch) for case, choices in entries]
    if tunings:
        _run(tunings, math.inf)
    return tunings


_records: dict[Path, Record] = {}  # these also hold the results that are not stored
# A process decides each case once, so that all its later rollouts round alike.
_decided: dict[tuple[object, ...], Autotune] = {}


def has_results() -> bool:
    """Tell whether any variant has been checked, by this process or an earlier one."""
    return any(record.results for record in _records.values()) or bool(_stored_paths())


def _record_of(case: Case) -> Record:
    record = _records.setdefault(_path(case), Record(_describe(case)))
    stored = _read(_path(case))
    if stored is not None:
        record.results |= stored.results
        record.winners |= stored.winners
    return record


def decide(entries: Entries, *, may_run: bool) -> list[Autotune]:
    """Find the winner of each case. Unless it `may_run` checks, only earlier results count."""
    keys = [(_path(case), case.size, *map(str, choices)) for case, choices in entries]
    new = {
        key: Autotune(case, choices, _record_of(case))
        for key, (case, choices) in zip(keys, entries, strict=True)
        if key not in _decided
    }
    waiting = [tuning for tuning in new.values() if tuning.unchecked or tuning.is_untimed]
    if waiting and may_run:
        names = ", ".join(tuning.case.operation.name for tuning in waiting)
        if any(tuning.unchecked for tuning in waiting):
            _log.warning("imr_fast: checking kernels (%s), once and for about a minute", names)
        else:
            _log.warning("imr_fast: timing kernels (%s)", names)
        with startup.counted(waiting[0].case.device):
            _run(waiting, math.inf if startup.is_endless() else PATIENCE)
    for key, tuning in new.items():
        if may_run or not (tuning.unchecked or tuning.is_untimed):
            _decided[key] = tuning
        else:
            tuning.use_checked_tiles()
        tuning.conclude()
    return [_decided.get(key) or new[key] for key in keys]


def forget_timings() -> None:
    """Drop every winner, here and in the cache, and keep the results on values."""
    _decided.clear()
    _records.clear()
    for path in _stored_paths():
        record = _read(path)
        if record is not None:
            _write(path, Record(record.case, record.results))
