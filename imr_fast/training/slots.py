"""The examples in training, one in each slot of the batch, with the states that they carry.

All randomness is a function of the seed, the slot and a counter. So a run does not depend on how
its batch is split over processes and micro-batches, and resuming needs only the counters.
"""

import enum
import functools

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from imr_fast import distributed
from imr_fast.data import sudoku
from imr_fast.data.dataset import IGNORE, DataSet
from imr_fast.data.hashing import seeds_for
from imr_fast.errors import InputError
from imr_fast.kernels.loop import State
from imr_fast.training.settings import Settings


class Stream(enum.IntEnum):
    ORDER, EXAMPLE, ROLLOUT, HALTING, PROGRESSIVE, VALIDATION = range(6)


class Sampler:
    """An endless sequence: epoch after epoch, one random member of each group in random order."""

    def __init__(self, data: DataSet, settings: Settings) -> None:
        self._part, self._bounds, self._seed = data.parts[0], data.parts[0].bounds, settings.seed
        self._augment = settings.augment and data.kind == "sudoku"
        self._order = functools.lru_cache(maxsize=16)(self._shuffled)

    def _shuffled(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self._seed, Stream.ORDER, epoch])
        return rng.permutation(len(self._bounds) - 1)

    def draw(self, numbers: list[int]) -> tuple[Tensor, Tensor]:
        """The examples at these places of the sequence."""
        rngs = [np.random.default_rng([self._seed, Stream.EXAMPLE, number]) for number in numbers]
        rows = []
        for number, rng in zip(numbers, rngs, strict=True):
            epoch, place = divmod(number, len(self._bounds) - 1)
            group = self._order(epoch)[place]
            rows.append(rng.integers(self._bounds[group], self._bounds[group + 1]))
        x, target = self._part.batch(np.array(rows))
        for row, rng in enumerate(rngs if self._augment else ()):
            cells, digits = sudoku.symmetry(self._part.size or 0, rng)
            tokens = torch.from_numpy(np.concatenate([[0], digits + 1, [IGNORE]]))
            x[row], target[row] = tokens[x[row, cells]], tokens[target[row, cells]]
        return x, target


class Slots:
    """This process's slots. Slot s takes places s, s + batch, ... of the sampler's sequence."""

    def __init__(self, data: DataSet, settings: Settings, device: torch.device) -> None:
        if settings.batch < distributed.world_size():
            raise InputError(f"a batch of {settings.batch} is too small for so many processes")
        self._settings, self._device, self._sampler = settings, device, Sampler(data, settings)
        shares = np.array_split(np.arange(settings.batch), distributed.world_size())
        self.ids = shares[distributed.rank()]
        self.finished = np.zeros(
            len(self.ids), np.int64
        )  # examples that each slot has been through
        self.outer_steps = np.zeros(len(self.ids), np.int64)  # inner loops run on its present one
        self.state: State | None = None
        self.x, self.target = self._examples(np.arange(len(self.ids)))

    def _examples(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        numbers = self.finished[rows] * self._settings.batch + self.ids[rows]
        x, target = self._sampler.draw(numbers.tolist())
        return x.to(self._device), target.to(self._device)

    def micro_batches(self) -> list[slice]:
        size = self._settings.micro_batch or len(self.ids)
        return [slice(first, first + size) for first in range(0, len(self.ids), size)]

    def seeds(self, step: int) -> Tensor:
        return seeds_for(self._settings.seed, Stream.ROLLOUT, step, self.ids)

    def replace(self, done: np.ndarray) -> None:
        """Put the next examples in the slots that are `done`."""
        if len(rows := np.flatnonzero(done)):
            self.finished[rows] += 1
            self.outer_steps[rows] = 0
            self.x[rows], self.target[rows] = self._examples(rows)

    def gathered(self) -> dict[str, Tensor]:
        """The counters and states of all processes' slots."""
        mine = {
            "finished": torch.tensor(self.finished),
            "outer_steps": torch.tensor(self.outer_steps),
        }
        parts = [] if self.state is None else tree_leaves(self.state)
        mine |= {f"state.{index}": part.cpu() for index, part in enumerate(parts)}
        return tree_map(lambda *shares: torch.cat(shares), *distributed.gather(mine))

    def restore(self, stored: dict[str, Tensor]) -> None:
        mine = {name: tensor[self.ids] for name, tensor in stored.items()}
        self.finished, self.outer_steps = (
            mine.pop("finished").numpy(),
            mine.pop("outer_steps").numpy(),
        )
        parts = tuple(mine[f"state.{index}"].to(self._device) for index in range(len(mine)))
        self.state = parts if len(parts) > 1 else next(iter(parts), None)
        self.x, self.target = self._examples(np.arange(len(self.ids)))
