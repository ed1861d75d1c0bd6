"""The rules of training that need no trainer: the loss, halting and the progressive loss.

To add a term to the loss, add it in `compute_loss`.
"""

import copy
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from imr_fast import distributed
from imr_fast.core.model import Trainable, info_of
from imr_fast.core.noise import Noise, host_seeds, seeded, seeds_for
from imr_fast.core.task import LabelledBatch, Task, stablemax_scores
from imr_fast.core.tensors import (
    State,
    accumulate_dtype,
    finite_rows,
    map_tensors,
    tensors_in,
    upload,
)
from imr_fast.engine.rollout import Output
from imr_fast.training.config import Settings
from imr_fast.training.data import Stream
from imr_fast.training.optim import lr_factor

LOSSES = ("task_loss", "halt_loss")  # metrics.jsonl has the mean of each over the updates
COUNTS = ("solved", "ended", "outer_steps")


class Figures:
    """The sums of one update's LOSSES and COUNTS over this process's slots, on the device."""

    names = (*LOSSES, *COUNTS)

    def __init__(self, device: torch.device) -> None:
        self.sums = upload(np.zeros(len(self.names)), device)

    def add(self, name: str, value: Tensor) -> None:
        self.sums[self.names.index(name)].add_(value.detach())


# The loss


@dataclass(frozen=True)
class Term:
    """One rollout of an update, and how it counts in the loss.

    Attributes:
        grad_steps: None only advances the states that a later term goes on from.
        share: Its weight in the loss.
        goes_on: Whether it starts from those states, and not from the model's own start.
        halting: Whether it trains the halting head.
        counts_solved: Whether its answers make the logged accuracy.
    """

    depth: int
    burn_in: int
    grad_steps: int | None
    share: float = 1.0
    goes_on: bool = False
    halting: bool = False
    counts_solved: bool = True


class _Stablemax(Task):
    def loss(self, logits: Tensor, target: Tensor, x: Any) -> Tensor:
        return super().loss(stablemax_scores(logits), target, x)


def with_stablemax(task: Task) -> Task:
    """Return the same task, with stablemax in place of the softmax in `Task.loss`.

    _Stablemax goes between the task's class and Task. So a task's own loss still gets the plain
    logits, and reaches stablemax where it calls `super().loss`.
    """
    bases = (_Stablemax,) if type(task) is Task else (type(task), _Stablemax)
    twin = copy.copy(task)
    object.__setattr__(twin, "__class__", type(type(task).__name__, bases, {}))
    object.__setattr__(twin, "__dict__", vars(task))  # shared, since a callback may change it
    return twin


def compute_loss(
    out: Output,
    batch: LabelledBatch,
    term: Term,
    settings: Settings,
    batch_weight: Tensor,
    figures: Figures,
) -> Tensor:
    """Return one micro-batch's part of the whole batch's loss, and add to the update's `figures`.

    The parts are summed over micro-batches and processes. So a new term is a sum over these
    examples, divided by `settings.batch`. To log it, name it in LOSSES and call `figures.add`. It
    must read no value on the host, since it may run in a CUDA graph.

    Args:
        batch_weight: The sum of the task's weights over the whole batch.
    """
    solved = batch.differences(batch.predict(out.mean_logits.detach())) == 0
    if term.counts_solved:
        figures.add("solved", solved.sum())

    loss = term.share * batch.loss(out.mean_logits).sum() / batch_weight.clamp(min=1)
    figures.add("task_loss", loss)

    if term.halting and out.halt_logit is not None:
        target = solved.to(out.halt_logit)
        halt_loss = F.binary_cross_entropy_with_logits(out.halt_logit, target, reduction="sum")
        figures.add("halt_loss", halt_loss / settings.batch)
        loss = loss + settings.halt_weight * halt_loss / settings.batch

    if settings.state_penalty:
        for part in tensors_in(out.state):
            size = part.to(out.mean_logits.dtype).square().mean() * len(solved) / settings.batch
            loss = loss + term.share * settings.state_penalty * size
    return loss


def progressive_depths(settings: Settings, step: int) -> tuple[int, int]:
    """Draw the progressive loss's n updates without gradient, and its k with it."""
    rng = np.random.default_rng([settings.seed, Stream.PROGRESSIVE, step])
    n = int(rng.integers(settings.depth))
    k = int(rng.integers(1, settings.depth - n + 1))
    return n, k


def progressive_terms(settings: Settings, model: Trainable, step: int) -> list[Term]:
    """Return the terms of Deep Thinking's loss: one at depth T, and one at k after n."""
    alpha = settings.progressive_weight
    terms = []
    if alpha < 1:
        terms.append(Term(settings.depth, settings.burn_in, settings.depth, share=1 - alpha))
    if alpha == 0:
        return terms
    n, k = progressive_depths(settings, step)
    if settings.noise or not info_of(model).built_in:  # either may depend on the depth
        return [*terms, Term(n + k, n, k, share=alpha, counts_solved=alpha == 1)]

    # The n updates run in powers of two, so that a few CUDA graphs serve every n.
    skips = [2**bit for bit in range(n.bit_length()) if n >> bit & 1]
    terms += [Term(size, size - 1, None, goes_on=size > skips[0]) for size in skips]
    return [*terms, Term(k, 0, k, share=alpha, goes_on=n > 0, counts_solved=alpha == 1)]


# Halting, and the other numbers that the host draws for an update


def outer_step_limits(settings: Settings, step: int) -> np.ndarray:
    """Return the halting rule of appendix B.3, as (2, batch) numbers of outer steps.

    From the first on the halting head ends an example, and at the second it ends anyway.
    """
    rng = np.random.default_rng([settings.seed, Stream.HALTING, step])
    explores = rng.random(settings.batch) < settings.exploration
    least = rng.integers(2, max(2, settings.outer_steps) + 1, settings.batch)
    replaced = rng.random(settings.batch) < settings.replace_probability
    return np.stack([least * explores, settings.outer_steps * ~replaced])


def seeded_for_update(
    settings: Settings, step: int, device: torch.device
) -> AbstractContextManager[None]:
    """Seed what a module draws by itself in that update, such as its dropout."""
    (seed,) = host_seeds(settings.seed, Stream.MODULE, step, distributed.rank())
    return seeded(int(seed), device)


class StepRandomness:
    """The slots' seeds and halting limits, and the learning rate, for a stretch of updates.

    The host draws them ahead. `row` is (1,), the present update's place in its stretch.
    """

    def __init__(
        self, settings: Settings, slots: np.ndarray, stretch: int, device: torch.device
    ) -> None:
        self._settings = settings
        self._slots = slots
        self._by_slot = torch.zeros(stretch, 3, len(slots), dtype=torch.int64, device=device)
        self._lr_factors = upload(np.zeros(stretch), device)
        self.row = self._by_slot.new_zeros(1)

    def prefetch(self, steps: range) -> None:
        """Draw the numbers of these updates, and begin with the first."""
        settings = self._settings
        seeds = [seeds_for(settings.seed, Stream.ROLLOUT, step, self._slots) for step in steps]
        limits = [outer_step_limits(settings, step)[:, self._slots] for step in steps]
        by_slot = torch.cat([torch.stack(seeds)[:, None], torch.from_numpy(np.stack(limits))], 1)
        factors = np.array([lr_factor(settings, step) for step in steps], np.float64)
        self._by_slot[: len(steps)] = upload(by_slot, self.row.device)
        self._lr_factors[: len(steps)] = upload(factors, self.row.device)
        self.row.zero_()

    def seeds(self) -> Tensor:
        """Return (slots,): the seeds of this update's random starts and noise."""
        return self._by_slot.index_select(0, self.row)[0, 0]

    def limits(self) -> Tensor:
        """Return (2, slots): this update's `outer_step_limits`."""
        return self._by_slot.index_select(0, self.row)[0, 1:]

    def take_lr_factor(self) -> Tensor:
        """Return this update's share of the learning rate, and go on to the next update."""
        factor = self._lr_factors.index_select(0, self.row)
        self.row += 1
        return factor


# A second head on the same frozen dynamics


class StateRelay:
    """Hands the last states of one run's rollouts to another run, a stretch of updates later."""

    def __init__(self, like: State, stretch: int, slots: int) -> None:
        self.states = map_tensors(
            lambda part: part.new_zeros(stretch, slots, *part.shape[1:]), like
        )

    def put(self, row: Tensor, slots: slice, state: State) -> None:
        def write(kept: Tensor, new: Tensor) -> None:
            kept[:, slots].index_copy_(0, row, new.detach()[None])

        map_tensors(write, self.states, state)

    def get(self, row: Tensor, slots: slice) -> State:
        return map_tensors(lambda kept: kept[:, slots].index_select(0, row)[0], self.states)


def read_last_state(model: Trainable, x: Any, state: State, backend: Any) -> Output:
    """Return what a rollout that ends on `state` gives with the last-state readout."""
    dynamics = model.bind(x, Noise(0.0), backend)
    with torch.no_grad():
        state = dynamics.start(state)
    observed = dynamics.observe(state)
    logits, halt = dynamics.readout(observed.to(accumulate_dtype(observed.dtype)))
    return Output(logits, logits, halt, state, dynamics.backend, finite_rows(logits, state))
