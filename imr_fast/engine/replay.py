"""Training a nonlinear head on every averaged state without keeping those states.

Each term of the sum has the same gradient from the loss. Once that is known, the trajectory is run
again, and each state in turn goes through the head, forward and backward.
"""

from typing import Any

import torch
from torch import Tensor

from imr_fast.engine.reasoner import Dynamics
from imr_fast.engine.recompute import Snapshot, no_gradient
from imr_fast.kernels.loop import State, copy_state


def _leaves(tensor: Tensor) -> list[Tensor]:
    """The tensors that backward from `tensor` would give a gradient: a closure's too."""
    found, seen, nodes = [], set(), [tensor.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            found.append(node.variable)
        nodes += [parent for parent, _ in node.next_functions]
    return found


class Replay:
    """Made before a loop runs from `start`, to give its sum over depths `averaged` a gradient."""

    def __init__(self, dynamics: Dynamics, start: State, averaged: range) -> None:
        self._dynamics, self._averaged = dynamics, averaged
        self._start = copy_state(start)
        self._snapshot = Snapshot(dynamics.modules or (), start)

    def attach(self, total: Tensor, state: State) -> Tensor:
        """`total` with its gradient. `state` is any state of the trajectory."""
        with self._snapshot:
            weights = _leaves(self._dynamics.observe(copy_state(state)))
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
                # The graph is retained for the sake of weights that were computed outside.
                terms = torch.autograd.grad(
                    observed, weights, grad.to(observed), retain_graph=True, allow_unused=True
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
