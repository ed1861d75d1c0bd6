"""Training a nonlinear head on every averaged state without keeping those states.

Each term of the sum has the same gradient from the loss. Once that is known, the trajectory is run
again, and each state in turn goes through the head, forward and backward.
"""

from typing import Any

import torch
from torch import Tensor

from imr_fast.core.dynamics import Dynamics
from imr_fast.core.state import State, copy_state
from imr_fast.engine.guard import Guard
from imr_fast.engine.recompute import Snapshot, no_gradient


def graph_nodes(tensor: Tensor) -> list[Any]:
    """The autograd graph behind `tensor`. Its leaves include a closure's parameters."""
    found: dict[Any, None] = {}
    waiting = [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found[node] = None
            waiting += [parent for parent, _ in node.next_functions]
    return list(found)


def leaves_behind(tensor: Tensor) -> list[Tensor]:
    return [node.variable for node in graph_nodes(tensor) if hasattr(node, "variable")]


class Replay:
    """Made before a loop runs from `start`, to give its sum over depths `averaged` a gradient."""

    def __init__(self, dynamics: Dynamics, start: State, averaged: range, guard: Guard) -> None:
        self._dynamics, self._averaged, self._guard = dynamics, averaged, guard
        self._start, self._retain = copy_state(start), False
        self._snapshot = Snapshot(guard.modules or (), start)

    def attach(self, total: Tensor, state: State) -> Tensor:
        """`total` with its gradient. `state` is any state of the trajectory."""
        with self._snapshot:
            once, twice = (graph_nodes(self._dynamics.observe(copy_state(state))) for _ in range(2))
        weights = [node.variable for node in once if hasattr(node, "variable")]
        # Nodes in both graphs belong to weights that were computed outside, and are needed again.
        self._retain = any(not hasattr(node, "variable") for node in set(once) & set(twice))
        # A head may use different parameters on different states.
        for module in self._dynamics.modules or ():
            for weight in (weight for weight in module.parameters() if weight.requires_grad):
                self._retain |= not weight.is_leaf  # as torch.func.functional_call may lend it
                weights += [weight] if weight.is_leaf else leaves_behind(weight)
        self._sample = self._guard.sample(total)
        weights = list(dict.fromkeys(weights))
        return _ReplayedSum.apply(total, self, *weights) if weights else total

    def gradients(self, grad: Tensor, weights: tuple[Tensor, ...]) -> list[Tensor | None]:
        sums: list[Tensor | None] = [None] * len(weights)
        self._guard.check_versions()
        total = torch.zeros_like(grad)
        with self._snapshot:
            with no_gradient():
                loop = self._dynamics.loop(self._start)
                loop.advance(self._averaged.start, average=False)
            for _ in self._averaged:
                with no_gradient():
                    loop.advance(1, average=False)
                with torch.enable_grad():
                    observed = self._dynamics.observe(loop.state)
                if self._guard.compares:
                    total += observed.detach()
                if not observed.requires_grad:
                    continue
                terms = torch.autograd.grad(
                    observed,
                    weights,
                    grad.to(observed),
                    retain_graph=self._retain,
                    allow_unused=True,
                )
                sums = [
                    b if a is None else a if b is None else a + b
                    for a, b in zip(sums, terms, strict=True)
                ]
        # A head may take other kernels with gradient than without.
        self._guard.compare(total, self._sample, slack=4 * torch.finfo(observed.dtype).eps)
        return sums


class _ReplayedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, replay: Replay, *weights: Tensor) -> Tensor:
        ctx.replay = replay
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*weights)  # so that a change before the backward pass is an error
        ctx.weights = weights
        return total.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(ctx.saved_tensors)
        gradients = [None] * count if grad is None else ctx.replay.gradients(grad, ctx.weights)
        return None, None, *gradients
