"""The early-stopping rule: has an example's measure settled? docs/evaluation.md explains it."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from imr_fast.evaluation.batch import Batch, per_example
from imr_fast.kernels.distances import largest
from imr_fast.kernels.loop import wide

TOLERANCE = 0.05  # of the state's window mean, in the relative L∞ norm
MARGIN = 4  # each cell's margin, in units of its movement between windows
HISTORY = 4  # window means that are kept, newest first


def _parts(batch: Batch) -> list[Tensor]:
    return [part for part in tree_leaves(batch.loop.state) if part.is_floating_point()]


def reserve_history(batch: Batch) -> None:
    """Give every batch the same tensors, so that a new one can join an old one."""
    if "logit_means" not in batch.carried:
        logits, size = batch.last_logits(), sum(part[0].numel() for part in _parts(batch))
        batch.carried["logit_means"] = [torch.zeros_like(logits)] * HISTORY
        batch.carried["state_means"] = [logits.new_zeros(len(batch), size)] * HISTORY


class WindowMean:
    """The weighted mean of the whole state and of the logits over one window."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._sums: list[Tensor] = []

    def add(self, weight: float) -> None:
        assert self._batch.loop.last is not None
        terms = [self._batch.loop.last, *_parts(self._batch)]
        self._sums = self._sums or [torch.zeros_like(t, dtype=wide(t.dtype)) for t in terms]
        for total, term in zip(self._sums, terms, strict=True):
            total.add_(term, alpha=weight)

    def commit(self) -> None:
        batch, (observed, *parts) = self._batch, self._sums
        reserve_history(batch)
        newest = {
            "logit_means": batch.dynamics.readout(observed)[0],
            "state_means": torch.cat([part.reshape(len(batch), -1) for part in parts], 1),
        }
        for name, mean in newest.items():
            batch.carried[name] = [mean, *batch.carried[name][:-1]]
        for track in batch.tracks:
            track.windows += 1


def settled(batch: Batch) -> list[bool]:
    options = batch.options
    logits, states = batch.carried["logit_means"], batch.carried["state_means"]
    counts = torch.tensor([(track.windows, track.depth) for track in batch.tracks])
    windows, depths = counts.to(states[0].device).T
    prediction = batch.predict(logits[0])

    def survives(shift: Tensor) -> Tensor:
        return (batch.predict(logits[0] + shift) == prediction).reshape(len(batch), -1).all(1)

    scale = largest(states[0]) + 1e-8
    moved = {lag: largest(states[0] - states[lag]) / scale for lag in range(1, HISTORY)}
    shifts = {lag: logits[0] - logits[lag] for lag in range(1, HISTORY)}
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
            & survives(per_example(ahead, logits[0]) * shifts[lag])
        )
    return (calm & harmless).tolist()
