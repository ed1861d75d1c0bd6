"""One bit per fact about an example at one depth. Mirrors csrc/arguments.h."""

from torch import Tensor

MEAN_WRONG = 1
LAST_WRONG = 2
MEAN_CHANGED = 4
LAST_CHANGED = 8
NON_FINITE = 16


def of(wrong: Tensor, changed: Tensor, finite: Tensor) -> Tensor:
    """The first two end in an axis for the mean and the last readout."""
    bits = MEAN_WRONG * wrong[..., 0] + LAST_WRONG * wrong[..., 1] + NON_FINITE * ~finite
    return (bits + MEAN_CHANGED * changed[..., 0] + LAST_CHANGED * changed[..., 1]).int()
