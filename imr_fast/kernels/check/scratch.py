"""Scratch tensors for a trial run of one operation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from imr_fast.core.state import wide
from imr_fast.kernels.variants import Case
from imr_fast.kernels.workspace import Ending

DISTINCT = 2  # examples; a batch repeats them, so a small run in float64 judges a large one


@dataclass
class Trial:
    run: Callable[[], object]  # what is timed
    results: Callable[[], list[Tensor]]  # of a first run; the first of them is by example
    replayable: bool = True  # whether `run` is part of a CUDA graph in real use
    slack: Sequence[float] = ()  # further error that each result may have


class Scratch:
    """The same numbers for every variant and dtype, from a random stream of its own."""

    def __init__(
        self, case: Case, dtype: torch.dtype, copies: int = 1, poisoned: bool = False
    ) -> None:
        self.sizes, self.dtype, self.device, self.copies = case.sizes, dtype, case.device, copies
        self._rounded_to, self._poisoned = case.dtype, poisoned
        self._generator = torch.Generator().manual_seed(0)

    def _draw(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.to(self.device, self._rounded_to).to(self.dtype)

    def batch(self, *shape: int) -> Tensor:
        """If `poisoned`, the first example of the first batch drawn holds one NaN."""
        values = self._draw(DISTINCT, *shape)
        if self._poisoned:
            values[0].view(-1)[values[0].numel() // 2], self._poisoned = torch.nan, False
        return values.repeat(self.copies, *[1] * len(shape))

    def states(self) -> Tensor:
        return self.batch(self.sizes.positions, self.sizes.width)

    def seeds(self) -> Tensor:
        return (torch.arange(1, DISTINCT + 1, device=self.device) * 0x1234_5678_9ABC).repeat(
            self.copies
        )

    def weight(self, *shape: int) -> Tensor:
        # A power of two, so that the weight stays exact in the case's dtype.
        scale = 2.0 ** -round(math.log2(math.prod(shape[1:])) / 2)
        return (self._draw(*shape).to(wide(self.dtype)) * scale).requires_grad_()

    def ending(self) -> Ending:
        """With noise so large that a wrong stream cannot hide behind the rounding."""
        h, other, injected = (self.states() for _ in range(3))
        stream, following = torch.full((2, 4), 7, device=self.device)
        total = self.states().to(wide(self.dtype))
        tensors = h, other, injected, total, self.seeds(), stream, following
        return Ending(*tensors, damping=0.95, noise=0.25, injects=1.0, sums=1.0)

    def with_gradient(
        self, function: Callable[[], Tensor], inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> Trial:
        """A forward and a backward pass."""
        probes: list[Tensor] = []

        def run() -> list[Tensor]:
            with torch.enable_grad():
                out = function()
            if not probes:  # small, so that a large batch's sum fits float16
                probes.append(self.batch(*out.shape[1:]) / 64)
            # Packed weights are made once, and each run goes back through them.
            found = torch.autograd.grad(out, [*inputs, *weights], probes, retain_graph=True)
            return [out.detach(), *found]

        def results() -> list[Tensor]:
            found, split = run(), 1 + len(inputs)
            return found[:split] + [gradient / self.copies for gradient in found[split:]]

        return Trial(run, results, replayable=False)
