"""Training a nonlinear head on every averaged state without keeping those states.

Each term of the sum has the same gradient from the loss. Once that is known, the trajectory is run
again, and each state in turn goes through the head, forward and backward.
"""

from typing import Any

import torch
from torch import Tensor

from imr_fast.core.dynamics import Dynamics
from imr_fast.core.state import State, copy_state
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


class Replay:
    """Made before a loop runs from `start`, to give its sum over depths `averaged` a gradient."""

    def __init__(self, dynamics: Dynamics, start: State, averaged: range) -> None:
        self._dynamics, self._averaged = dynamics, averaged
        self._start, self._retain = copy_state(start), False
        self._snapshot = Snapshot(dynamics.modules or (), start)

    def attach(self, total: Tensor, state: State) -> Tensor:
        """`total` with its gradient. `state` is any state of the trajectory."""
        with self._snapshot:
            once, twice = (graph_nodes(self._dynamics.observe(copy_state(state))) for _ in range(2))
        weights = [node.variable for node in once if hasattr(node, "variable")]
        # Nodes in both graphs belong to weights that were computed outside, and are needed again.
        self._retain = any(not hasattr(node, "variable") for node in set(once) & set(twice))
        # A head may use different parameters on different states.
        for module in self._dynamics.modules or ():
            weights += [weight for weight in module.parameters() if weight.requires_grad]
        weights = list(dict.fromkeys(weights))
        return _ReplayedSum.apply(total, self, *weights) if weights else total

    def gradients(self, grad: Tensor, weights: tuple[Tensor, ...]) -> list[Tensor | None]:
        sums: list[Tensor | None] = [None] * len(weights)
        with no_gradient():
            loop = self._dynamics.loop(self._start)
        with self._snapshot:
            with no_gradient():
                loop.advance(self._averaged.start, average=False)
            for _ in self._averaged:
                with no_gradient():
                    loop.advance(1, average=False)
                with torch.enable_grad():
                    observed = self._dynamics.observe(loop.state)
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
