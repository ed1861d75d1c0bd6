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
from imr_fast.core.reasoner import Reasoner
from imr_fast.core.task import overrides
from imr_fast.data.hashing import host_seeds
from imr_fast.errors import InputError, naming
from imr_fast.evaluation.fitting import Fit, check_values
from imr_fast.tasks.builtin import RuledTask
from imr_fast.training.settings import Settings


class Stream(enum.IntEnum):
    ORDER, EXAMPLE, ROLLOUT, HALTING, PROGRESSIVE, VALIDATION, MODULE = range(7)


class Sampler:
    """Epoch after epoch, one random member of each group in random order."""

    def __init__(self, model: Reasoner, fit: Fit, settings: Settings) -> None:
        self._fit, self._part, self._seed = fit, fit.data.parts[0], settings.seed
        self._model, self._bounds = model, self._part.bounds
        self._shapes: list[Any] = []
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
        if batch is not None and self._augments and isinstance(self._fit.task, RuledTask):
            batch = self._fit.task.augment_all(*batch, rngs)
        elif batch is None or self._augments:
            examples, seeds = [], host_seeds(self._seed, Stream.EXAMPLE, numbers).tolist()
            with randomness.seeded(0):
                for place, (row, rng, seed) in enumerate(zip(rows, rngs, seeds, strict=True)):
                    randomness.reseed(seed)  # a Dataset or a user's task may use the global streams
                    one = trees.select(batch or self._part.batch([row]), place if batch else 0)
                    one = self._fit.task.augment(*one, rng) if self._augments else one
                    examples.append(trees.select(one, None))
            self._check_shapes(examples)
            batch = trees.join(examples)
        with naming(self._fit.data.name):
            check_values(self._model, batch[0], batch[1], self._fit.classes)
        return batch

    def _check_shapes(self, examples: list[tuple[Any, Tensor]]) -> None:
        for example in examples:
            shapes = [tuple(part.shape[1:]) for part in trees.tensors(example)]
            self._shapes = self._shapes or shapes
            if shapes != self._shapes:
                raise InputError(
                    f"{self._fit.data.name}: its examples differ in shape; pad them, with negative "
                    f"targets for the padding ({self._shapes} and {shapes})"
                )
