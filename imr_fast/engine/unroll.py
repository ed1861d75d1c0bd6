"""The inner loop of Algorithm 1 (lines 3 to 11): L updates, the last K with gradient."""

import math
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from imr_fast.core.dynamics import Dynamics
from imr_fast.core.loop import Loop
from imr_fast.core.state import State, copy_state, wide
from imr_fast.engine.guard import Guard
from imr_fast.engine.recompute import no_gradient, recomputed
from imr_fast.engine.recorder import Recorder
from imr_fast.engine.replay import Replay

# From this many steps with gradient, about √K segments are recomputed as wholes too.
NEST_FROM = 50

Progress = tuple[State, Tensor | None, Tensor | None]  # the state, the running sum, its last term


@dataclass(frozen=True)
class Plan:
    depth: int
    burn_in: int
    grad_steps: int | None
    lean: bool
    detach: bool
    recorder: Recorder | None = None

    @property
    def frozen(self) -> int:
        """The updates without gradient."""
        return self.depth - (self.grad_steps or 0)


def unroll(dynamics: Dynamics, state: State, plan: Plan, guard: Guard) -> Progress:
    progress = (
        _without_gradient(dynamics, state, plan, guard) if plan.frozen else (state, None, None)
    )
    count = plan.depth - plan.frozen
    if not plan.lean or count < NEST_FROM:
        return _with_gradient(dynamics, plan, guard, range(plan.frozen, plan.depth), progress)
    size = math.isqrt(count - 1) + 1
    for first in range(plan.frozen, plan.depth, size):
        segment = partial(
            _with_gradient, dynamics, plan, guard, range(first, min(plan.depth, first + size))
        )
        progress = recomputed(segment, progress, guard)
    return progress


def _add(total: Tensor | None, term: Tensor) -> Tensor:
    return term.to(wide(term.dtype)) if total is None else total + term


def _advance(loop: Loop, depths: range, plan: Plan, *, average: bool) -> None:
    if plan.recorder is None:
        return loop.advance(len(depths), average=average)
    for depth in depths:
        loop.advance(1, average=average)
        plan.recorder.see(depth + 1, loop.state)


def _without_gradient(dynamics: Dynamics, state: State, plan: Plan, guard: Guard) -> Progress:
    """The first L - K updates. Their states are constants, but they train the head."""
    skipped = min(plan.burn_in, plan.frozen)
    trains_head = plan.grad_steps is not None and dynamics.observe_has_weights
    # The loop sums up to here. Later states go through the head under autograd: all of them
    # unless lean, and always the rollout's last, so that its own logits have a gradient.
    summed = plan.frozen
    if trains_head:
        summed = min(plan.frozen, plan.depth - 1) if plan.lean else skipped
    replay = None
    if trains_head and summed > skipped:
        replay = Replay(dynamics, state, range(skipped, summed), guard)

    with no_gradient():
        loop = dynamics.loop(state)
        _advance(loop, range(skipped), plan, average=False)
        _advance(loop, range(skipped, summed), plan, average=True)
    total, last = loop.total, loop.last
    if replay is not None and total is not None:
        total = replay.attach(total, loop.state)
    for depth in range(summed, plan.frozen):
        with no_gradient():
            _advance(loop, range(depth, depth + 1), plan, average=False)
        last = dynamics.observe(copy_state(loop.state))
        total = _add(total, last)
    return loop.state, total, last


def _with_gradient(
    dynamics: Dynamics, plan: Plan, guard: Guard, depths: range, progress: Progress
) -> Progress:
    state, total, last = progress
    for depth in depths:
        for index in range(depth * dynamics.substeps, (depth + 1) * dynamics.substeps):
            substep = partial(dynamics.substep, index=index)
            state = recomputed(substep, state, guard) if plan.lean else substep(state)
        if plan.recorder is not None:
            plan.recorder.see(depth + 1, state)
        if depth >= plan.burn_in:
            if plan.lean and dynamics.observe_has_weights:
                last = recomputed(dynamics.observe, state, guard)
            else:
                last = dynamics.observe(state)
            total = _add(total, last)
    return state, total, last
