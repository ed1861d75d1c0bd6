"""What is known about one trajectory."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from imr_fast.kernels.flags import NON_FINITE

RESIDUAL_WINDOW = 64  # eq. 24
FIXED_BELOW = 0.05
CONVERGENCE_WINDOW = 9  # upstream's last three outer steps, of three updates each


@dataclass
class Track:
    index: int  # of the example, in its part of the data
    restart: int
    depth: int = 0  # updates really computed
    flags: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))  # one for each depth
    residuals: np.ndarray = field(default_factory=lambda: np.zeros(0))  # the newest, eq. 23
    logit_changes: np.ndarray = field(default_factory=lambda: np.zeros(0))  # the newest
    period: int | None = None
    windows: int = 0  # whole windows that the stopping rule has seen
    backends: set[str] = field(default_factory=set)  # the choice may change with the batch's size

    # Set when the trajectory ends.
    stopped_by: str | None = None
    mean_logits: Tensor | None = None
    answers: dict[str, np.ndarray] = field(default_factory=dict)  # by readout

    @property
    def finite(self) -> bool:
        return not (self.flags[-1] & NON_FINITE)

    def record(self, flags: np.ndarray, residuals: np.ndarray, logit_changes: np.ndarray) -> None:
        # Once non-finite, always so: a ReLU or a tanh can hide an overflow again.
        flags = flags | np.maximum.accumulate(flags & NON_FINITE)
        self.depth += len(flags)
        self.flags = np.append(self.flags, flags.astype(np.uint8))
        self.residuals = np.append(self.residuals, residuals)[-RESIDUAL_WINDOW:]
        self.logit_changes = np.append(self.logit_changes, logit_changes)[-CONVERGENCE_WINDOW:]


def find_period(distances: np.ndarray, tolerance: float) -> int | None:
    """The shortest period, from the distances to one state of the states that follow it."""
    returns = distances < tolerance
    for period in np.flatnonzero(returns) + 1:
        if returns[period - 1 :: period].all():
            return int(period)
    return None
