"""What the built-in tasks add to Task."""

import abc

import numpy as np
from torch import Tensor

from imr_fast.core.task import Task
from imr_fast.data.splitting import plain_signatures


class RuledTask(Task, abc.ABC):
    """A task whose rules tell its data from any other."""

    title: str  # in messages
    solving_depth = 256
    has_symmetric_groups = False  # whether `signatures` equates the members of a group

    @abc.abstractmethod
    def has_shape(self, x: Tensor, target: Tensor) -> bool:
        """Whether one example could be of this task at all."""

    def obeys(self, x: Tensor, target: Tensor) -> bool:
        """Whether the label is a valid answer. Cells that are not scored count as the input's."""
        answer = target.where(target >= 0, x.to(target)) if x.shape == target.shape else target
        return self.has_shape(x, target) and bool(self.is_valid(x, answer))

    def solution(self, logits: Tensor, x: Tensor) -> Tensor:
        """The prediction that `solve` checks. It may use what the input already says."""
        return self.predict(logits, x)

    def augment_all(
        self, x: Tensor, target: Tensor, rngs: list[np.random.Generator]
    ) -> tuple[Tensor, Tensor]:
        """`augment` for a batch, fast enough to keep up with a GPU."""
        return x, target

    def augment(self, x: Tensor, target: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        x, target = self.augment_all(x[None], target[None], [rng])
        return x[0], target[0]

    def signatures(self, inputs: np.ndarray) -> np.ndarray:
        return plain_signatures(inputs)
