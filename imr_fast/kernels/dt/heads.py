"""The running sums of a Deep Thinking loop that applies its heads one after the other."""

from collections.abc import Sequence

import torch
from torch import Tensor

from imr_fast.core.loop import Head, Loop
from imr_fast.kernels.dt.reference import Kernels


class HeadsLoop(Loop):
    rule = "pixels"
    _kernels: Kernels
    _added: Sequence[tuple[Tensor, Tensor]] = ()

    def _new_sums(self) -> tuple[Tensor, Tensor]:
        batch, _, height, width = self.state.shape
        total = self.state.new_zeros(batch, 2, height, width, dtype=torch.float32)
        return total, torch.zeros_like(total)

    def add_heads(self, heads: Sequence[Head]) -> None:
        self._kernels = self._kernels.with_heads(heads)
        self._added = [*self._added, *(self._new_sums() for _ in heads)]

    def sums(self, head: int) -> tuple[Tensor | None, Tensor | None]:
        return self._added[head - 1] if head else (self.total, self.last)
