"""What the built-in tasks add to Task: a name, rules that judge whole batches, and hashes.

A puzzle's hash is the same under its symmetries, and tells whether a model was trained on it.
"""

import abc
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast.core.model import provenance_of
from imr_fast.core.task import Task, overrides
from imr_fast.core.tensors import select_rows
from imr_fast.data.dataset import DataSet, Part, chunks, plain_signatures


class BuiltinTask(Task):
    """A task that files and the command line know by its name."""

    name: str
    title: str  # in messages


class Classes(BuiltinTask):
    """The task of data that obeys no rules that we know."""

    name = "classes"
    title = "classes"


class RuledTask(BuiltinTask, abc.ABC):
    """A task whose rules tell its data from any other. Its own methods take batches on the CPU."""

    solving_depth = 256
    has_symmetric_groups = False  # whether `signatures` equates the members of a group

    @abc.abstractmethod
    def has_shape(self, x: Tensor, target: Tensor) -> bool:
        """Tell whether these examples could be of this task at all."""

    @abc.abstractmethod
    def are_valid(self, x: Tensor, predictions: Tensor) -> list[bool | None]:
        """Tell whether each answer obeys the rules. None stands for an input that is no puzzle."""

    @abc.abstractmethod
    def traits(self, x: Tensor) -> dict[str, list[Any]]:
        """Return each trait's value for each example, or None where an example lacks it."""

    def augment_all(
        self, x: Tensor, target: Tensor, rngs: list[np.random.Generator]
    ) -> tuple[Tensor, Tensor]:
        """Return a random variant of each example, fast enough to keep up with a GPU."""
        return x, target

    def signatures(self, inputs: np.ndarray) -> np.ndarray:
        """Hash each input, so that the symmetries of one puzzle are equal."""
        return plain_signatures(inputs)

    def solution(self, logits: Tensor, x: Tensor) -> Tensor:
        """Return the prediction that `solve` checks. It may use what the input already says."""
        return self.predict(logits, x)

    def obeys(self, x: Tensor, target: Tensor) -> bool:
        """Tell whether all labels are valid answers. Unscored cells count as the input's."""
        if not self.has_shape(x, target):
            return False
        if x.shape == target.shape:
            target = target.where(target >= 0, x.to(target))
        return all(self.are_valid(x, target))

    def is_valid(self, x: Tensor, prediction: Tensor) -> bool | None:
        return self.are_valid(x[None], prediction[None])[0]

    def groups(self, x: Tensor, target: Tensor) -> dict[str, Any]:
        return {name: value for name, (value,) in self.traits(x[None]).items() if value is not None}

    def augment(self, x: Tensor, target: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        x, target = self.augment_all(x[None], target[None], [rng])
        return x[0], target[0]


def validity(task: Task, x: Any, predictions: Tensor) -> list[bool | None]:
    """Return `task.is_valid` for each example of a batch on the CPU."""
    if isinstance(task, RuledTask):
        return task.are_valid(x, predictions)
    if not overrides(task, "is_valid"):
        return [None] * len(predictions)
    verdicts = [task.is_valid(select_rows(x, row), each) for row, each in enumerate(predictions)]
    return [None if verdict is None else bool(verdict) for verdict in verdicts]


def traits(task: Task, x: Any, target: Tensor) -> dict[str, list[Any]]:
    """Return `task.groups` of a batch on the CPU: by name, each example's value or None."""
    if isinstance(task, RuledTask):
        return task.traits(x)
    if not overrides(task, "groups"):
        return {}
    found = [task.groups(select_rows(x, row), each) for row, each in enumerate(target)]
    names = dict.fromkeys(name for groups in found for name in groups)
    return {str(name): [groups.get(name) for groups in found] for name in names}


# Which examples a model was trained on

MOST_HASHES = 2**20  # examples whose hashes go into a checkpoint

Seen = Mapping[str, Tensor]  # sorted int64 hashes, by their kind


def _kind(task: Task) -> str:
    return task.name if isinstance(task, RuledTask) and task.has_symmetric_groups else "plain"


def signatures(task: Task, part: Part) -> np.ndarray | None:
    """Hash each input, alike for the symmetries of one puzzle. Return None for a pytree."""
    if not part.is_one_array:
        return None
    if part.lengths is not None:  # without the padding, which depends on the other examples
        hashes = [
            plain_signatures(part.inputs[row : row + 1][:, :length])
            for row, length in enumerate(part.lengths)
        ]
    else:
        hash_rows = task.signatures if isinstance(task, RuledTask) else plain_signatures
        hashes = [hash_rows(rows) for _, rows in chunks(part.inputs)]
    found = np.concatenate(hashes).view(np.int64)
    return found + part.puzzles.identifiers if part.is_identified and part.puzzles else found


def distinct(task: Task, part: Part) -> Part:
    """Leave out the members of a group that have the first one's hash."""
    return part if _kind(task) == "plain" else part.select(part.bounds[:-1])


def seen_after(earlier: Seen, task: Task, part: Part) -> Seen:
    """Return the hashes that a model which knew `earlier` knows once it is trained on `part`."""
    part = distinct(task, part)
    new = signatures(task, part) if len(part) <= MOST_HASHES else None
    if new is None:
        return earlier
    known = earlier.get(_kind(task), torch.zeros(0, dtype=torch.int64))
    return {**earlier, _kind(task): torch.from_numpy(np.union1d(known.numpy(), new))}


def count_seen(model: Any, task: Task, data: DataSet) -> int | None:
    """Count the examples that the model was trained on. Return None where nothing tells."""
    seen = provenance_of(model).trained_on.get(_kind(task))
    if seen is None:
        return None
    found = [signatures(task, part) for part in data.parts]
    known = [each for each in found if each is not None]
    return int(np.isin(np.concatenate(known), seen.numpy()).sum()) if known else None
