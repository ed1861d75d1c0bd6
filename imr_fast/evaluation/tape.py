"""Any model's heads, and tangent vectors, on one trajectory.

The block runs a window ahead and leaves its states on a tape. Each head is then evaluated as a
model whose step reads that tape, so its figures come from the same code as on its own.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from imr_fast.core.devices import unread
from imr_fast.core.dynamics import Dynamics
from imr_fast.core.noise import Noise
from imr_fast.core.reasoner import Reasoner
from imr_fast.core.state import State, copy_state
from imr_fast.engine.recompute import Snapshot
from imr_fast.engine.tangents import Tangents
from imr_fast.engine.trajectory import Trajectory
from imr_fast.evaluation.batch import Batch
from imr_fast.evaluation.job import Job
from imr_fast.evaluation.track import Track
from imr_fast.evaluation.window import Window, advance


class _Source:
    """The one batch that is really computed."""

    def __init__(self, job: Job, batch: Batch) -> None:
        self._job, self.batch, self._depth = job, batch, 0
        self.tape: list[State] = []
        self._tangents = Tangents(batch.trajectory.loop.state, 1) if job.options.lyapunov else None

    def record(self, steps: int) -> dict[str, Tensor]:
        """Put the next window on the tape. Returns the figures that all heads share."""
        self.tape, depth, twin = [], self._job.options.depth, None
        self.batch.begin_window(self._job)
        trajectory = self.batch.trajectory
        for _ in range(steps):
            # The first quarter is a transient, and the second turns the vectors.
            if self._tangents is not None and self._depth >= depth // 4:
                twin = twin or trajectory.differentiable()
                state, counts = trajectory.loop.state, self._depth >= depth // 2
                with Snapshot(twin.modules or (), state):  # so that it draws as the step will
                    self._tangents.push(twin, state, trajectory.since_binding, counts=counts)
            trajectory.skip(1)
            self.tape.append(copy_state(trajectory.state))
            self._depth += 1
        is_known = self._tangents is not None and self._depth == depth
        return {"lyapunov": self._tangents.exponents().T} if self._tangents and is_known else {}


class _Riding(Dynamics):
    """A model's head on the source's states. It is its own Reasoner."""

    training, noise = False, 0.0

    def __init__(self, model: Reasoner, source: _Source) -> None:
        self._model, self._source, self.predict, self.row = model, source, model.predict, 0
        self._start = copy_state(source.batch.trajectory.loop.state)

    def bind(self, x: Any, noise: Noise, backend: str) -> Dynamics:
        self._own = self._model.bind(x, noise, backend)
        return self

    def start(self, state: State | None) -> State:
        state, self._start = self._own.start(self._start), None
        self.backend = self._own.backend
        return state

    def substep(self, state: State, index: int) -> State:
        self.row += 1
        return self._source.tape[self.row - 1]

    def observe(self, state: State) -> Tensor:
        return self._own.observe(state)

    def readout(self, mean: Tensor) -> tuple[Tensor, Tensor | None]:
        return self._own.readout(mean)

    def watched(self, state: State) -> Tensor:
        return self._own.watched(state)


class _Rider:
    def __init__(self, job: Job, source: _Source) -> None:
        # The noise is in the tape's states already.
        self.job = dataclasses.replace(job, options=dataclasses.replace(job.options, noise=0.0))
        self._riding, lead = _Riding(job.model, source), source.batch
        options: dict[str, Any] = {
            "backend": job.options.backend,
            "readout": lead.trajectory.readout,
        }
        trajectory = Trajectory(self._riding, lead.trajectory.x, **options)
        tracks = [Track(track.index, track.restart) for track in lead.tracks]
        self._batch = Batch(tracks, trajectory, lead.target, lead.is_binary)

    def ride(self, steps: int, shared: dict[str, Tensor]) -> Window:
        self._riding.row = 0
        return advance(self.job, self._batch, steps, shared)


def on_tape(jobs: Sequence[Job], batch: Batch) -> Callable[[int], list[Window]]:
    """From a number of updates to each job's next window."""
    with unread():
        source = _Source(jobs[0], batch)
    riders = [_Rider(job, source) for job in jobs]

    def advance_all(steps: int) -> list[Window]:
        with unread():
            shared = source.record(steps)
        return [rider.ride(steps, shared) for rider in riders]

    return advance_all
