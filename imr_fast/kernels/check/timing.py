"""Timing an operation's variants in turns, and picking one by those times."""

import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median

import torch

from imr_fast.kernels import graphs
from imr_fast.kernels.check.scratch import Scratch
from imr_fast.kernels.check.values import copies_for, undisturbed
from imr_fast.kernels.variants import Case, Choice

ROUNDS = 7
REPEATS = 8  # in a round on a GPU, so that a launch's latency does not count
CLOSE = 1.05  # a variant within this factor of the best is as good
NOISY = 1.2  # from one variant's best round to its second worst

Times = Mapping[Choice, Sequence[float]]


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


def _round(case: Case, choice: Choice, batch: int) -> Callable[[], float]:
    trial = case.operation.trial(choice, Scratch(case, case.dtype, copies_for(batch)))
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
    """Seconds for one run, in each round. In turns, a busy spell of the device slows all alike."""
    with undisturbed(case.device):
        rounds = [_round(case, choice, batch) for choice in choices]
        turns = [[timed() for timed in rounds] for _ in range(ROUNDS)]
    return dict(zip(choices, zip(*turns, strict=True), strict=True))


def pick(times: Times) -> tuple[Choice, bool]:
    """The variant to use, and whether the times left no doubt. They come in the table's order."""
    usual = {choice: sorted(rounds)[:-1] for choice, rounds in times.items()}
    first, best = next(iter(usual)), min(usual, key=lambda choice: median(usual[choice]))
    if any(usual[choice][-1] > NOISY * usual[choice][0] for choice in (first, best)):
        return first, False
    close = [choice for choice in usual if usual[choice][0] <= CLOSE * usual[best][-1]]
    return close[0], len(close) == 1
