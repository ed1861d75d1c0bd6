"""The examples in training, one in each slot of the batch, with the states that they carry."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast import distributed
from imr_fast.core import trees
from imr_fast.core.reasoner import Reasoner, device_of
from imr_fast.core.state import State
from imr_fast.data.hashing import seeds_for
from imr_fast.engine.trajectory import Trajectory
from imr_fast.errors import InputError
from imr_fast.evaluation.fitting import Fit
from imr_fast.training.sampler import Sampler, Stream
from imr_fast.training.settings import Settings


def _stored_name(path: str) -> str:
    return f"state{path or '.0'}"


class Slots:
    """This process's slots. Slot s takes places s, s + batch, ... of the sampler's sequence."""

    def __init__(self, model: Reasoner, fit: Fit, settings: Settings) -> None:
        if settings.batch < distributed.world_size():
            raise InputError(f"a batch of {settings.batch} is too small for so many processes")
        self._settings, self._device = settings, device_of(model)
        self._sampler = Sampler(fit, settings)
        shares = np.array_split(np.arange(settings.batch), distributed.world_size())
        self.ids = shares[distributed.rank()]
        self.finished = np.zeros(len(self.ids), np.int64)  # examples that each has been through
        self.outer_steps = np.zeros(len(self.ids), np.int64)  # inner loops run on its present one
        x, self.target = self._examples(np.arange(len(self.ids)))
        self.trajectory = Trajectory(model, x, noise=settings.noise)

    def _examples(self, rows: np.ndarray) -> tuple[Any, Tensor]:
        numbers = self.finished[rows] * self._settings.batch + self.ids[rows]
        return trees.to(self._sampler.draw(numbers.tolist()), self._device)

    def micro_batches(self) -> list[slice]:
        size = self._settings.micro_batch or len(self.ids)
        return [slice(first, first + size) for first in range(0, len(self.ids), size)]

    def seeds(self, step: int) -> Tensor:
        return seeds_for(self._settings.seed, Stream.ROLLOUT, step, self.ids)

    def _refill(self, rows: np.ndarray) -> None:
        if len(rows):
            x, self.target[rows] = self._examples(rows)
            self.trajectory = self.trajectory.refill(rows, x)

    def replace(self, done: np.ndarray) -> None:
        """Put the next examples in the slots that are `done`."""
        self.finished[done] += 1
        self.outer_steps[done] = 0
        self._refill(np.flatnonzero(done))

    def gathered(self) -> dict[str, Tensor]:
        """The counters and states of all processes' slots."""
        mine = {"finished": self.finished, "outer_steps": self.outer_steps}
        stored = {name: torch.tensor(counts) for name, counts in mine.items()}
        for path, part in trees.named_leaves(self.trajectory.state).items():
            stored |= {} if part is None else {_stored_name(path): part.cpu()}
        return trees.join(distributed.gather(stored))

    def restore(self, stored: dict[str, Tensor], like: State) -> None:
        """`like` is any state of the model."""
        mine = {name: tensor[self.ids] for name, tensor in stored.items()}
        self.finished, self.outer_steps = (mine.pop(k).numpy() for k in ("finished", "outer_steps"))

        def part(path: str, leaf: Tensor | None) -> Tensor | None:
            if leaf is not None and _stored_name(path) not in mine:
                raise InputError(f"the run's states have no part {path!r}, and this model's do")
            return None if leaf is None else mine[_stored_name(path)].to(self._device)

        x, self.target = self._examples(np.arange(len(self.ids)))
        old, state = self.trajectory, trees.map_named(part, like) if mine else None
        self.trajectory = Trajectory(
            old.model, x, state=state, noise=old.noise, backend=old.backend
        )
        self._refill(np.flatnonzero(self.outer_steps == 0))
