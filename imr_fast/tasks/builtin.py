"""What the built-in tasks add to Task: a name, and rules that judge whole batches as arrays."""

import abc
from typing import Any

import numpy as np
from torch import Tensor

from imr_fast.core.task import Task, overrides
from imr_fast.core.tensors import select_rows
from imr_fast.data.hashing import plain_signatures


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
