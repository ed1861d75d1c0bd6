"""Advancing a batch by one window. All of it is queued on the device, and nothing is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from imr_fast.core import trees
from imr_fast.core.answers import Answers
from imr_fast.core.devices import unread
from imr_fast.core.flags import NON_FINITE
from imr_fast.core.state import by_example, per_example
from imr_fast.engine.output import finite_rows
from imr_fast.evaluation.batch import Batch, MostConfident
from imr_fast.evaluation.job import Job
from imr_fast.evaluation.scoring import Scored
from imr_fast.evaluation.settling import History, settled, shift_of
from imr_fast.evaluation.track import CONVERGENCE_WINDOW, RESIDUAL_WINDOW, Track


class Block(NamedTuple):
    """Figures by name, which reach the host in one copy. Their second axis is the batch's."""

    values: Tensor
    shapes: dict[str, torch.Size]

    @classmethod
    def of(cls, figures: dict[str, Tensor]) -> "Block":
        values = torch.cat([each.flatten() for each in figures.values()])
        return cls(values, {name: each.shape for name, each in figures.items()})

    def read(self) -> dict[str, np.ndarray]:
        """With the batch's axis first."""
        ends = np.cumsum([shape.numel() for shape in self.shapes.values()])
        pieces = np.split(self.values.cpu().numpy(), ends)
        named = zip(self.shapes.items(), pieces, strict=False)
        return {name: piece.reshape(shape).swapaxes(0, 1) for (name, shape), piece in named}


@dataclass(frozen=True)
class Window:
    """What a window leaves for the host. No later window writes to its tensors."""

    tracks: list[Track]
    steps: int
    backend: str
    returns_within: float  # the distance that counts as a return, for the period
    block: Block
    answers: Answers
    logits: dict[str, Tensor]  # by readout, if a finite track can end here
    limit: Tensor | None  # the logits of the window's own mean


def _run(job: Job, batch: Batch, steps: int) -> tuple[Scored, dict[str, Tensor], float]:
    """The scores, the figures of the state, and the distance that counts as a return."""
    options = job.options
    batch.begin_window(job)
    with unread():
        scorer, trajectory = batch.scorer(job), batch.trajectory
        loop = trajectory.loop
    # Only the end of a trajectory is watched step by step, unless it may end anywhere.
    left = options.depth - int(trajectory.depths.max())
    watched = max(0, steps - max(0, left - max(RESIDUAL_WINDOW, options.window)))
    watched = steps if options.stops or options.max_confidence else watched

    figures: dict[str, Tensor] = {}
    scores, tolerance = scorer.run(steps - watched), 0.0
    if watched:
        close = min(watched, CONVERGENCE_WINDOW) if options.restarts > 1 else 0
        close = watched if options.max_confidence else close
        scorer.watch.begin(loop.state)
        scores += scorer.run(watched - close, scorer.watch)
        if close:
            logits_watch = _LogitsWatch(job, batch)
            scores += scorer.run(close, scorer.watch, logits_watch.look)
            figures |= logits_watch.figures()
        figures["distances"] = scorer.watch.distances(watched)
        tolerance = max(1e-4, 4 * torch.finfo(scorer.watch.before.dtype).eps)
    return trees.join(scores), figures, tolerance


def advance(job: Job, batch: Batch, steps: int, known: dict[str, Tensor] | None = None) -> Window:
    """`known` are figures from elsewhere, which go to the host with the window's own."""
    scored, figures, tolerance = _run(job, batch, steps)
    figures |= scored._asdict() | (known or {})
    options, scorer, trajectory = job.options, batch.scorer(job), batch.trajectory

    logits, is_deep = {}, trajectory.depths.max() == options.depth
    can_end = options.stops or options.max_confidence or is_deep
    # A fused loop flags its own overflows, so it needs no look at the state before the end.
    if can_end or not scorer.is_fused:
        mean, halt = trajectory.mean()
        scored.flags[-1] |= NON_FINITE * ~finite_rows(mean, trajectory.state)
        logits = {"mean": mean, "last": trajectory.last_logits().clone()}
        if options.halt and halt is not None:
            figures["halted"] = (halt > 0)[None]
    if batch.most_confident is not None:
        logits["max_confidence"] = batch.most_confident.logits
    if options.early_stop:
        batch.history = batch.history or History.empty(trajectory)
        if steps == options.window:
            batch.history = batch.history.after(scorer.watch, trajectory)
        figures["settled"] = settled(batch.history, scorer.answers, trajectory.depths, options)[
            None
        ]
    limit = None if batch.history is None else batch.history.logits[0]
    backend, block = trajectory.dynamics.backend, Block.of(figures)
    return Window(batch.tracks, steps, backend, tolerance, block, scorer.answers, logits, limit)


def advance_heads(
    jobs: Sequence[Job], batch: Batch, steps: int, tracks: Sequence[list[Track]]
) -> list[Window]:
    """`advance` for each job and its tracks, where the batch has the later jobs' `heads`."""
    scored, figures, tolerance = _run(jobs[0], batch, steps)
    trajectory, answers, windows = batch.trajectory, batch.scorer(jobs[0]).answers, []
    for head, (job, own) in enumerate(zip(jobs, tracks, strict=True)):
        mine, logits = Scored(*(values.split(len(batch), 1)[head] for values in scored)), {}
        if trajectory.depths.max() == job.options.depth:
            with unread():
                logits["mean"], logits["last"] = trajectory.read_by(job.model, head)
            mine.flags[-1] |= NON_FINITE * ~finite_rows(logits["mean"], trajectory.state)
        backend, block = trajectory.dynamics.backend, Block.of(figures | mine._asdict())
        windows.append(Window(own, steps, backend, tolerance, block, answers, logits, None))
    return windows


class _LogitsWatch:
    """What restarts and the max-confidence readout need of the last state's logits."""

    def __init__(self, job: Job, batch: Batch) -> None:
        self._job, self._batch, trajectory = job, batch, batch.trajectory
        self._changes: list[Tensor] = []
        has_logits = trajectory.loop.total is not None
        self._logits: Tensor | float = trajectory.last_logits().clone() if has_logits else 0.0

    def figures(self) -> dict[str, Tensor]:
        return {"changes": torch.stack(self._changes)} if self._changes else {}

    def look(self) -> None:
        job, logits = self._job, self._batch.trajectory.last_logits().clone()
        if job.options.restarts > 1:
            change, self._logits = shift_of(logits, self._logits), logits
            change = change.norm(dim=job.task.class_axis) if change.dim() > 1 else change.abs()
            self._changes.append(by_example(change).mean(1))
        if job.options.max_confidence:
            confidence = job.model.confidence(logits, self._batch.trajectory.x)  # type: ignore[attr-defined]
            best = self._batch.most_confident or MostConfident(confidence, logits)
            is_better = per_example(confidence > best.confidence, logits)
            logits = torch.where(is_better, logits, best.logits)
            self._batch.most_confident = MostConfident(confidence.maximum(best.confidence), logits)
