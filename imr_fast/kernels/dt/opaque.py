"""To torch.export, any number of Deep Thinking's updates is one operator."""

from collections.abc import Sequence

import torch
from torch import Tensor

from imr_fast.core.loop import Loop
from imr_fast.core.noise import Noise
from imr_fast.core.state import wide
from imr_fast.kernels import backends, dt


@torch.library.custom_op("imr_fast::dt_advance", mutates_args=())
def advance(
    state: Tensor,
    x: Tensor,
    weights: list[Tensor],
    seeds: Tensor | None,
    noise: float,
    depth: int,
    steps: int,
    average: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """`steps` updates after `depth` earlier ones: the state, the logits' sum, and the last logits.

    The kernels are chosen when it runs, so an exported program suits the machine that it is on.
    """
    with torch.no_grad():
        plan = backends.choose("dt", backend, x, (len(weights[0]),))
        loop = dt.build(plan, weights, x, _Later(noise, seeds, depth))[0].loop(state)
        loop.advance(steps, average=average)
    out = _like(state, x)
    for buffer, values in zip(out, (loop.state, loop.total, loop.last), strict=True):
        buffer.zero_() if values is None else buffer.copy_(values)
    return out


def _like(state: Tensor, x: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    shape, dtype = (x.shape[0], 2, *x.shape[2:]), wide(x.dtype)
    return torch.empty_like(state), x.new_empty(shape, dtype=dtype), x.new_empty(shape, dtype=dtype)


advance.register_fake(_like)


class _Later(Noise):
    """For a loop that counts its updates from 0, but follows `depth` others."""

    def __init__(self, scale: float, seeds: Tensor | None, depth: int) -> None:
        super().__init__(scale, seeds=seeds)
        self._depth = depth

    def add_to(self, state: Tensor, index: int, *rest: str, **options: object) -> Tensor:  # type: ignore[override]
        return super().add_to(state, self._depth + index, *rest, **options)  # type: ignore[arg-type]


class OpaqueLoop(Loop):
    def __init__(
        self, backend: str, weights: Sequence[Tensor], x: Tensor, noise: Noise, state: Tensor
    ) -> None:
        seeds = noise.seeds(x) if noise.scale else None
        self._network = x.detach(), [weight.detach() for weight in weights], seeds, noise.scale
        self.state, self._backend, self._depth = state.detach(), backend, 0

    def advance(self, steps: int, *, average: bool = True) -> None:
        if not steps:
            return
        numbers = self._depth, steps, average, self._backend
        self.state, total, last = advance(self.state, *self._network, *numbers)
        self._depth += steps
        if average:
            self.total, self.last = total if self.total is None else self.total + total, last
