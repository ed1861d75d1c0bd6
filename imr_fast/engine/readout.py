"""Reading logits from a trajectory's running sum."""

from dataclasses import dataclass

from torch import Tensor

from imr_fast.core.dynamics import Dynamics
from imr_fast.core.state import per_example


@dataclass(frozen=True)
class Readout:
    """The model's head on the mean over depths burn_in + 1 onwards: eq. 6, or eq. 22.

    Until the burn-in is over, the window holds only the newest state.
    """

    burn_in: int = 0

    def terms(self, depth: int | Tensor) -> int | Tensor:
        """The states in the window, at one depth or at each example's."""
        count = depth - self.burn_in
        return count.clamp(min=1) if isinstance(count, Tensor) else max(1, count)

    def mean(
        self, dynamics: Dynamics, total: Tensor, depth: int | Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The logits and the halting logit."""
        terms = self.terms(depth)
        if isinstance(terms, Tensor):
            terms = per_example(terms.to(total), total)
        return dynamics.readout(total / terms)
