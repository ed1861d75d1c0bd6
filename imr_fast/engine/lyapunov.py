"""Lyapunov exponents, and the regime of a trajectory.

Tangent vectors follow the trajectory and are kept orthonormal by QR. The logarithms of their
growth average to the exponents.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from imr_fast.core import torch_compat
from imr_fast.core.model import Dynamics, Reasoner
from imr_fast.core.tensors import (
    State,
    accumulate_dtype,
    as_real,
    by_example,
    copy_state,
    map_tensors,
    metric_dtype,
    tensors_in,
    upload,
    without_padding,
)
from imr_fast.engine.recompute import no_gradient
from imr_fast.engine.rollout import check_depths, checked_trajectory
from imr_fast.errors import InputError, check_count

REGIMES = ("fixed point", "cycle", "chaos", "diverging")
FIXED_POINT, CYCLE, CHAOS, DIVERGING = range(4)  # their places
FIXED_BELOW = 0.05  # the paper's bound on the residual of a fixed trajectory (eq. 24)
CHAOS_ABOVE = 0.01  # nats an update; a cycle that never closes has 0, give or take 1 / depth


def lyapunov(
    model: Reasoner,
    x: Any,
    *,
    depth: int = 512,
    burn_in: int = 0,
    count: int = 1,
    state: State | None = None,
    noise: float | None = None,
    generator: torch.Generator | None = None,
    seeds: Tensor | None = None,
) -> Tensor:
    """Measure each example's largest Lyapunov exponents.

    Below 0 the state settles, near 0 it cycles or drifts, and above 0 nearby trajectories part.
    The step runs in plain PyTorch, and autograd must be able to differentiate it twice. Memory
    does not grow with depth, and padding does not count.

    Args:
        model: An `ImR`, a built-in model or another `Reasoner`.
        x: The batch of inputs.
        depth: The number of recurrent updates.
        burn_in: The exponents are averages over updates burn_in + 1 to depth. The burn-in also
            turns the tangent vectors to the directions that grow fastest, without which the error
            falls only as 1 / depth.
        count: The number of exponents.
        state: As for `rollout`. So are `noise`, `generator` and `seeds`.

    Returns:
        (batch, count) exponents in nats for each update, the largest first.
    """
    check_depths(depth, burn_in, None)
    start = {"state": state, "seeds": seeds, "generator": generator, "backend": "reference"}
    # Copies, since autograd cannot keep what was made in inference mode.
    with torch.inference_mode(False), no_gradient():
        trajectory = checked_trajectory(model, copy_state(x), noise, **start)
        dynamics = trajectory.dynamics
        state = copy_state(trajectory.starting_state())
        tangents = Tangents(state, count, dynamics.mask)
        for done in range(depth):
            state, pushed = push_forward(dynamics, state, done, tangents.vectors())
            tangents.renew(pushed, counts=done >= burn_in)
    return tangents.exponents()


class Tangents:
    """`count` tangent vectors for each example of a state.

    They start from the example's own size alone, so no example depends on its batch or on its
    padding, which is where the dynamics' `mask` is false.
    """

    def __init__(self, state: State, count: int, mask: Tensor | None = None) -> None:
        parts = _continuous_parts(state)
        if not parts:
            raise InputError("Lyapunov exponents need a state of floating-point tensors")
        if any(not part.dim() or len(part) != len(parts[0]) for part in parts):
            raise InputError(
                "for Lyapunov exponents, every tensor of the state must begin with the batch axis"
            )
        point = _flat(state)
        self._is_real = None  # (batch, size, 1)
        if mask is None:
            first = _first_vectors(point.shape[1], count)[None]
        else:
            ones = map_tensors(lambda part: torch.ones_like(as_real(part)), state)
            real = _flat(map_tensors(lambda part: without_padding(part, mask), ones)) > 0
            self._is_real = real[:, :, None]
            first = torch.zeros(*point.shape, count, dtype=torch.float64)
            for row, is_real in enumerate(real.cpu()):
                first[row, is_real] = _first_vectors(int(is_real.sum()), count)
        self._first = upload(first.to(point.dtype), point.device)
        self._vectors = self._first.expand(len(point), -1, -1)
        self._growth = point.new_zeros(len(point), count, dtype=metric_dtype(point))
        self._updates = 0
        self._scale = point.shape[1] ** 0.5  # values near 1 suit 16 bits

    def vectors(self) -> Sequence[Tensor]:
        """Return the vectors for `push_forward`, each (batch, size)."""
        return (self._scale * self._vectors).unbind(2)

    def renew(self, pushed: list[Tensor], *, counts: bool) -> None:
        """Take the vectors back after one update. Their growth is recorded only if it `counts`."""
        vectors = torch.stack(pushed, 2) / self._scale
        if self._is_real is not None:
            vectors = vectors.where(self._is_real, 0)
        lengths = self._orthonormalise(vectors)
        if counts:
            self._growth += lengths.to(self._growth.dtype).log()
            self._updates += 1

    def _orthonormalise(self, vectors: Tensor) -> Tensor:
        """Keep Q of the vectors' QR decomposition, and return the diagonal of R."""
        if vectors.shape[2] == 1:  # a GPU would run the library's QR one example at a time
            length = vectors.norm(dim=1, keepdim=True)
            self._vectors = torch.where(length > 0, vectors / length, self._first)
            return length[:, 0]
        self._vectors, triangle = torch.linalg.qr(vectors)
        return triangle.diagonal(dim1=1, dim2=2).abs()

    def exponents(self) -> Tensor:
        """Return (batch, count): the mean growth so far, the largest first."""
        ordered = (self._growth / self._updates).sort(1, descending=True).values
        return ordered.to(self._first.dtype)


def _first_vectors(size: int, count: int) -> Tensor:
    check_count(f"count (for a state of {size:,} values)", count, 1, size)
    if count == size:
        return torch.eye(size, dtype=torch.float64)
    # Fewer axes than dimensions could lie in a subspace that misses the fastest growth.
    drawn = torch.randn(size, count, generator=torch.Generator().manual_seed(0))
    return torch.linalg.qr(drawn.double()).Q


def push_forward(
    dynamics: Dynamics, state: State, depth: int, vectors: Sequence[Tensor]
) -> tuple[State, list[Tensor]]:
    """Take the update after `depth` others. Return its state, and its Jacobian J times each vector.

    Each vector is (batch, size), with the state's floating-point parts one after the other.

    The backward pass is the linear map u -> Jᵀu, so its own backward pass applies J. The step thus
    runs once for any number of vectors, and needs no forward-mode rules.
    """
    pushed = list(vectors)
    # Neither compiled code nor fused attention has a second derivative.
    with torch_compat.eager(), sdpa_kernel(SDPBackend.MATH), torch.enable_grad():
        for index in range(depth * dynamics.substeps, (depth + 1) * dynamics.substeps):
            point = _flat(state).detach().requires_grad_()
            state = dynamics.substep(_shaped(point, state), index)
            pushed = _jacobian_times(_flat(state), point, pushed)
            state = map_tensors(Tensor.detach, state)
    return state, pushed


def _jacobian_times(image: Tensor, point: Tensor, vectors: list[Tensor]) -> list[Tensor]:
    probe = torch.zeros_like(image, requires_grad=True)
    try:
        (pulled,) = torch.autograd.grad(image, point, probe, create_graph=True)
        return [torch.autograd.grad(pulled, probe, v, retain_graph=True)[0] for v in vectors]
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise InputError(
            "Lyapunov exponents need a step that autograd can differentiate twice by the state "
            f"({str(error).splitlines()[0]})"
        ) from error


def _continuous_parts(state: State) -> list[Tensor]:
    return [part for part in map(as_real, tensors_in(state)) if part.is_floating_point()]


def _flat(state: State) -> Tensor:
    parts = _continuous_parts(state)
    return torch.cat([by_example(part).to(accumulate_dtype(part.dtype)) for part in parts], 1)


def _shaped(point: Tensor, like: State) -> State:
    """Undo `_flat`. Integer parts are those of `like`."""
    pieces = iter(point.split([part[0].numel() for part in _continuous_parts(like)], 1))

    def restore(part: Tensor) -> Tensor:
        real = as_real(part)
        if not real.is_floating_point():
            return part
        values = next(pieces).view(real.shape).to(real.dtype)
        return torch.complex(*values.unbind(-1)) if part.is_complex() else values

    return map_tensors(restore, like)


# Regimes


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
        slows |= (fourth <= 0.5 * third) & (exponent < -CHAOS_ABOVE)  # after a late transient
        converges = slows | (self._residual < self._tolerance / self._window)
        # Steps that shrink no faster than 1 / t add up without bound. They at most halve in the
        # second half, and a power of t has 0.58 in place of the 0.7, where geometric decay has 1.
        never_ends = exponent * (self._depth // 2) > -math.log(2)
        never_ends = never_ends & (third / fourth < (second / third) ** 0.7)
        has_left = self._smallest_late > 1.01 * self._largest[:2].amax(0)
        # Beside far larger values in its tensor, a chaotic part hardly shows in relative distances.
        keeps_moving = (self._residual * self._largest[3] > 0.1 * second).any(0)
        period = shortest_period(torch.stack(self._returns, 1))
        hovers = (exponent < -CHAOS_ABOVE) & (self._residual < FIXED_BELOW).all(0)

        # Each line overrules those above it. A transient may have raised the exponent.
        regime = torch.full_like(period, CYCLE)
        regime.masked_fill_(hovers, FIXED_POINT)
        regime.masked_fill_(exponent > CHAOS_ABOVE, CHAOS)
        regime.masked_fill_(period > 1, CYCLE)
        regime.masked_fill_((period == 1) | converges.all(0), FIXED_POINT)
        regime.masked_fill_((period == 1) & keeps_moving & (exponent > CHAOS_ABOVE), CHAOS)
        regime.masked_fill_((has_left & (never_ends | ~slows)).any(0), DIVERGING)
        return regime.masked_fill_(~self._largest[3].isfinite().all(0), DIVERGING)
