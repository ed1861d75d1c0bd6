"""Deciding each operation's variant: from the cache where it can, else by checking and timing."""

import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from imr_fast import startup
from imr_fast.kernels.check import cache, child, timing, values
from imr_fast.kernels.check.values import Verdict
from imr_fast.kernels.variants import Case, Choice

# After this long, only each operation's first candidate is still given a child process. With the
# child's own limit, that keeps the check under a minute. The rest wait for the next process.
PATIENCE = 15.0

_log = logging.getLogger("imr_fast")


@dataclass
class Contest:
    case: Case
    choices: Sequence[Choice]  # in the table's order
    record: cache.Record
    batch: int | None = None  # by default, a typical one
    times: timing.Times = field(default_factory=dict)
    winner: Choice | None = None

    def verdict(self, choice: Choice) -> Verdict | None:
        return self.record.verdicts.get(str(choice))

    @property
    def unjudged(self) -> list[Choice]:
        return [c for c in self.choices if not ((found := self.verdict(c)) and found.lasting)]

    @property
    def passed(self) -> list[Choice]:
        """The reference is right by definition, even on a device too full to try it."""
        right = [c for c in self.choices if (found := self.verdict(c)) and not found.problem]
        return [c for c in self.choices if c in right or c == self.case.operation.reference]

    @property
    def problems(self) -> dict[str, str]:
        return {
            f"{self.case.operation.name}={choice.variant.name}": found.problem
            for choice in self.choices
            if choice not in self.passed and (found := self.verdict(choice)) and found.problem
        }

    @property
    def rivals(self) -> str:
        return " ".join([self.case.size, *map(str, self.passed)])

    def judge(self, choice: Choice, judge: Callable[[Case, Choice, int], Verdict]) -> None:
        # No kernel is compiled for the size of its batch, so a large one stands for all.
        batch = self.batch or dataclasses.replace(self.case, size="many").typical_batch
        verdict = judge(self.case, choice, batch)
        if verdict.failures is not None and (earlier := self.verdict(choice)):
            verdict.failures += earlier.failures or 0
        self.record.verdicts[str(choice)] = verdict

    @property
    def untimed(self) -> bool:
        return len(self.passed) > 1 and self.rivals not in self.record.winners

    def time(self) -> None:
        try:
            self.times = timing.measure(
                self.case, self.passed, self.batch or self.case.typical_batch
            )
        except torch.OutOfMemoryError:
            return
        self.winner, certain = timing.pick(self.times)
        if certain:
            self.record.winners[self.rivals] = str(self.winner)

    def conclude(self) -> None:
        stored = [c for c in self.passed if str(c) == self.record.winners.get(self.rivals)]
        self.winner = self.winner or next(iter(stored or self.passed), None)


def _judge_all(contests: Sequence[Contest], patience: float) -> None:
    deadline = time.monotonic() + patience
    tasks = [
        (rank, contest, choice)
        for contest in contests
        for rank, choice in enumerate(contest.unjudged)
    ]
    tasks.sort(key=lambda task: task[0])

    def apart(rank: int, contest: Contest, choice: Choice) -> None:
        if rank == 0 or not contest.passed or time.monotonic() < deadline:
            contest.judge(choice, child.judge)

    new = [task for task in tasks if not task[2].variant.has_run_on(task[1].case.card)]
    judged = itertools.count(1)
    pool = ThreadPoolExecutor(child.at_once(contests[0].case.device))
    try:
        children = [pool.submit(apart, *task) for task in new]
        for _, contest, choice in tasks:
            if choice.variant.has_run_on(contest.case.card):
                contest.judge(choice, values.judge)
                startup.report("checking kernels", next(judged), len(tasks))
        for running in children:
            running.result()
            startup.report("checking kernels", next(judged), len(tasks))
    finally:
        pool.shutdown(cancel_futures=True)


def run(contests: Sequence[Contest], patience: float | None = None) -> None:
    """Check and time what the records leave open, and store them."""
    _judge_all(contests, PATIENCE if patience is None else patience)
    for contest in contests:
        if contest.untimed:
            contest.time()
        contest.conclude()
        if contest.case.card is not None:
            cache.write(contest.case, contest.record)
    if contests[0].case.device.type == "cuda":
        torch.cuda.empty_cache()


def afresh(entries: Sequence[tuple[Case, Sequence[Choice]]], batch: int | None) -> list[Contest]:
    """Check and time everything, whatever is cached and however long it takes."""
    contests = [
        Contest(case, choices, cache.Record(cache.describe(case)), batch)
        for case, choices in entries
    ]
    run(contests, math.inf)
    return contests


# A process decides each case once, so that all its rollouts round alike.
_known: dict[tuple[str, ...], Contest] = {}


def decide(entries: Sequence[tuple[Case, Sequence[Choice]]], may_run: bool) -> list[Contest]:
    """A contest for each case. Unless it `may_run`, only what is cached counts."""
    keys = [(cache.key(case), case.size, *map(str, choices)) for case, choices in entries]
    new = {
        key: Contest(case, choices, cache.read(case))
        for key, (case, choices) in zip(keys, entries, strict=True)
        if key not in _known
    }
    waiting = [contest for contest in new.values() if contest.unjudged or contest.untimed]
    if waiting and may_run:
        names = ", ".join(contest.case.operation.name for contest in waiting)
        if any(contest.unjudged for contest in waiting):
            _log.warning("imr_fast: checking kernels (%s), once and for up to a minute", names)
        else:
            _log.warning("imr_fast: timing kernels (%s)", names)
        with startup.counted(waiting[0].case.device):
            run(waiting)
    for key, contest in new.items():
        contest.conclude()
        if may_run or not contest.unjudged:
            _known[key] = contest
    return [_known.get(key) or new[key] for key in keys]
