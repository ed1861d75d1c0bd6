"""What the host draws ahead for the updates, and the device then takes by its own counters."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast.core import trees
from imr_fast.core.devices import upload
from imr_fast.data.hashing import seeds_for
from imr_fast.training.optimizers import rate_factor
from imr_fast.training.sampler import Sampler, Stream
from imr_fast.training.settings import Settings

STRETCH = 16  # the most updates between two reads by the host
BYTES = 2**29  # of examples in the queue, for which a stretch is shortened


class Examples:
    """A ring for each slot. Slot s takes places s, s + batch, ... of the sampler's sequence.

    A slot ends at most one example in an update, so a ring holds two stretches' worth.
    """

    def __init__(self, sampler: Sampler, batch: int, ids: np.ndarray, device: torch.device) -> None:
        self._sampler, self._batch, self._ids, self._device = sampler, batch, ids, device
        one = sampler.draw([0])
        size = batch * sum(part.nbytes for part in trees.tensors(one))
        self.stretch = max(1, min(STRETCH, BYTES // (2 * size)))
        rows = 2 * self.stretch * len(ids)
        self._rings = trees.map_tensors(
            lambda part: part.new_zeros(rows, *part.shape[1:], device=device), one
        )
        self._slots = torch.arange(len(ids), device=device)
        self._drawn = np.zeros(len(ids), np.int64)  # the turn after each slot's newest example

    def _rows(self, turns: Any, slots: Any) -> Any:
        return turns % (2 * self.stretch) * len(self._ids) + slots

    def fill(self, finished: np.ndarray, ahead: int) -> None:
        """Have `ahead` examples for each slot, beyond the number that it is known to be through."""
        first = np.maximum(self._drawn, finished)
        self._drawn = np.maximum(first, finished + ahead)
        slots, further = np.nonzero(np.arange(ahead) < (self._drawn - first)[:, None])
        if not len(slots):
            return
        turns = first[slots] + further
        drawn = self._sampler.draw((turns * self._batch + self._ids[slots]).tolist())
        rows = upload(self._rows(turns, slots), self._device)

        def put(ring: Tensor, new: Tensor) -> None:
            ring.index_copy_(0, rows, upload(new.to(ring.dtype), self._device))

        trees.map_tensors(put, self._rings, drawn)

    def at(self, finished: Tensor, rows: slice) -> tuple[Any, Tensor]:
        """A copy of those slots' inputs and targets."""
        return trees.select(self._rings, self._rows(finished[rows], self._slots[rows]))


def outer_step_limits(settings: Settings, step: int) -> np.ndarray:
    """The halting rule of appendix B.3, as (2, batch) numbers of outer steps.

    From the first on the halting head ends an example, and at the second it ends anyway.
    """
    rng = np.random.default_rng([settings.seed, Stream.HALTING, step])
    explores = rng.random(settings.batch) < settings.exploration
    least = rng.integers(2, max(2, settings.outer_steps) + 1, settings.batch)
    replaced = rng.random(settings.batch) < settings.replace_probability
    return np.stack([least * explores, settings.outer_steps * ~replaced])


class Numbers:
    """For each update of a stretch: the slots' seeds and limits, and the learning rate."""

    def __init__(
        self, settings: Settings, ids: np.ndarray, stretch: int, device: torch.device
    ) -> None:
        self._settings, self._ids = settings, ids
        self._by_slot = torch.zeros(stretch, 3, len(ids), dtype=torch.int64, device=device)
        self._factors = upload(np.zeros(stretch), device)
        self.row = self._by_slot.new_zeros(1)  # the update's place in its stretch

    def fill(self, steps: range) -> None:
        settings, device = self._settings, self.row.device
        seeds = torch.stack([seeds_for(settings.seed, Stream.ROLLOUT, s, self._ids) for s in steps])
        limits = np.stack([outer_step_limits(settings, step)[:, self._ids] for step in steps])
        by_slot = torch.cat([seeds[:, None], torch.from_numpy(limits)], 1)
        self._by_slot[: len(steps)] = upload(by_slot, device)
        factors = np.array([rate_factor(settings, step) for step in steps], np.float64)
        self._factors[: len(steps)] = upload(factors, device)
        self.row.zero_()

    def of_slots(self) -> Tensor:
        """(3, slots): the seeds, and the two limits."""
        return self._by_slot.index_select(0, self.row)[0]

    def take_rate_factor(self) -> Tensor:
        """And go on to the next update."""
        factor = self._factors.index_select(0, self.row)
        self.row += 1
        return factor
