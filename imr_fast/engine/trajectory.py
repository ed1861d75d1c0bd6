"""Examples in flight. Rollouts, evaluation, solving and training all run on this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from imr_fast.core import closures
from imr_fast.core.loop import Loop, Scores, StateDistances
from imr_fast.core.model import Dynamics, Reasoner, info_of
from imr_fast.core.noise import Noise
from imr_fast.core.tensors import (
    State,
    can_read,
    join_rows,
    map_tensors,
    per_example,
    select_rows,
    tensors_in,
    upload,
)


@dataclass
class _Rows:
    """All that moves with an example. Each tensor has a row for each."""

    x: Any
    seeds: Tensor | None
    state: State | None = None  # None until it has started
    total: Tensor | None = None
    last: Tensor | None = None


class Trajectory:
    """A batch's inputs, states and running sums, with each row's depth and seed.

    Rows can be dropped with `select` and added with `join`. The model is bound at first need, and
    again after the rows have changed.

    Args:
        state: Where to start; by default at the model's own start.
        fresh: (batch,) bool. These rows ignore `state`, and take the model's own start.
        seeds: (batch,) int64, which decide each row's start and noise.
        generator: The source of the seeds, if none are given.
        noise: The standard deviation of the transition noise.
        backend: A backend's name, or a built-in model's plan of kernels.
        burn_in: The mean leaves out this many depths. Until they are over, it is the last state's.
        is_seeded: Whether the caller has seeded the global random streams, from which a model's
            own code draws. Otherwise `seeds` decide those draws too.
    """

    def __init__(
        self,
        model: Reasoner,
        x: Any,
        *,
        state: State | None = None,
        fresh: Tensor | None = None,
        seeds: Tensor | None = None,
        generator: torch.Generator | None = None,
        noise: float = 0.0,
        backend: Any = "auto",
        burn_in: int = 0,
        is_seeded: bool = False,
    ) -> None:
        self.model = model
        self.noise = noise
        self.backend = backend
        self.burn_in = burn_in
        self._rows = _Rows(x, seeds, state)
        self._fresh = fresh
        self._generator = generator
        self._is_seeded = is_seeded
        self._dynamics: Dynamics | None = None
        self._loop: Loop | None = None
        self._drew_before = False  # under an earlier binding
        self._first_depths: np.ndarray | None = None  # each row's, when the rows last changed
        self._first_depths_on_device: Tensor | None = None
        self._steps = 0  # taken by all rows since then

    def __len__(self) -> int:
        return len(tensors_in(self.x)[0])

    @property
    def x(self) -> Any:
        """The inputs."""
        return self._rows.x

    @property
    def state(self) -> State | None:
        """The newest state, which the next update may overwrite; None before the start."""
        return self._rows.state if self._loop is None else self._loop.state

    @property
    def depths(self) -> np.ndarray:
        """(batch,): the updates that each row has taken."""
        if self._first_depths is None:
            return np.full(len(self), self._steps, np.int64)
        return self._first_depths + self._steps

    @property
    def draws(self) -> bool:
        """Whether the updates are random, by noise or by the model's own draws so far.

        Their randomness follows from one depth for all rows, so rows of different depths cannot be
        joined then.
        """
        draws_now = self._dynamics is not None and self._dynamics.draws
        return bool(self.noise) or self._drew_before or draws_now

    @property
    def dynamics(self) -> Dynamics:
        """The model, bound to these rows."""
        if self._dynamics is None:
            self._dynamics = self._bind(self.backend)
        return self._dynamics

    def _bind(self, backend: Any) -> Dynamics:
        model = self.model
        is_module = not torch.compiler.is_compiling() and isinstance(model, nn.Module)
        if is_module and not info_of(model).built_in:
            call = map_tensors(Tensor.detach, (self.x, self._rows.state))
            can_repeat = self._first_depths is None and all(map(can_read, tensors_in(call)))
            closures.note_call(cast(nn.Module, model), call if can_repeat else None)
        noise = Noise(self.noise, self._generator, self._rows.seeds)
        noise.covers_own_draws &= not self._is_seeded
        return model.bind(self.x, noise, backend)

    @property
    def loop(self) -> Loop:
        """The loop that takes the updates. It starts the trajectory."""
        if self._loop is None:
            self._loop = self.dynamics.loop(self.starting_state())
            depth = 0
            if self.draws and self._first_depths is not None:
                depth = int(self._first_depths[0])
            self._loop.resume(self._rows.total, self._rows.last, depth)
            self._rows.state = None  # the loop has its own copy
            self._fresh = None
        return self._loop

    def starting_state(self) -> State:
        """Return the given state, checked, with the model's own start where there is none."""
        dynamics = self.dynamics
        state = self._rows.state
        fresh = self._fresh
        if state is None or fresh is None:
            return dynamics.start(state)

        def pick(own: Tensor, carried: Tensor) -> Tensor:
            return torch.where(per_example(fresh, own), own.to(carried), carried)

        return dynamics.start(map_tensors(pick, dynamics.start(None), state))

    def differentiable(self) -> Dynamics:
        """Return the same map in plain PyTorch: autograd cannot go twice through a fused one."""
        dynamics = self._bind("reference")
        dynamics.start(self.loop.state)
        return dynamics

    # Taking updates without gradient

    def advance(self, steps: int) -> None:
        """Take updates, and add them to the sums."""
        loop = self.loop
        least_depth = self._steps
        if self._first_depths is not None:
            least_depth += int(self._first_depths.min())
        in_burn_in = min(steps, max(0, self.burn_in + 1 - least_depth))
        for _ in range(in_burn_in):
            if loop.total is not None:
                starts_anew = self._terms_by_row(loop.total) <= 0
                loop.total.masked_fill_(per_example(starts_anew, loop.total), 0)
            loop.advance(1)
            self._steps += 1
        loop.advance(steps - in_burn_in)
        self._steps += steps - in_burn_in

    def score(self, steps: int, target: Tensor, watch: StateDistances | None = None) -> Scores:
        """Advance a loop that has a rule, and return its scores."""
        loop = self.loop
        terms = self._terms_by_row(target)
        self._steps += steps
        if watch is None:
            return cast(Scores, loop.score(steps, target, terms))
        return loop.score_watched(steps, target, terms, watch)

    # Reading out

    def _terms(self) -> int | Tensor:
        """Return the depth less the burn-in: one number, or one for each row."""
        if self._first_depths is None:
            return self._steps - self.burn_in
        if self._first_depths_on_device is None:
            device = tensors_in(self.x)[0].device
            self._first_depths_on_device = upload(self._first_depths, device)
        return self._first_depths_on_device + (self._steps - self.burn_in)

    def _terms_by_row(self, like: Tensor) -> Tensor:
        terms = self._terms()
        if isinstance(terms, Tensor):
            return terms
        return torch.full((len(like),), terms, device=like.device)

    def average(self, total: Tensor) -> Tensor:
        """Divide a running sum by each row's number of terms: eq. 6, or eq. 22 with a burn-in."""
        terms = self._terms()
        if isinstance(terms, Tensor):
            return total / per_example(terms.clamp(min=1).to(total), total)
        return total / max(1, terms)

    def mean(self) -> tuple[Tensor, Tensor | None]:
        """Return the logits and the halting logit of the mean so far."""
        assert self.loop.total is not None
        return self.dynamics.readout(self.average(self.loop.total))

    def last_logits(self) -> Tensor:
        """Return the last state's logits. Clone them to keep them past the next update."""
        assert self.loop.last is not None and self.loop.total is not None
        return self.dynamics.readout(self.loop.last.to(self.loop.total.dtype))[0]

    # Changing the rows

    def select(self, rows: np.ndarray) -> "Trajectory":
        """Return a copy of those rows."""
        on_device = upload(rows, tensors_in(self.x)[0].device)
        return self._with(select_rows(self._now(), on_device), self.depths[rows])

    @staticmethod
    def join(parts: Sequence["Trajectory"]) -> "Trajectory":
        """Return the rows of all the parts, which have one model and the same settings."""
        rows = join_rows([part._now() for part in parts])
        return parts[0]._with(rows, np.concatenate([part.depths for part in parts]))

    def _now(self) -> _Rows:
        loop = self._loop
        if loop is None:
            return self._rows
        return _Rows(self.x, self._rows.seeds, loop.state, loop.total, loop.last)

    def _with(self, rows: _Rows, depths: np.ndarray) -> "Trajectory":
        other = Trajectory(
            self.model, None, noise=self.noise, backend=self.backend, burn_in=self.burn_in
        )
        other._rows = rows
        other._first_depths = depths
        other._drew_before = self.draws
        return other
