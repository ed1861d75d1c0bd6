"""What is known about one trajectory."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from imr_fast.core.flags import NON_FINITE

RESIDUAL_WINDOW = 64  # eq. 24
FIXED_BELOW = 0.05
CHAOS_ABOVE = 0.01  # nats an update; a cycle that never closes has 0, give or take 1 / depth
CONVERGENCE_WINDOW = 9  # upstream's last three outer steps, of three updates each


@dataclass(frozen=True)
class Ending:
    """Its tensors are a batch of one, on the CPU. A non-finite trajectory may have none."""

    stopped_by: str | None
    mean_logits: Tensor | None
    predictions: dict[str, Tensor]  # by readout


def _nothing() -> np.ndarray:
    return np.zeros(0)


@dataclass
class Track:
    """Until `close`, it only notes its row in each window's figures."""

    index: int  # of the example, in its part of the data
    restart: int
    depth: int = 0  # updates that were computed for it
    flags: np.ndarray = field(default_factory=_nothing)  # one for each depth
    measures: np.ndarray = field(default_factory=_nothing)  # (depths, measures, readouts)
    residuals: np.ndarray = field(default_factory=_nothing)  # the newest, eq. 23
    logit_changes: np.ndarray = field(default_factory=_nothing)  # the newest
    period: int | None = None
    lyapunov: float | None = None
    backends: set[str] = field(default_factory=set)  # the choice may change with the batch's size
    ending: Ending | None = None
    _windows: list[tuple[dict[str, np.ndarray], int]] = field(default_factory=list)

    @classmethod
    def filler(cls) -> "Track":
        return cls(0, 0, ending=Ending(None, None, {}))

    @property
    def finite(self) -> bool:
        return not (self.flags[-1] & NON_FINITE)

    def record(self, figures: dict[str, np.ndarray], row: int, steps: int, backend: str) -> None:
        self._windows.append((figures, row))
        self.depth += steps
        self.backends.add(backend)

    def close(self, returns_within: float) -> None:
        def pieces(name: str) -> list[np.ndarray]:
            return [figures[name][row] for figures, row in self._windows if name in figures]

        self.flags, self.measures = map(np.concatenate, (pieces("flags"), pieces("measures")))
        if distances := pieces("distances")[-RESIDUAL_WINDOW:]:
            self.residuals = np.concatenate(distances)[-RESIDUAL_WINDOW:, 0]
            self.period = find_period(distances[-1][:, 1], returns_within)
        if changes := pieces("changes")[-CONVERGENCE_WINDOW:]:
            self.logit_changes = np.concatenate(changes)[-CONVERGENCE_WINDOW:]
        if exponents := pieces("lyapunov"):
            self.lyapunov = float(exponents[0][0])
        self._windows = []

    def extend(self, flags: np.ndarray, measures: np.ndarray) -> None:
        """Add depths that were not computed."""
        self.flags = np.append(self.flags, flags.astype(np.uint8))
        self.measures = np.concatenate([self.measures, measures])


def find_period(distances: np.ndarray, tolerance: float) -> int | None:
    """The shortest period, from the distances to one state of the states that follow it."""
    returns = distances < tolerance
    for period in np.flatnonzero(returns) + 1:
        if returns[period - 1 :: period].all():
            return int(period)
    return None
