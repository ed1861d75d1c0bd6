"""The gradient of one update, by each training method."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from imr_fast import distributed
from imr_fast.core import trees
from imr_fast.core.answers import Answers
from imr_fast.engine.output import Output
from imr_fast.engine.trajectory import Trajectory
from imr_fast.engine.unroll import Plan
from imr_fast.training.sampler import Stream
from imr_fast.training.settings import Settings
from imr_fast.training.setup import Setup
from imr_fast.training.slots import Slots

FIGURES = ("task_loss", "halt_loss", "solved", "ended", "outer_steps")


@dataclass
class Update:
    """One optimizer update under way. `sums` adds up FIGURES over this process's slots."""

    setup: Setup
    slots: Slots
    settings: Settings
    step: int

    def __post_init__(self) -> None:
        weights = self._answers(slice(None)).weight.sum(dtype=torch.float64)
        self._all_weights = distributed.add_up(weights).clamp(min=1)
        self.slots.trajectory = self.slots.trajectory.reseed(self.slots.seeds(self.step))
        self.sums = {name: weights.new_zeros(()) for name in FIGURES}

    def _answers(self, rows: slice) -> Answers:
        examples = self.slots.trajectory.x, self.slots.target
        return Answers(self.setup.train.task, *trees.select(examples, rows))

    def unroll(self, trajectory: Trajectory, depth: int, burn_in: int, grad_steps: int) -> Output:
        settings = self.settings
        options = {"lean": settings.lean, "detach": not settings.state_penalty}
        plan = Plan(**settings.averaging(depth, burn_in), grad_steps=grad_steps, **options)
        with self.setup.precision:
            return trajectory.unroll(plan)

    def backward(
        self,
        out: Output,
        rows: slice,
        *,
        share: float = 1,
        halting: bool = False,
        counts: bool = True,
    ) -> None:
        """Backpropagate these rows' part of the whole batch's loss."""
        settings, answers = self.settings, self._answers(rows)
        solved = answers.differences(answers.predict(out.mean_logits.detach())) == 0
        loss = share * answers.loss(out.mean_logits).sum() / self._all_weights
        self.sums["task_loss"] += loss.detach()
        self.sums["solved"] += solved.sum() * counts
        if halting and out.halt_logit is not None:
            halt_loss = F.binary_cross_entropy_with_logits(
                out.halt_logit, solved.to(out.halt_logit), reduction="sum"
            )
            self.sums["halt_loss"] += halt_loss.detach() / settings.batch
            loss = loss + settings.halt_weight * halt_loss / settings.batch
        for part in trees.tensors(out.state) if settings.state_penalty else ():
            size = part.to(out.mean_logits.dtype).square().mean() * len(solved) / settings.batch
            loss = loss + share * settings.state_penalty * size
        loss.backward()

    def end_inner_loop(self, done: np.ndarray) -> None:
        self.sums["ended"] += int(done.sum())
        self.sums["outer_steps"] += int(self.slots.outer_steps[done].sum())
        self.slots.replace(done)


def deep_supervision(update: Update) -> None:
    """One outer step of Algorithm 1, for each slot. The caller updates the weights (line 15)."""
    slots, settings = update.slots, update.settings
    parts, halt_logits = [], []
    for rows in slots.micro_batches():
        part = slots.trajectory.select(rows)  # line 1: new examples take the model's own start
        out = update.unroll(part, settings.depth, settings.burn_in, settings.grad_steps)  # 3 to 12
        update.backward(out, rows, halting=True)  # lines 13 and 14
        parts.append(part)  # line 16: it carries its last state
        halt = out.halt_logit
        halt_logits.append(torch.zeros(len(out.finite)) if halt is None else halt.detach().cpu())
    slots.trajectory = Trajectory.join(parts)
    slots.outer_steps += 1
    wants = (torch.cat(halt_logits) > 0).numpy()
    update.end_inner_loop(halts(wants, slots.outer_steps, slots.ids, settings, update.step))


def halts(
    wants: np.ndarray, outer_steps: np.ndarray, ids: np.ndarray, settings: Settings, step: int
) -> np.ndarray:
    """Which slots take a new example: the halting rule of appendix B.3."""
    rng = np.random.default_rng([settings.seed, Stream.HALTING, step])
    explores = rng.random(settings.batch)[ids] < settings.exploration
    minimum = rng.integers(2, max(2, settings.outer_steps) + 1, settings.batch)[ids]
    replaced = rng.random(settings.batch)[ids] < settings.replace_probability
    overruled = explores & (outer_steps < minimum)
    return (wants & ~overruled) | replaced | (outer_steps >= settings.outer_steps)


def _one_pass(update: Update, terms: list[tuple[float, int, int, int]]) -> None:
    """New examples, and a loss of (share, depth, burn-in, steps with gradient) terms."""
    for rows in update.slots.micro_batches():
        for index, (share, depth, burn_in, grad_steps) in enumerate(terms):
            out = update.unroll(update.slots.trajectory.select(rows), depth, burn_in, grad_steps)
            update.backward(out, rows, share=share, counts=index == 0)
    update.slots.outer_steps += 1
    update.end_inner_loop(np.ones(len(update.slots.ids), bool))


def progressive(update: Update) -> None:
    """Deep Thinking's loss: at depth T, and after n updates without gradient and k with it."""
    settings, depth = update.settings, update.settings.depth
    rng = np.random.default_rng([settings.seed, Stream.PROGRESSIVE, update.step])
    n = int(rng.integers(depth))
    k = int(rng.integers(1, depth - n + 1))
    alpha = settings.progressive_weight
    terms = [(1 - alpha, depth, settings.burn_in, depth), (alpha, n + k, n, k)]
    _one_pass(update, [term for term in terms if term[0]])


def finetune(update: Update) -> None:
    """The head alone, on a trajectory whose states are constants."""
    _one_pass(update, [(1.0, update.settings.depth, update.settings.burn_in, 0)])


METHODS: dict[str, Callable[[Update], None]] = {
    "deep-supervision": deep_supervision,
    "progressive": progressive,
    "finetune": finetune,
}
