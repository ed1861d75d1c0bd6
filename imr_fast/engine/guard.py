"""A gradient from recomputation is right only if the second pass is the first one again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from imr_fast.core import trees
from imr_fast.core.devices import can_read

VALUES = 1024  # of each tensor, that stand for it
# Relative L2, by whether it is a CPU. A GPU's sums have no fixed order, and are often in 16 bits.
TOLERANCE = {True: 1e-5, False: 2e-2}

Sample = list[Tensor]


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Guard:
    """For one rollout. It raises from the backward pass, as autograd's own version check does.

    `modules` is None for our own steps, whose results depend on nothing but `reads`. Any other's
    are also compared, since they may read anything.
    """

    def __init__(
        self, modules: Sequence[nn.Module] | None, reads: Sequence[Tensor], state: Any
    ) -> None:
        self.modules, self.compares = modules, False
        if not torch.compiler.is_compiling():
            self._versions = [(tensor, _version(tensor)) for tensor in reads]
            self.compares = modules is not None and can_read(trees.tensors(state)[0])
            self._differences: list[Tensor] = []

    def end_forward(self) -> None:
        """What the steps write to themselves, as an embedding with max_norm does, is left out."""
        if not torch.compiler.is_compiling():
            self._versions = [pair for pair in self._versions if _version(pair[0]) == pair[1]]

    def check_versions(self) -> None:
        for tensor, version in self._versions:
            if _version(tensor) != version:
                raise RuntimeError(
                    f"a weight or an input of shape {tuple(tensor.shape)} has been modified by an "
                    "inplace operation since the rollout began, and its gradient needs it as it "
                    "was; call backward() first, or change a copy"
                )

    def sample(self, result: Any) -> Sample:
        found = []
        for part in trees.tensors(result) if self.compares else ():
            if part.is_floating_point() and part.layout == torch.strided:
                values = part.detach().reshape(-1)
                found.append(values[:: len(values) // VALUES | 1].float().nan_to_num(0, 0, 0))
        return found

    def compare(self, result: Any, first: Sample, slack: float = 0) -> None:
        """Within a backward pass. The verdict is read once, at its end."""
        for now, then in zip(self.sample(result), first, strict=True):
            if not self._differences:
                torch.autograd.Variable._execution_engine.queue_callback(self._conclude)
            allowed = max(slack, TOLERANCE[now.is_cpu]) * then.norm()
            self._differences.append((now - then).norm() > allowed)

    def _conclude(self) -> None:
        differences, self._differences = self._differences, []
        if torch.stack([each.to(differences[0].device) for each in differences]).any():
            raise RuntimeError(
                "the step or the head gave another result when it was recomputed, so this gradient "
                "is wrong. It may draw from a generator of its own or from Python's, count its "
                "calls, or read something that changed before backward(); pass lean=False"
            )
