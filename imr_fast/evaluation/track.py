"""What is known about one trajectory."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from imr_fast.core.flags import NON_FINITE

RESIDUAL_WINDOW = 64  # eq. 24
FIXED_BELOW = 0.05
CONVERGENCE_WINDOW = 9  # upstream's last three outer steps, of three updates each


@dataclass(frozen=True)
class Ending:
    """Its tensors are a batch of one, on the CPU."""

    stopped_by: str | None
    mean_logits: Tensor
    predictions: dict[str, Tensor]  # by readout


@dataclass
class Track:
    index: int  # of the example, in its part of the data
    restart: int
    depth: int = 0  # updates really computed
    flags: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))  # one for each depth
    residuals: np.ndarray = field(default_factory=lambda: np.zeros(0))  # the newest, eq. 23
    logit_changes: np.ndarray = field(default_factory=lambda: np.zeros(0))  # the newest
    period: int | None = None
    backends: set[str] = field(default_factory=set)  # the choice may change with the batch's size
    ending: Ending | None = None
    _measures: list[np.ndarray] = field(default_factory=list)

    @property
    def measures(self) -> np.ndarray:
        """(depths, measures, readouts)."""
        if len(self._measures) > 1:
            self._measures = [np.concatenate(self._measures)]
        return self._measures[0]

    @property
    def finite(self) -> bool:
        return not (self.flags[-1] & NON_FINITE)

    def extend(self, flags: np.ndarray, measures: np.ndarray) -> None:
        """Add depths, whether they were computed or not."""
        self.flags = np.append(self.flags, flags.astype(np.uint8))
        self._measures.append(measures.copy())

    def record(
        self,
        flags: np.ndarray,
        measures: np.ndarray,
        residuals: np.ndarray,
        logit_changes: np.ndarray,
    ) -> None:
        # Once non-finite, always so: a ReLU or a tanh can hide an overflow again.
        self.extend(flags | np.maximum.accumulate(flags & NON_FINITE), measures)
        self.depth += len(flags)
        self.residuals = np.append(self.residuals, residuals)[-RESIDUAL_WINDOW:]
        self.logit_changes = np.append(self.logit_changes, logit_changes)[-CONVERGENCE_WINDOW:]


def find_period(distances: np.ndarray, tolerance: float) -> int | None:
    """The shortest period, from the distances to one state of the states that follow it."""
    returns = distances < tolerance
    for period in np.flatnonzero(returns) + 1:
        if returns[period - 1 :: period].all():
            return int(period)
    return None
