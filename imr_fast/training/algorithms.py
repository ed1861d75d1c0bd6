"""The rules of training that need no trainer: the loss, halting, the progressive loss, validation.

To add a term to the loss, add it in `compute_loss`.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from imr_fast import distributed
from imr_fast.core.model import Trainable, device_of
from imr_fast.core.noise import Noise
from imr_fast.core.task import LabelledBatch, Task, overrides, stablemax_scores
from imr_fast.core.tensors import (
    State,
    accumulate_dtype,
    by_example,
    finite_rows,
    map_tensors,
    tensors_in,
    to_device,
    upload,
)
from imr_fast.data.dataset import DataSet
from imr_fast.data.hashing import seeds_for
from imr_fast.engine.rollout import Output, inner_loop
from imr_fast.engine.trajectory import Trajectory
from imr_fast.errors import InputError
from imr_fast.evaluation.job import Metric
from imr_fast.training.config import AlgorithmConfig, Settings
from imr_fast.training.data import Stream
from imr_fast.training.memory import Probe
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


def task_losses(batch: LabelledBatch, logits: Tensor, config: AlgorithmConfig) -> Tensor:
    """Return (batch,): each example's weighted loss on the task."""
    if config.loss == "stablemax" and not overrides(batch.task, "loss"):
        logits = stablemax_scores(logits)
    return batch.loss(logits)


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

    losses = task_losses(batch, out.mean_logits, settings)
    loss = term.share * losses.sum() / batch_weight.clamp(min=1)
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


def progressive_terms(settings: Settings, step: int, *, is_built_in: bool) -> list[Term]:
    """Return the terms of Deep Thinking's loss: one at depth T, and one at k after n."""
    alpha = settings.progressive_weight
    terms = []
    if alpha < 1:
        terms.append(Term(settings.depth, settings.burn_in, settings.depth, share=1 - alpha))
    if alpha == 0:
        return terms
    n, k = progressive_depths(settings, step)
    if settings.noise or not is_built_in:  # either may depend on the depth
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


# Validation, by the paper's protocol (appendix B.3)


def validation_window(settings: Settings) -> tuple[int, int]:
    """Return the depth of a validation's rollouts, and their burn-in."""
    if settings.validation_depth is None:
        depth = settings.outer_steps * settings.depth
        burn_in = depth - settings.depth + settings.burn_in
    else:
        depth = settings.validation_depth
        burn_in = min(settings.reading_burn_in, depth - 1)
    return depth, settings.burn_in_for(depth, burn_in)


@dataclass(frozen=True)
class Validator:
    """Scores the validation data. Each example has the same start and noise every time."""

    data: DataSet
    task: Task
    settings: Settings
    metrics: Mapping[str, Metric]

    def check_metrics(self, probe: Probe) -> None:
        """Try the metrics, so that a wrong one fails now and not at the first validation."""
        taken = {"accuracy", "cell_accuracy", "loss", *self.task.figures_from_loss(0.0)}
        for name in taken & self.metrics.keys():
            raise InputError(f"validation has a figure {name!r}; give your metric another name")
        out = probe.rollout(batch=2, grad_steps=None)
        x, target = to_device(probe.train.data.parts[0].batch([0, 0]), out.finite.device)
        self.batch_sums(LabelledBatch(self.task, x, target), out, torch.float32)

    @torch.no_grad()
    def sums(self, models: Sequence[Trainable], backend: Any, batch_size: int) -> Tensor:
        """Return a row of `batch_sums` for each model, over this process's examples.

        The models after the first are other heads on its dynamics, and read its last state.
        """
        settings = self.settings
        (part,) = self.data.parts
        device = device_of(models[0])
        depth, burn_in = validation_window(settings)
        mine = np.arange(distributed.rank(), len(part), distributed.world_size())
        sums = upload(np.zeros((len(models), 7 + len(self.metrics))), device)
        for first in range(0, len(mine), batch_size):
            rows = mine[first : first + batch_size]
            length = None if part.lengths is None else int(part.lengths[rows].max())
            x, target = to_device(part.batch(rows, length), device)
            seeds = seeds_for(settings.seed, Stream.VALIDATION, rows)
            trajectory = Trajectory(
                models[0], x, seeds=seeds, noise=settings.noise, backend=backend
            )
            out = inner_loop(trajectory, depth=depth, burn_in=burn_in, grad_steps=None)
            outs = [out, *(read_last_state(other, x, out.state, backend) for other in models[1:])]
            batch = LabelledBatch(self.task, x, target)
            sums += torch.stack([self.batch_sums(batch, each, sums.dtype) for each in outs])
        return sums

    def batch_sums(self, batch: LabelledBatch, out: Output, dtype: torch.dtype) -> Tensor:
        """Return the sums over one batch that `figures` takes, in its order."""
        cells = by_example(batch.scored).sum(1)
        wrong = batch.differences(batch.predict(out.mean_logits))
        counts = cells > 0
        values = [
            counts,
            ~out.finite,
            (wrong == 0) & out.finite & counts,
            cells,
            (cells - wrong) * out.finite,
            task_losses(batch, out.mean_logits, self.settings),
            batch.weight,
        ]
        for name, metric in self.metrics.items():
            value = metric(out.mean_logits, batch.target)
            if not isinstance(value, Tensor) or value.shape != counts.shape:
                raise InputError(f"the metric {name!r} must return one number for each example")
            values.append(torch.where(counts, value.to(counts.device), 0))
        return torch.stack([each.sum(dtype=dtype) for each in values])

    def figures(self, sums: list[float]) -> dict[str, float]:
        """Return the accuracies, the loss and the metrics, from one model's sums."""
        examples, non_finite, solved, cells, right_cells, loss, weight, *metrics = sums
        if non_finite:
            message = "validation examples turned non-finite (NaN or overflow), and count as wrong"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        examples = max(1, examples)
        loss /= max(1, weight)
        return {
            "accuracy": solved / examples,
            "cell_accuracy": right_cells / max(1, cells),
            "loss": loss,
            **self.task.figures_from_loss(loss),
            **{name: total / examples for name, total in zip(self.metrics, metrics, strict=True)},
        }

    def selection_score(self, figures: dict[str, float]) -> list[float]:
        """Return what picks the best checkpoint: higher is better, and a tie goes by the loss."""
        loss = figures["loss"] if math.isfinite(figures["loss"]) else 1e300
        return [-loss] if self.settings.select == "loss" else [figures["accuracy"], -loss]
