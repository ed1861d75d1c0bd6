"""Lyapunov exponents, and the regime of a trajectory."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from imr_fast.core.tensors import accumulate_dtype, by_example, metric_dtype
from imr_fast.engine.tangents import Tangents, lyapunov  # noqa: F401  # TEMPORARY

FIXED_POINT, CYCLE, CHAOS, DIVERGING = range(4)  # places in a report's REGIMES
FIXED_BELOW = 0.05  # the paper's bound on the residual of a fixed trajectory (eq. 24)
CHAOS_ABOVE = 0.01  # nats an update; a cycle that never closes has 0, give or take 1 / depth


def return_tolerance(dtype: torch.dtype) -> float:
    """Return the relative distance within which a state counts as having come back."""
    return max(1e-4, 4 * torch.finfo(dtype).eps)


def shortest_period(returns: Tensor) -> Tensor:
    """Find each row's shortest period, or 0 where it has none.

    Args:
        returns: (rows, steps) bool: whether the state is back after 1, 2, ... updates.
    """
    period = torch.zeros(len(returns), dtype=torch.int64, device=returns.device)
    for length in range(returns.shape[1], 0, -1):
        period.masked_fill_(returns[:, length - 1 :: length].all(1), length)
    return period


class Motion:
    """Follows all of a state through `depth` updates, to name each row's regime.

    Each tensor of the state is measured on its own scale, so that a large constant cannot hide a
    small part that moves. Trends are read from the four quarters of the depths.

    Args:
        parts: The tensors of the starting state, each (rows, ...), with any padding zeroed.
        window: The last updates, in which a period is looked for.
    """

    def __init__(self, parts: Sequence[Tensor], depth: int, window: int) -> None:
        self._depth = depth
        self._window = min(window, -(-depth // 2))  # never the first half, which is transient
        self._reached = 0
        self._tolerance = max(return_tolerance(part.dtype) for part in parts)
        self._before = self._anchor = self._copied(parts)
        size = self._lengths(self._before)
        self._largest = size.new_zeros(4, *size.shape)  # (quarters, parts, rows)
        self._largest[0] = size
        self._longest_step = torch.zeros_like(self._largest)
        self._smallest_late = torch.full_like(size, math.inf)  # in the last quarter
        self._residual = torch.zeros_like(size)  # the largest in the window
        self._returns: list[Tensor] = []

    @staticmethod
    def _copied(parts: Sequence[Tensor]) -> list[Tensor]:
        return [by_example(part).to(accumulate_dtype(part.dtype), copy=True) for part in parts]

    @staticmethod
    def _lengths(parts: Sequence[Tensor], order: float = 2) -> Tensor:
        return torch.stack([part.norm(order, 1, dtype=metric_dtype(part)) for part in parts])

    def update(self, parts: Sequence[Tensor]) -> None:
        """Take in the state after one more update."""
        self._reached += 1
        now = self._copied(parts)
        steps = [new - old for new, old in zip(now, self._before, strict=True)]
        size = self._lengths(now)
        quarter = (4 * self._reached - 1) // self._depth
        self._largest[quarter].clamp_(min=size)
        self._longest_step[quarter].clamp_(min=self._lengths(steps))
        if quarter == 3:
            self._smallest_late.clamp_(max=size)
        if self._reached <= self._depth - self._window:
            self._anchor = now
        else:
            scale = self._lengths(now, math.inf) + 1e-8
            away = [new - old for new, old in zip(now, self._anchor, strict=True)]
            self._residual.clamp_(min=self._lengths(steps, math.inf) / scale)
            self._returns.append((self._lengths(away, math.inf) / scale < self._tolerance).all(0))
        self._before = now

    def regimes(self, exponent: Tensor) -> Tensor:
        """Return each row's regime, given its largest Lyapunov exponent. Call it at the end."""
        _, second, third, fourth = self._longest_step
        slows = (fourth <= 0.99 * third) & (third <= 0.99 * second) & (exponent < 1e-4)
        converges = slows | (self._residual < self._tolerance / self._window)
        has_left = self._smallest_late > 1.01 * self._largest[:2].amax(0)
        period = shortest_period(torch.stack(self._returns, 1))
        hovers = (exponent < -CHAOS_ABOVE) & (self._residual < FIXED_BELOW).all(0)

        # Each line overrules those above it. A transient may have raised the exponent.
        regime = torch.full_like(period, CYCLE)
        regime.masked_fill_(hovers, FIXED_POINT)
        regime.masked_fill_(exponent > CHAOS_ABOVE, CHAOS)
        regime.masked_fill_(period > 1, CYCLE)
        regime.masked_fill_((period == 1) | converges.all(0), FIXED_POINT)
        regime.masked_fill_((has_left & ~slows).any(0), DIVERGING)
        return regime.masked_fill_(~self._largest[3].isfinite().all(0), DIVERGING)
