"""Several heads, and tangent vectors, on one trajectory.

The block runs a window ahead and leaves its states on a tape. Each head is then evaluated as a
model whose step reads that tape, so its figures come from the same code as on its own.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from imr_fast.core.devices import unread
from imr_fast.core.dynamics import Dynamics
from imr_fast.core.noise import Noise
from imr_fast.core.reasoner import Reasoner, device_of
from imr_fast.core.state import State, copy_state
from imr_fast.data.dataset import Part
from imr_fast.engine.recompute import Snapshot
from imr_fast.engine.tangents import Tangents
from imr_fast.engine.trajectory import Trajectory
from imr_fast.evaluation import lag
from imr_fast.evaluation.batch import Batch
from imr_fast.evaluation.ending import end_tracks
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


def run_together(
    jobs: Sequence[Job],
    part: Part,
    tracks: Iterable[Track],
    size: int,
    reports: Sequence[Callable[[int], None]],
) -> Iterator[list[tuple[int, Track]]]:
    """As `run_tracks`, with the number of each track's job. None of the jobs stops early."""
    options, pending = jobs[0].options, iter(tracks)
    behind: lag.Lag[tuple[int, Track]] = lag.Lag(device_of(jobs[0].model))

    def read(windows: list[Window]) -> list[tuple[int, Track]]:
        found = []
        for number, window in enumerate(windows):
            going, ended = end_tracks(jobs[number], window)
            reports[number](going * window.steps + sum(options.depth - t.depth for t in ended))
            found += [(number, track) for track in ended]
        return found

    whole, odd = divmod(options.depth, options.window)
    while new := list(itertools.islice(pending, size)):
        batch = Batch.start(jobs[0], part, new)
        with unread():
            source = _Source(jobs[0], batch)
        riders = [_Rider(job, source) for job in jobs]
        for steps in [odd] * bool(odd) + [options.window] * whole:
            with unread():
                shared = source.record(steps)
            yield behind.put(functools.partial(read, [r.ride(steps, shared) for r in riders]))
    yield behind.catch_up()


def same_trajectory(model: Reasoner, other: Reasoner) -> bool:
    """Whether two models are known to differ in nothing but a head that the state never meets."""
    if type(model) is not type(other) or not hasattr(model, "_beside_head"):
        return False
    (facts, weights), (theirs, others) = model._beside_head(), other._beside_head()  # type: ignore[attr-defined]
    return (
        facts == theirs
        and weights.keys() == others.keys()
        and all(torch.equal(weight, others[name]) for name, weight in weights.items())
    )
