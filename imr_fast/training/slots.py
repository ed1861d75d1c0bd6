"""The examples in training, one in each slot of the batch, with the states that they carry."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast import distributed
from imr_fast.core import trees
from imr_fast.core.reasoner import Reasoner, device_of
from imr_fast.core.state import State
from imr_fast.errors import InputError
from imr_fast.evaluation.fitting import Fit
from imr_fast.training.memory import check_room
from imr_fast.training.queues import Examples, Numbers
from imr_fast.training.sampler import Sampler
from imr_fast.training.settings import Settings


def _stored_name(path: str) -> str:
    return f"state{path or '.0'}"


def keep(kept: State | None, parts: list[State]) -> State:
    """The micro-batches' states as one. It stays in the place of `kept`, for a graph's sake."""
    whole = trees.map_tensors(Tensor.detach, trees.join(parts))
    return whole if kept is None else trees.map_tensors(Tensor.copy_, kept, whole)


def own_slots(batch: int) -> np.ndarray:
    """The places in the batch that this process takes."""
    return np.array_split(np.arange(batch), distributed.world_size())[distributed.rank()]


class Slots:
    """This process's slots. Their tensors are on the device, and change only in place."""

    def __init__(self, model: Reasoner, fit: Fit, settings: Settings) -> None:
        if settings.batch < distributed.world_size():
            raise InputError(f"a batch of {settings.batch} is too small for so many processes")
        self.ids, device = own_slots(settings.batch), device_of(model)
        each = sum(part.nbytes for part in trees.tensors((fit.samples[0].x, fit.samples[0].state)))
        check_room(f"a batch of {settings.batch:,}", 2 * each * len(self.ids), device, "--batch")
        self.queue = Examples(Sampler(model, fit, settings), settings.batch, self.ids, device)
        self.numbers = Numbers(settings, self.ids, self.queue.stretch, device)
        # The examples that each has been through, and the inner loops run on its present one.
        self.finished, self.outer_steps = torch.zeros(2, len(self.ids), device=device).long()
        self.known_finished = np.zeros(len(self.ids), np.int64)  # when the host last read them
        self.state: State | None = None

    def examples(self, rows: slice = slice(None)) -> tuple[Any, Tensor]:
        return self.queue.at(self.finished, rows)

    def replace(self, done: Tensor) -> None:
        """The slots that are `done` go on to their next example."""
        self.finished += done
        self.outer_steps.masked_fill_(done, 0)

    def gathered(self) -> dict[str, Tensor]:
        """The counters and states of all processes' slots."""
        stored = {"finished": self.finished, "outer_steps": self.outer_steps}
        for path, part in trees.named_leaves(self.state).items():
            stored |= {} if part is None else {_stored_name(path): part}
        return trees.join(distributed.gather({name: t.cpu() for name, t in stored.items()}))

    def restore(self, stored: dict[str, Tensor], like: State) -> None:
        """`like` is any state of the model."""
        mine = {name: tensor[self.ids] for name, tensor in stored.items()}
        self.known_finished = mine["finished"].numpy()
        self.finished.copy_(mine.pop("finished"))
        self.outer_steps.copy_(mine.pop("outer_steps"))

        def part(path: str, leaf: Tensor | None) -> Tensor | None:
            if leaf is not None and _stored_name(path) not in mine:
                raise InputError(f"the run's states have no part {path!r}, and this model's do")
            return None if leaf is None else mine[_stored_name(path)].to(self.finished.device)

        self.state = trees.map_named(part, like) if mine else None
