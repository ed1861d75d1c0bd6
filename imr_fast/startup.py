"""Work that is done once, such as checking kernels and capturing graphs.

A caller announces its `job`, so that a small one can skip such work. The time that it takes is
`counted` apart, to keep it out of the rates.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

Listener = Callable[[str, int, int], None]  # what is being done, how much of it, and out of what


@dataclass(eq=False)
class _Job:
    examples: float
    depth: int
    batch: int
    seconds: float = 0.0  # the largest estimate so far


_jobs: list[_Job] = []  # those under way, the outermost first
_earlier_job_seconds = 0.0  # the estimates of all that have ended
_seconds = 0.0
_nesting = 0
_listeners: list[Listener] = []


@contextlib.contextmanager
def job(*, examples: float, depth: int, batch: int = 1024) -> Iterator[None]:
    """Announce the size of the work within, so that a small job does not wait for a kernel check.

    Args:
        examples: How many examples it runs. With `math.inf`, every kernel is checked and timed.
        depth: The most recurrent updates that one example takes.
        batch: How many examples run at once.
    """
    global _earlier_job_seconds
    announced = _Job(examples, depth, batch)
    _jobs.append(announced)
    try:
        yield
    finally:
        _jobs.remove(announced)
        if not _jobs:
            _earlier_job_seconds += announced.seconds


def is_endless() -> bool:
    """Tell whether a job of infinite size is under way."""
    return any(math.isinf(each.examples) for each in _jobs)


def estimate_job(*, per_example: float = 0.0, per_batch: float = 0.0) -> float:
    """Estimate the seconds of the job under way, and add those of this process's earlier jobs.

    Args:
        per_example: The seconds of one update for each example, where the batch is large.
        per_batch: The least seconds of one update, however small the batch.

    Returns:
        The estimate. Work that nobody has announced counts as infinite.
    """
    if not _jobs or is_endless():
        return math.inf
    for each in _jobs:
        batches = math.ceil(each.examples / max(1, each.batch))
        update = max(each.examples * per_example, batches * per_batch)
        each.seconds = max(each.seconds, each.depth * update)
    return _earlier_job_seconds + max(each.seconds for each in _jobs)


def seconds() -> float:
    """Return the seconds that this process has `counted` so far."""
    return _seconds


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@contextlib.contextmanager
def counted(device: torch.device) -> Iterator[None]:
    """Count the time of the work within as start-up."""
    global _seconds, _nesting
    began = _now(device)
    _nesting += 1
    try:
        yield
    finally:
        _nesting -= 1
    if not _nesting:
        _seconds += _now(device) - began


def report(what: str, done: int, total: int) -> None:
    """Tell every listener how far some start-up work has come."""
    for listener in _listeners:
        listener(what, done, total)


@contextlib.contextmanager
def heard_by(listener: Listener) -> Iterator[None]:
    """Pass the reports of the work within to `listener`."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
