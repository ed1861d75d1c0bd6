"""The endless sequence of training examples.

All randomness is a function of the seed, the slot and a counter. So a run does not depend on how
its batch is split over processes and micro-batches, and resuming needs only the counters.
"""

import enum
import functools
from typing import Any

import numpy as np
from torch import Tensor

from imr_fast import randomness
from imr_fast.core import trees
from imr_fast.core.task import overrides
from imr_fast.data.hashing import seeds_for
from imr_fast.errors import InputError
from imr_fast.evaluation.fitting import Fit
from imr_fast.training.settings import Settings


class Stream(enum.IntEnum):
    ORDER, EXAMPLE, ROLLOUT, HALTING, PROGRESSIVE, VALIDATION, MODULE = range(7)


class Sampler:
    """Epoch after epoch, one random member of each group in random order."""

    def __init__(self, fit: Fit, settings: Settings) -> None:
        self._fit, self._part, self._seed = fit, fit.data.parts[0], settings.seed
        self._bounds = self._part.bounds
        self._augments = settings.augment and overrides(fit.task, "augment")
        self._order = functools.lru_cache(maxsize=16)(self._shuffled)

    def _shuffled(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self._seed, Stream.ORDER, epoch])
        return rng.permutation(len(self._bounds) - 1)

    def draw(self, numbers: list[int]) -> tuple[Any, Tensor]:
        """The examples at these places of the sequence."""
        rngs = [np.random.default_rng([self._seed, Stream.EXAMPLE, number]) for number in numbers]
        rows = []
        for number, rng in zip(numbers, rngs, strict=True):
            epoch, place = divmod(number, len(self._bounds) - 1)
            group = self._order(epoch)[place]
            rows.append(rng.integers(self._bounds[group], self._bounds[group + 1]))
        is_dataset = self._part.labels is None
        batch = None if is_dataset else self._part.batch(np.array(rows))
        if batch is None or self._augments:
            examples, seeds = [], seeds_for(self._seed, Stream.EXAMPLE, numbers).tolist()
            with randomness.seeded(0):
                for place, (row, rng, seed) in enumerate(zip(rows, rngs, seeds, strict=True)):
                    randomness.reseed(seed)  # a Dataset or a user's task may use the global streams
                    one = trees.select(batch or self._part.batch([row]), place if batch else 0)
                    one = self._fit.task.augment(*one, rng) if self._augments else one
                    examples.append(trees.select(one, None))
            batch = self._joined(examples)
        x, target = batch
        if (classes := self._fit.classes) is not None and (largest := int(target.max())) >= classes:
            raise InputError(
                f"{self._fit.data.name}: holds the target {largest}, and the model has only "
                f"{classes} classes"
            )
        return x, target

    def _joined(self, examples: list[tuple[Any, Tensor]]) -> tuple[Any, Tensor]:
        try:
            return trees.join(examples)
        except RuntimeError as error:
            raise InputError(
                f"{self._fit.data.name}: its examples differ in shape; pad them, with negative "
                f"targets for the padding ({error})"
            ) from error
