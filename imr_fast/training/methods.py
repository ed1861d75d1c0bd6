"""The gradient of one update, by each training method.

A method gives segments. Those with one key run the same operators on the same tensors every time,
and read no value, so each can be a CUDA graph.
"""

from collections.abc import Callable, Hashable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from imr_fast.core import trees
from imr_fast.core.answers import Answers
from imr_fast.core.devices import precise
from imr_fast.core.state import State
from imr_fast.engine.output import Output
from imr_fast.engine.trajectory import Trajectory
from imr_fast.engine.unroll import Plan
from imr_fast.models.base import Model
from imr_fast.training.footprint import Footprint
from imr_fast.training.relay import Relay, read_last
from imr_fast.training.sampler import Stream
from imr_fast.training.settings import Settings
from imr_fast.training.setup import Setup
from imr_fast.training.slots import Slots, keep
from imr_fast.training.updater import Updater

FIGURES = ("task_loss", "halt_loss", "solved", "ended", "outer_steps")
Segment = tuple[Hashable, Callable[[], None]]


class Update:
    """What the segments of an update share. `sums` adds up FIGURES over this process's slots."""

    def __init__(
        self, setup: Setup, slots: Slots, updater: Updater, settings: Settings, footprint: Footprint
    ) -> None:
        self.setup, self.slots, self.updater = setup, slots, updater
        self.settings, self.footprint = settings, footprint
        self.sums = slots.finished.new_zeros(len(FIGURES), dtype=precise(slots.finished))
        self.all_weights = self.sums.new_zeros(())  # of the whole batch's loss
        self.of_start = updater.mask(setup.start_only)
        self.midway: State | None = None  # between two segments
        self.gives: Relay | None = None
        self.takes: Relay | None = None

    def weigh(self) -> None:
        answers = Answers(self.setup.train.task, *self.slots.examples())
        self.all_weights.copy_(answers.weight.sum(dtype=self.sums.dtype))

    def clear(self) -> None:
        self.updater.clear()
        self.sums.zero_()

    def micro_batches(self) -> list[slice]:
        size = self.footprint.micro_batch
        return [slice(first, first + size) for first in range(0, len(self.slots.ids), size)]

    def unroll(
        self,
        rows: slice,
        depth: int,
        burn_in: int,
        grad_steps: int | None,
        state: State | None = None,
        fresh: Tensor | None = None,
    ) -> tuple[Output, Answers]:
        """From those rows of `state`, or from the model's own start."""
        settings, (x, target) = self.settings, self.slots.examples(rows)
        state, fresh = trees.select((state, fresh), rows)
        trajectory = Trajectory(
            self.setup.model,
            self.updater.table.looked_up(x, rows) if self.updater.table else x,
            state=state,
            fresh=fresh,
            seeds=self.slots.numbers.of_slots()[0, rows],
            noise=settings.noise,
            backend=settings.backend,
            is_seeded=True,
        )
        plan = Plan(
            **settings.averaging(depth, burn_in),
            grad_steps=grad_steps,
            lean=self.footprint.lean,
            detach=not settings.state_penalty,
        )
        with self.setup.precision, torch.set_grad_enabled(grad_steps is not None):
            return trajectory.unroll(plan), Answers(self.setup.train.task, x, target)

    def _count(self, name: str, value: Tensor) -> None:
        self.sums[FIGURES.index(name)].add_(value.detach())

    def backward(
        self,
        out: Output,
        answers: Answers,
        *,
        share: float = 1,
        halting: bool = False,
        counts: bool = True,
    ) -> None:
        """Backpropagate these examples' part of the whole batch's loss."""
        settings = self.settings
        solved = answers.differences(answers.predict(out.mean_logits.detach())) == 0
        loss = share * answers.loss(out.mean_logits).sum() / self.all_weights.clamp(min=1)
        self._count("task_loss", loss)
        if counts:
            self._count("solved", solved.sum())
        if halting and out.halt_logit is not None:
            halt_loss = F.binary_cross_entropy_with_logits(
                out.halt_logit, solved.to(out.halt_logit), reduction="sum"
            )
            self._count("halt_loss", halt_loss / settings.batch)
            loss = loss + settings.halt_weight * halt_loss / settings.batch
        for part in trees.tensors(out.state) if settings.state_penalty else ():
            size = part.to(out.mean_logits.dtype).square().mean() * len(solved) / settings.batch
            loss = loss + share * settings.state_penalty * size
        self.updater.backward(loss)

    def end_inner_loop(self, wants: Tensor | None) -> None:
        """By what the halting head wants; with None, every example ends."""
        steps, (_, least, most) = self.slots.outer_steps.add_(1), self.slots.numbers.of_slots()
        done = steps > 0 if wants is None else (wants & (steps >= least)) | (steps >= most)
        self._count("ended", done.sum())
        self._count("outer_steps", (steps * done).sum())
        self.slots.replace(done)


def _outer_step(update: Update) -> None:
    """One outer step of Algorithm 1, for each slot. The caller updates the weights (line 15)."""
    slots, settings, states, wants = update.slots, update.settings, [], []
    fresh = slots.outer_steps == 0  # line 1: new examples take the model's own start
    for rows in update.micro_batches():
        depths = settings.depth, settings.burn_in, settings.grad_steps
        out, answers = update.unroll(rows, *depths, slots.state, fresh)  # lines 3 to 12
        update.backward(out, answers, halting=True)  # lines 13 and 14
        states.append(out.state)
        wants.append(torch.zeros_like(out.finite) if out.halt_logit is None else out.halt_logit > 0)
    slots.state = keep(slots.state, states)  # line 16
    update.updater.leave_alone(update.of_start & ~fresh.any())
    update.end_inner_loop(torch.cat(wants))


def deep_supervision(update: Update, step: int) -> list[Segment]:
    return [("outer step", partial(_outer_step, update))]


def _term(
    update: Update, share: float, depths: tuple[int, ...], goes_on: bool, counts: bool, ends: bool
) -> None:
    """A term of the loss, at (depth, burn-in, steps with gradient)."""
    depth, burn_in, grad_steps = depths
    for rows in update.micro_batches():
        found = update.unroll(rows, depth, burn_in, grad_steps, update.midway if goes_on else None)
        update.backward(*found, share=share, counts=counts)
    if ends:
        update.end_inner_loop(None)


def _skip(update: Update, steps: int, goes_on: bool) -> None:
    start = update.midway if goes_on else None
    outs = [update.unroll(rows, steps, steps - 1, None, start) for rows in update.micro_batches()]
    update.midway = keep(update.midway, [out.state for out, _ in outs])


def _segment(function: Callable[..., None], update: Update, *arguments: Hashable) -> Segment:
    return (function.__name__, *arguments), partial(function, update, *arguments)


def progressive_depths(settings: Settings, step: int) -> tuple[int, int]:
    rng = np.random.default_rng([settings.seed, Stream.PROGRESSIVE, step])
    n = int(rng.integers(settings.depth))
    return n, int(rng.integers(1, settings.depth - n + 1))


def progressive(update: Update, step: int) -> list[Segment]:
    """Deep Thinking's loss: at depth T, and after n updates without gradient and k with it."""
    settings, alpha, segments = update.settings, update.settings.progressive_weight, []
    if alpha < 1:
        whole = settings.depth, settings.burn_in, settings.depth
        segments.append(_segment(_term, update, 1 - alpha, whole, False, True, not alpha))
    if not alpha:
        return segments
    n, k = progressive_depths(settings, step)
    # Noise, and another's model, may depend on the depth. Else a few segments serve every n.
    if settings.noise or not isinstance(update.setup.model, Model):
        return [*segments, _segment(_term, update, alpha, (n + k, n, k), False, alpha == 1, True)]
    skips = [2**bit for bit in range(n.bit_length()) if n >> bit & 1]
    segments += [_segment(_skip, update, steps, steps > skips[0]) for steps in skips]
    return [*segments, _segment(_term, update, alpha, (k, 0, k), n > 0, alpha == 1, True)]


def _tune_head(update: Update) -> None:
    settings, setup, row = update.settings, update.setup, update.slots.numbers.row
    for rows in update.micro_batches():
        if update.takes is None:
            out, answers = update.unroll(rows, settings.depth, settings.burn_in, 0)
        else:
            answers = Answers(setup.train.task, *update.slots.examples(rows))
            out = read_last(setup.model, answers.x, update.takes.get(row, rows), settings.backend)
        if update.gives is not None:
            update.gives.put(row, rows, out.state)
        update.backward(out, answers)
    update.end_inner_loop(None)


def finetune(update: Update, step: int) -> list[Segment]:
    """The head alone, on a trajectory whose states are constants."""
    return [_segment(_tune_head, update)]


METHODS: dict[str, Callable[[Update, int], list[Segment]]] = {
    "deep-supervision": deep_supervision,
    "progressive": progressive,
    "finetune": finetune,
}
