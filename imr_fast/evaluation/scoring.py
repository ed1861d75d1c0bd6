"""One window of an evaluation on the device: its updates, both readouts' scores, and observers.

All of it is only queued. The host reads a window's `Readings` later, in one copy. To measure
something new between two updates, add an `Observer`, and a field of `Readings` for its result.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from imr_fast.core.loop import Scores, StateDistances, flags_of
from imr_fast.core.model import Dynamics, info_of
from imr_fast.core.noise import Noise
from imr_fast.core.task import LabelledBatch
from imr_fast.core.tensors import (
    State,
    accumulate_dtype,
    by_example,
    finite_logits,
    finite_rows,
    join_rows,
    map_tensors,
    no_host_sync,
    per_example,
    tensors_in,
    upload,
)
from imr_fast.engine.lyapunov import Motion, Tangents, push_forward, return_tolerance
from imr_fast.engine.recompute import Snapshot
from imr_fast.engine.trajectory import Trajectory
from imr_fast.evaluation.early_stop import History, has_settled, shift_of
from imr_fast.evaluation.job import WRONG, Job
from imr_fast.kernels import select
from imr_fast.reports.report import READOUTS
from imr_fast.tasks import BuiltinTask

RESIDUAL_WINDOW = 64  # eq. 24
CONVERGENCE_WINDOW = 9  # upstream's last three outer steps, of three updates each

# The logits and inputs that are scored in one call. A CPU's should stay in its cache.
VALUES_AT_ONCE_ON_CPU = 2**17
VALUES_AT_ONCE = 2**23
DEPTHS_AT_ONCE = 8  # whose features wait to be scored in pieces

# Predictions, measures and whether the logits are finite, for some rows of logits.
Judged = tuple[Tensor, Tensor, Tensor]


class Scored(NamedTuple):
    """Both readouts' scores at some depths."""

    flags: Tensor  # (depths, batch): the bits of core/loop.py
    measures: Tensor  # (depths, batch, measures, readouts): those of Job.measure


@dataclass
class Readings:
    """What a window measures for one head. The fields are tensors, and arrays once they are read.

    `residuals` and `changes` begin with the last values from before the window.
    """

    scored: Any = None  # a Scored, unless the window has no depth that is scored
    finite: Any = None  # (batch,): whether the state and the logits are finite at the end
    residuals: Any = None  # (updates, batch): eq. 23
    returns: Any = None  # (updates, batch): whether the state is back where the watch began
    changes: Any = None  # (updates, batch): how far the last state's logits moved
    halted_at: Any = None  # (batch,): the depth, or 0
    settled: Any = None  # (batch,): whether early stopping may end it
    lyapunov: Any = None  # (batch,)
    regime: Any = None  # (batch,): a place in REGIMES


@dataclass
class Answers:
    """One head's answers at the end of a window. No later window writes to these tensors."""

    predictions: dict[str, Tensor]  # by readout, and for "max_confidence"
    logits: dict[str, Tensor]  # by readout, and "limit"; only for restarts and early stopping


@dataclass
class Carried:
    """What moves with an example when a batch is rearranged. Each tensor has a row for each."""

    target: Tensor
    residuals: Tensor | None = None
    changes: dict[int, Tensor] = field(default_factory=dict)  # by head
    history: History | None = None


@dataclass
class HeadWindow:
    """One head's results of a window. It has `answers` if a finite trajectory may end here."""

    steps: int
    backend: str
    labelled: LabelledBatch
    readings: Readings
    answers: Answers | None


class Window:
    """A window that is queued, with all heads' readings packed for one copy to the host."""

    def __init__(self, heads: list[HeadWindow]) -> None:
        self._heads = heads
        tensors = tensors_in([head.readings for head in heads])
        self._tensors = {id(tensor): tensor for tensor in tensors}  # the heads share some
        self._packed = torch.cat([tensor.flatten() for tensor in self._tensors.values()])

    def read(self) -> list[HeadWindow]:
        """Return the heads' results, with arrays of real numbers as their readings."""
        ends = np.cumsum([tensor.numel() for tensor in self._tensors.values()])
        pieces = dict(zip(self._tensors, np.split(self._packed.cpu().numpy(), ends), strict=False))
        for head in self._heads:
            head.readings = map_tensors(lambda t: pieces[id(t)].reshape(t.shape), head.readings)
        return self._heads


def scores_in_pieces(job: Job) -> bool:
    """Tell whether the logits may be made a few tokens at a time, and never be whole."""
    options = job.options
    needs_whole = job.metrics or options.stops or options.restarts > 1 or options.max_confidence
    is_tokenwise = info_of(job.model).tokenwise_readout and isinstance(job.task, BuiltinTask)
    return is_tokenwise and not needs_whole


class HeadScorer:
    """One model's two readouts of a trajectory, scored in plain PyTorch or by the loop itself.

    Args:
        number: Its place among the heads whose sums the loop keeps. 0 is the trajectory's own.
    """

    def __init__(self, job: Job, trajectory: Trajectory, target: Tensor, number: int) -> None:
        self.job = job
        self.labelled = LabelledBatch(job.task, trajectory.x, target)
        self.trajectory = trajectory
        self.number = number
        self._pieces = Pieces(job, self.labelled) if scores_in_pieces(job) else None
        self._pending: list[Tensor] = []  # logits that wait to be scored together
        self._scores: list[Scored] = []
        self._repeated: dict[int, LabelledBatch] = {}
        self.predictions: Tensor | None = None  # (readouts, batch, ...), as last scored

    @functools.cached_property
    def dynamics(self) -> Dynamics:
        if self.number == 0:
            return self.trajectory.dynamics
        return self.job.model.bind(self.trajectory.x, Noise(0.0), "reference")

    def sums(self) -> tuple[Tensor, Tensor]:
        """Return the sum of the observations so far, and the newest."""
        return cast(tuple[Tensor, Tensor], self.trajectory.loop.sums(self.number))

    def observation(self, readout: str) -> Tensor:
        """Return what the head reads. The last state's may be overwritten by the next update."""
        total, last = self.sums()
        return self.trajectory.average(total) if readout == "mean" else last.to(total.dtype)

    def logits(self, readout: str) -> Tensor:
        """Return one readout's logits, which later updates leave as they are."""
        logits = self.dynamics.readout(self.observation(readout))[0]
        return logits if readout == "mean" else logits.clone()

    def is_finite(self, logits: Tensor) -> Tensor:
        """Return (batch,): whether these logits and the state are finite."""
        return finite_rows(logits, self.trajectory.state, self.trajectory.dynamics.mask)

    def follow(self) -> None:
        """Take in the update that the trajectory has just made."""

    def score(self) -> None:
        """Score both readouts at the present depth. Small logits wait for those of later depths."""
        if self._pieces is not None:
            if not self._pieces.add(self):
                self._flush()
            return
        mean = self.logits("mean")
        most = VALUES_AT_ONCE_ON_CPU if mean.is_cpu else VALUES_AT_ONCE
        values = mean.numel() + sum(part.numel() for part in tensors_in(self.labelled.x))
        if values >= most:
            last = self.dynamics.readout(self.observation("last"))[0]
            self._keep([self._judge([mean]), self._judge([last])])
            return
        self._pending += [mean, self.logits("last")]
        if len(self._pending) * values >= most:
            self._flush()

    def take_scores(self) -> Scored | None:
        """Return the scores since the last call, if there are any."""
        self._flush()
        scores, self._scores = self._scores, []
        return join_rows(scores) if scores else None

    def _flush(self) -> None:
        if self._pending:
            self._keep([self._judge(self._pending)])
            self._pending = []
        if self._pieces is not None and self._pieces.waiting:
            self._keep(self._pieces.judge(self.dynamics))

    def _copies(self, count: int) -> LabelledBatch:
        if count not in self._repeated:
            examples = join_rows([(self.labelled.x, self.labelled.target)] * count)
            self._repeated[count] = LabelledBatch(self.job.task, *examples)
        return self._repeated[count]

    def _judge(self, logits: list[Tensor]) -> Judged:
        """Judge several logits as one large batch."""
        joined = join_rows(logits)
        return *self.job.measure(self._copies(len(logits)), joined), finite_logits(joined)

    def _keep(self, judged: list[Judged]) -> None:
        """Turn verdicts, which go by depth and then by readout, into flags."""
        prediction, measures, finite = join_rows(judged)
        shape = (-1, len(READOUTS), len(self.labelled.target))
        now = prediction.unflatten(0, shape)
        first = now[0] if self.predictions is None else self.predictions
        before = torch.cat([first[None], now[:-1]]).flatten(0, 2)
        self.predictions = now[-1]
        differences = self._copies(len(READOUTS) * len(now)).differences(prediction, before)
        changed = differences.unflatten(0, shape).movedim(1, -1) > 0
        measures = measures.unflatten(0, shape).movedim(1, -1)
        flags = flags_of(measures[:, :, WRONG] > 0, changed, finite.unflatten(0, shape)[:, 0])
        self._scores.append(Scored(flags, measures))


class SeparateHeadScorer(HeadScorer):
    """Another model's head on the trajectory's states, where the loop cannot sum for it."""

    @functools.cached_property
    def dynamics(self) -> Dynamics:
        dynamics = self.job.model.bind(self.trajectory.x, Noise(0.0), self.job.options.backend)
        dynamics.start(self.trajectory.state)  # which encodes x
        return dynamics

    def sums(self) -> tuple[Tensor, Tensor]:
        return self._total, self._last

    def follow(self) -> None:
        self._last = self.dynamics.observe(self.trajectory.state)
        if self.trajectory.depths[0] <= self.job.burn_in + 1:
            self._total = self._last.to(accumulate_dtype(self._last.dtype), copy=True)
        else:
            self._total += self._last


class Pieces:
    """Scores a large vocabulary a few tokens at a time, over a few successive depths.

    The readout is linear, so the mean's logits follow from the last state's, and it runs only once
    for each depth.
    """

    def __init__(self, job: Job, labelled: LabelledBatch) -> None:
        self._job = job
        self._labelled = labelled
        self.waiting: list[tuple[Tensor, int]] = []  # features, and the terms of their mean

    def add(self, head: HeadScorer) -> bool:
        """Keep the present depth's features. Return whether the next depth can join them."""
        job = self._job
        depth = int(head.trajectory.depths[0])
        if not self.waiting:
            self._first_mean = head.observation("mean")
        self.waiting.append((head.observation("last").clone(), max(1, depth - job.burn_in)))
        next_is_scored = depth < job.options.depth and job.is_scored[depth + 1]
        return next_is_scored and len(self.waiting) < DEPTHS_AT_ONCE

    def judge(self, dynamics: Dynamics) -> list[Judged]:
        """Judge the features that wait, by depth and then by readout."""
        x, target = self._labelled.x, self._labelled.target
        classes = dynamics.readout(self._first_mean[:1, :1])[0].numel()
        size = max(1, VALUES_AT_ONCE // classes)
        # Results that were made piece by piece would pin the heap between the freed logits.
        shape = (len(READOUTS) * len(self.waiting), target.numel())
        predictions = target.new_empty(shape)
        losses = self._first_mean.new_empty(shape)
        for start in range(0, target.numel(), size):
            tokens = slice(start, start + size)
            for row, (prediction, loss) in enumerate(self._judge_piece(dynamics, tokens)):
                predictions[row, tokens] = prediction[:, 0]
                losses[row, tokens] = loss[:, 0]
        self.waiting = []

        weights = self._job.task.weights(target, x)
        judged = []
        for prediction, loss in zip(predictions, losses, strict=True):
            prediction = prediction.view(target.shape)
            loss = (loss.view(target.shape).where(weights > 0, 0) * weights).sum(1)
            wrong = self._labelled.differences(prediction).to(loss.dtype)
            judged.append((prediction, torch.stack([wrong, loss], 1), ~loss.isnan()))
        return judged

    def _judge_piece(self, dynamics: Dynamics, tokens: slice) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield some tokens' predictions and losses, by depth and then by readout."""

        def cut(values: Tensor) -> Tensor:
            return values.flatten(0, 1)[tokens, None]

        task = self._job.task
        x = cut(self._labelled.x)
        target = cut(self._labelled.target)
        mean = None
        for features, terms in self.waiting:
            last = dynamics.readout(cut(features))[0]
            of_mean = of_last = task.predict(last, x), task.loss(last, target, x)
            if terms == 1:
                mean = last
            else:
                if mean is None:
                    mean = dynamics.readout(cut(self._first_mean))[0]
                else:
                    mean.mul_(1 - 1 / terms).add_(last, alpha=1 / terms)
                of_mean = task.predict(mean, x), task.loss(mean, target, x)
            yield of_mean
            yield of_last


class Observer(Protocol):
    """Something that looks at the batch between updates. A fused loop pauses only where it asks."""

    def begin(self, steps: int) -> Iterable[int]:
        """Begin a window, and return after how many of its updates to look. 0 is before any."""

    def look(self, step: int) -> None:
        """Look at the batch, `step` updates into the window."""

    def finish(self, readings: list[Readings], logits: list[dict[str, Tensor]]) -> None:
        """End the window, and add to each head's readings or to its final logits."""


def _halting_steps(head: HeadScorer, steps: int) -> list[int]:
    """List the updates of the next window after which some row may halt."""
    depths = np.unique(head.trajectory.depths)[:, None] + np.arange(1, steps + 1)
    return (np.flatnonzero(head.job.may_halt(depths).any(0)) + 1).tolist()


class Halting(Observer):
    """Keeps each example's logits from the first look at which its halting logit is positive."""

    def __init__(self, head: HeadScorer) -> None:
        self._head = head

    def begin(self, steps: int) -> Iterable[int]:
        target = self._head.labelled.target
        self._halted_at = target.new_zeros(len(target), dtype=torch.int64)
        self._logits: dict[str, Tensor] = {}
        return _halting_steps(self._head, steps)

    def look(self, step: int) -> None:
        head, trajectory = self._head, self._head.trajectory
        logits = {name: head.logits(name) for name in READOUTS}
        halt = cast(Tensor, head.dynamics.readout(head.observation(head.job.readout))[1])
        due_at = upload(trajectory.depths * head.job.may_halt(trajectory.depths), halt.device)
        halts = (halt > 0) & head.is_finite(logits["mean"])
        self._logits = self._or_kept(logits)
        self._halted_at = self._halted_at.where(self._halted_at > 0, due_at * halts)

    def _or_kept(self, logits: dict[str, Tensor]) -> dict[str, Tensor]:
        has_halted = per_example(self._halted_at > 0, logits["mean"])
        kept = {name: each.where(has_halted, logits[name]) for name, each in self._logits.items()}
        return logits | kept

    def finish(self, readings: list[Readings], logits: list[dict[str, Tensor]]) -> None:
        readings[0].halted_at = self._halted_at
        logits[0] = self._or_kept(logits[0])


class Convergence(Observer):
    """Measures how far the last state's logits move, by which a restart can be chosen."""

    def __init__(self, head: HeadScorer, carried: Carried) -> None:
        self._head = head
        self._carried = carried

    def begin(self, steps: int) -> Iterable[int]:
        head, options = self._head, self._head.job.options
        # Only the last updates before a place where some trajectory may end are measured.
        last = steps if options.stops else options.depth - int(head.trajectory.depths[0])
        ends = [*_halting_steps(head, steps), last]
        wanted = {end - back for end in ends for back in range(CONVERGENCE_WINDOW)}
        self._measured = wanted.intersection(range(1, steps + 1))
        self._changes: dict[int, Tensor] = {}
        self._before: Tensor | float = 0.0
        return self._measured | {step - 1 for step in self._measured}

    def look(self, step: int) -> None:
        head = self._head
        logits = head.logits("last") if head.trajectory.depths[0] else 0.0
        if step in self._measured:
            change = shift_of(cast(Tensor, logits), self._before)
            change = change.norm(dim=head.job.task.class_axis) if change.dim() > 1 else change.abs()
            self._changes[step] = by_example(change).mean(1)
        self._before = logits

    def finish(self, readings: list[Readings], logits: list[dict[str, Tensor]]) -> None:
        if self._changes:
            first, last = min(self._changes), max(self._changes)
            unused = self._changes[last]  # fills the gaps, which are never read
            found = torch.stack([self._changes.get(n, unused) for n in range(first, last + 1)])
            number = self._head.number
            changes, newest = _after(self._carried.changes.get(number), found, CONVERGENCE_WINDOW)
            readings[number].changes = changes
            self._carried.changes[number] = newest


class MostConfident(Observer):
    """Keeps the logits of each example's most confident depth: Deep Thinking's own readout."""

    def __init__(self, head: HeadScorer) -> None:
        self._head = head
        self._best: tuple[Tensor, Tensor] | None = None  # the confidence and the logits

    def begin(self, steps: int) -> Iterable[int]:
        return range(1, steps + 1)

    def look(self, step: int) -> None:
        model: Any = self._head.job.model
        logits = self._head.logits("last")
        confidence = model.confidence(logits, self._head.trajectory.x)
        best, best_logits = self._best or (confidence, logits)
        is_better = per_example(confidence > best, logits)
        self._best = confidence.maximum(best), logits.where(is_better, best_logits)

    def finish(self, readings: list[Readings], logits: list[dict[str, Tensor]]) -> None:
        if self._best is not None and logits:
            logits[self._head.number]["max_confidence"] = self._best[1]


class Lyapunov(Observer):
    """Follows a tangent vector and all of the state, for each example's exponent and regime."""

    def __init__(self, job: Job, trajectory: Trajectory) -> None:
        self._depth = job.options.depth
        self._trajectory = trajectory
        self._twin = trajectory.differentiable()
        self._tangents = Tangents(trajectory.state, 1, trajectory.dynamics.mask)
        parts = trajectory.dynamics.measured(trajectory.state)
        self._motion = Motion(parts, self._depth, job.options.window)

    def begin(self, steps: int) -> Iterable[int]:
        self._steps = steps
        return range(steps + 1)

    def look(self, step: int) -> None:
        state = self._trajectory.state
        reached = int(self._trajectory.depths[0])
        if step > 0:
            self._motion.update(self._trajectory.dynamics.measured(state))
        # The first quarter is a transient, and the second turns the vector.
        if step < self._steps and reached >= self._depth // 4:
            with Snapshot(self._twin.modules or (), state):  # so that it draws as the step will
                _, pushed = push_forward(self._twin, state, reached, self._tangents.vectors())
            self._tangents.renew(pushed, counts=reached >= self._depth // 2)

    def finish(self, readings: list[Readings], logits: list[dict[str, Tensor]]) -> None:
        if self._trajectory.depths[0] == self._depth:
            exponent = self._tangents.exponents()[:, 0]
            regime = self._motion.regimes(exponent)
            for each in readings:
                each.lyapunov = exponent
                each.regime = regime


def _after(earlier: Tensor | None, values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Put (updates, batch) values after `count` earlier ones, and return the newest by row too."""
    if earlier is None:
        earlier = values.new_zeros(values.shape[1], count)
    joined = torch.cat([earlier.T, values])
    return joined, joined[-count:].T


class BatchScorer:
    """Advances one batch a window at a time, for all the jobs that share its trajectory."""

    def __init__(self, jobs: Sequence[Job], trajectory: Trajectory, carried: Carried) -> None:
        self.trajectory = trajectory
        self._job = jobs[0]
        self._carried = carried
        with no_host_sync():
            loop = trajectory.loop
            self.is_fused = loop.rule is not None and all(job.rule == loop.rule for job in jobs)
            if self.is_fused and jobs[1:]:
                loop.add_heads([cast(Any, job.model).head_weights() for job in jobs[1:]])
            self._heads = []
            for number, job in enumerate(jobs):
                kind = HeadScorer if self.is_fused or number == 0 else SeparateHeadScorer
                self._heads.append(kind(job, trajectory, carried.target, number))
            self._observers = self._choose_observers()
        if not self.is_fused and loop.total is not None:
            self._heads[0].score()  # a rearranged batch needs its predictions again
            self._heads[0].take_scores()

    def _choose_observers(self) -> list[Observer]:
        options = self._job.options
        observers: list[Observer] = []
        if options.halt:
            observers.append(Halting(self._heads[0]))
        if options.restarts > 1:
            observers += [Convergence(head, self._carried) for head in self._heads]
        if options.max_confidence:
            observers += [MostConfident(head) for head in self._heads]
        if options.lyapunov:
            observers.append(Lyapunov(self._job, self.trajectory))
        return observers

    @functools.cached_property
    def watch(self) -> StateDistances:
        """What measures the state's movement, within a fused loop too."""
        dynamics = self.trajectory.dynamics
        state = self.trajectory.state
        rows = len(self.trajectory)
        options = self._job.options

        def watched(state: State) -> Tensor:
            values = dynamics.watched(state).reshape(rows, -1)
            return values if values.is_floating_point() else values.float()

        measure = select.choose_one("distances", dynamics.backend, watched(state)).build()
        return StateDistances(
            watched, measure, state, options.window, means=options.early_stop, mask=dynamics.mask
        )

    def advance(self, steps: int) -> Window:
        """Queue a window of `steps` updates."""
        trajectory, job = self.trajectory, self._job
        reached = int(trajectory.depths.max())
        # Only the end of a trajectory is watched, and the loop pauses only where something looks.
        left = 0 if job.options.stops else job.options.depth - reached - steps
        watched = min(steps, max(0, max(RESIDUAL_WINDOW, job.options.window) - left))
        looks: dict[int, list[Callable[[int], None]]] = {steps - watched: [], steps: []}
        for observer in self._observers:
            for step in observer.begin(steps):
                looks.setdefault(step, []).append(observer.look)

        fused_scores = []
        done = 0
        watch = None
        for step in sorted(looks):
            if self.is_fused and step > done:
                fused_scores.append(trajectory.score(step - done, self._carried.target, watch))
            elif not self.is_fused:
                for depth in range(reached + done + 1, reached + step + 1):
                    trajectory.advance(1)
                    self._after_update(depth, watch)
            done = step
            if watched and step == steps - watched:
                watch = self.watch
                watch.begin(trajectory.state)
            for look in looks[step]:
                look(step)

        if self.is_fused:
            scores: Sequence[Scored | None] = self._by_head(join_rows(fused_scores))
        else:
            scores = [head.take_scores() for head in self._heads]
        readings = [Readings(scored) for scored in scores]
        if watched:
            self._read_distances(watched, readings)
        return self._finish(steps, readings)

    def _after_update(self, depth: int, watch: StateDistances | None) -> None:
        if watch is not None:
            watch.look(self.trajectory.loop)
        # With stopping, the rows differ in depth, and one that has ended may be past the full one.
        is_scored = self._job.options.stops or self._job.is_scored[depth]
        for head in self._heads:
            head.follow()
            if is_scored:
                head.score()

    @functools.cached_property
    def _loss_divisor(self) -> Tensor | int:
        """A kernel sums the loss over the cells, and under plain classes examples count alike."""
        if self._job.rule != "classes":
            return 1
        cells = by_example(self._heads[0].labelled.scored).sum(1, keepdim=True)
        return cells.clamp(min=1).repeat(len(self._heads), 1)

    def _by_head(self, scores: Scores) -> list[Scored]:
        measures = torch.stack([scores.wrong, scores.loss / self._loss_divisor], 2)
        rows = len(self.trajectory)
        return list(map(Scored, scores.flags.split(rows, 1), measures.split(rows, 1)))

    def _read_distances(self, watched: int, readings: list[Readings]) -> None:
        distances = self.watch.distances(watched)
        residuals, newest = _after(self._carried.residuals, distances[..., 0], RESIDUAL_WINDOW)
        self._carried.residuals = newest
        returns = distances[..., 1] < return_tolerance(self.watch.before.dtype)
        for each in readings:
            each.residuals = residuals
            each.returns = returns

    def _finish(self, steps: int, readings: list[Readings]) -> Window:
        """Complete the readings, and add the answers if a finite trajectory may end here."""
        trajectory, options = self.trajectory, self._job.options
        may_end = options.stops or trajectory.depths.max() == options.depth
        keeps_logits = options.early_stop or options.restarts > 1
        needs_logits = keeps_logits or options.halt or options.max_confidence
        if may_end and self.is_fused and not needs_logits:
            for head in self._heads:
                head.predictions = trajectory.loop.predictions(head.number)
            needs_logits = self._heads[0].predictions is None
        logits = []
        with no_host_sync():
            for head, each in zip(self._heads, readings, strict=True):
                if may_end and needs_logits:
                    logits.append({name: head.logits(name) for name in READOUTS})
                    each.finite = head.is_finite(logits[-1]["mean"])
                elif not self.is_fused:  # a fused loop flags its own overflows
                    each.finite = head.is_finite(head.sums()[0])
        for observer in self._observers:
            observer.finish(readings, logits)

        backend = trajectory.dynamics.backend
        windows = []
        for number, head in enumerate(self._heads):
            answers = None
            if logits:
                predictions = {name: head.labelled.predict(z) for name, z in logits[number].items()}
                answers = Answers(predictions, logits[number] if keeps_logits else {})
            elif may_end and head.predictions is not None:
                answers = Answers(dict(zip(READOUTS, head.predictions, strict=True)), {})
            windows.append(HeadWindow(steps, backend, head.labelled, readings[number], answers))
        if options.early_stop:
            readings[0].settled, logits[0]["limit"] = self._settled(steps)
        return Window(windows)

    def _settled(self, steps: int) -> tuple[Tensor, Tensor]:
        """Return which rows early stopping may end, and the logits of their window's mean."""
        trajectory, options = self.trajectory, self._job.options
        history = self._carried.history or History.empty(trajectory)
        if steps == options.window:
            history = history.after(self.watch, trajectory)
        self._carried.history = history
        settled = has_settled(history, self._heads[0].labelled, trajectory.depths, options)
        return settled, history.logits[0]
