"""The early-stopping rule: has an example's measure settled? docs/evaluation.md explains it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from imr_fast.core.answers import Answers
from imr_fast.core.devices import upload
from imr_fast.core.state import by_example, measured_parts, per_example
from imr_fast.core.watch import Watch
from imr_fast.engine.trajectory import Trajectory
from imr_fast.evaluation.options import Options
from imr_fast.kernels.distances import largest

TOLERANCE = 0.05  # of the state's window mean, in the relative L∞ norm
MARGIN = 4  # each cell's margin, in units of its movement between windows
HISTORY = 4  # window means that are kept, newest first


@dataclass
class History:
    """Each example's window means, newest first."""

    logits: list[Tensor]
    states: list[Tensor]
    windows: Tensor  # how many of them are real

    @classmethod
    def empty(cls, trajectory: Trajectory) -> "History":
        """Every batch has the same tensors, so that a new one can join an old one."""
        logits, size = (
            trajectory.last_logits(),
            sum(p[0].numel() for p in measured_parts(trajectory.state)),
        )
        states, windows = logits.new_zeros(len(logits), size), logits.new_zeros(len(logits))
        return cls([torch.zeros_like(logits)] * HISTORY, [states] * HISTORY, windows)

    def after(self, watch: Watch, trajectory: Trajectory) -> "History":
        observed = watch.sums[0] if watch.observed is None else watch.observed
        logits = trajectory.dynamics.readout(observed)[0].clone()
        state = torch.cat([by_example(part) for part in watch.sums], 1)
        return History([logits, *self.logits[:-1]], [state, *self.states[:-1]], self.windows + 1)


def shift_of(logits: Tensor, earlier: Tensor | float) -> Tensor:
    """A class that is masked with −∞ in both has not moved."""
    return (logits - earlier).where(logits != earlier, 0)


def settled(history: History, answers: Answers, reached: np.ndarray, options: Options) -> Tensor:
    logits, states, windows = history.logits, history.states, history.windows
    depths, prediction = upload(reached, windows.device), answers.predict(logits[0])

    def survives(shift: Tensor) -> Tensor:
        return answers.differences(answers.predict(logits[0] + shift), prediction) == 0

    scale = largest(states[0]) + 1e-8
    moved = {lag: largest(states[0] - states[lag]) / scale for lag in range(1, HISTORY)}
    shifts = {lag: shift_of(logits[0], logits[lag]) for lag in range(1, HISTORY)}
    calm = (windows >= 3) & (moved[1] < TOLERANCE)
    for lag in (1, 2):
        calm &= survives(MARGIN * shifts[lag]) & survives(-MARGIN * shifts[lag])

    # What movement is left could be a slow drift. It is none if it turns instead of going on the
    # same way, unless it is shrinking so fast that a drift could lie hidden beneath it.
    new, old = states[0] - states[1], states[1] - states[2]
    new_size, old_size = new.norm(dim=1), old.norm(dim=1)
    jitters = (torch.linalg.vecdot(new, old) < 0.5 * new_size * old_size) & (
        4 * new_size > old_size
    )
    # A drift has the same rate over every lag, so the lag with the least is a bound on it.
    harmless = torch.zeros_like(calm)
    for lag in range(1, HISTORY):
        ahead = (options.depth - depths) / (options.window * lag)
        harmless |= (
            (windows > lag)
            & (jitters | (ahead * moved[lag] < TOLERANCE))
            & survives(per_example(ahead.to(logits[0]), logits[0]) * shifts[lag])
        )
    return calm & harmless
