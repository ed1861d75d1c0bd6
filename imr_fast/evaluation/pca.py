"""One example up close: its trajectory's principal components (appendix B.5), and predictions."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from imr_fast.core.model import info_of
from imr_fast.core.noise import seeded
from imr_fast.core.task import LabelledBatch
from imr_fast.core.tensors import (
    accumulate_dtype,
    copy_state,
    measured_parts,
    select_rows,
    tensors_in,
    upload,
)
from imr_fast.data.dataset import DataSet
from imr_fast.engine.trajectory import Trajectory
from imr_fast.evaluation.job import Job
from imr_fast.evaluation.loop import start_examples
from imr_fast.kernels import registry
from imr_fast.reports.report import READOUTS, Plane, Portrait, Row

DEEPEST = 128  # of the depths that are drawn by default
SKETCH = 2048  # buckets that a state is summed into, to find its principal components
REGION_GRID = 20
MOST_KEPT = 2**24  # values of states. A larger trajectory is computed again for each pass
STATES_AT_ONCE = 2**20  # values of the grid's states, for one call of the head
MOST_LOGITS = 2**20  # of one example. With more, the grid would take longer than the evaluation


class _Components:
    """The principal components of the states from depth `first` on, which need not be stored.

    It takes three passes over them: `sketch`, `weigh` and `project`.
    """

    def __init__(self, first: int, size: int) -> None:
        self.first = first
        self._signs = torch.randint(2, (size,), generator=torch.Generator().manual_seed(0)) * 2 - 1
        self._sketches: list[Tensor] = []
        self._centre = torch.zeros(size, dtype=torch.float64)
        self._sums = torch.zeros(size, 2, dtype=torch.float64)
        self._points: list[Tensor] = []
        self._variance = 1e-300

    def sketch(self, state: Tensor, depth: int) -> None:
        padded = F.pad(state * self._signs, (0, -len(state) % SKETCH))
        self._sketches.append(padded.view(-1, SKETCH).sum(0))

    @functools.cached_property
    def _scores(self) -> Tensor:
        sketches = torch.stack(self._sketches)
        left = torch.linalg.svd(sketches - sketches.mean(0), full_matrices=False).U
        return F.pad(left, (0, 1))[:, :2]

    def weigh(self, state: Tensor, depth: int) -> None:
        self._centre += state / len(self._scores)
        self._sums.addr_(state, self._scores[depth - self.first])

    @functools.cached_property
    def _directions(self) -> Tensor:
        return F.pad(torch.linalg.qr(self._sums).Q, (0, 2))[:, :2]

    def project(self, state: Tensor, depth: int) -> None:
        self._points.append((state - self._centre) @ self._directions)
        self._variance += float((state - self._centre).square().sum())

    def plane(self, is_right: Callable[[Tensor, Tensor, Tensor], Tensor] | None) -> Plane:
        """Return the plane, with the regions where is_right(centre, directions, points)."""
        path = torch.stack(self._points).numpy()
        margin = 0.1 * np.ptp(path, axis=0) + 1e-6
        across, up = np.linspace(path.min(0) - margin, path.max(0) + margin, REGION_GRID).T
        regions = None
        if is_right is not None:
            points = torch.cartesian_prod(torch.tensor(up), torch.tensor(across)).flip(1)
            regions = is_right(self._centre, self._directions, points).view(len(up), -1).numpy()
        explained = np.square(path).sum(0) / self._variance
        return Plane(self.first, path, explained, (across, up), regions)


def choose_example(job: Job, data: DataSet, rows: list[Row]) -> Row | None:
    """Return the row that was asked for, or else a small one that shows what the mean is for."""
    asked = job.options.picture_example
    if asked is None:
        candidates = [row for row in rows if row.example < len(data.parts[0])] or rows
    else:
        candidates = [row for row in rows if row.example == asked]
    return max(
        (row for row in candidates if row.finite),
        key=lambda row: (row.last_stability == "unstable", row.mean_correct),
        default=None,
    )


def read_example(data: DataSet, example: int) -> tuple[int, Any, Tensor]:
    """Return an example's index in its part, and its x and target as a batch of one."""
    index = example
    for part in data.parts:
        if index < len(part):
            break
        index -= len(part)
    with seeded(0):
        return index, *part.batch([index], None if part.lengths is None else part.lengths[index])


def portray(job: Job, data: DataSet, example: int) -> Portrait:
    """Run one example again as it was evaluated, and return what the report draws of it."""
    device = job.device
    if job.options.backend == "auto" and registry.gpu_of(device):
        job = job.on_backend("reference")  # checking kernels would take longer than the drawing
    deepest = min(job.options.depth, DEEPEST)
    depths = job.options.picture_depths or [round(deepest ** (n / 4)) for n in range(1, 5)]
    depth = max(depths)
    index, x, target = read_example(data, example)
    portrait = Portrait(f"Example {example}", *select_rows((x, target), 0), {}, {}, [])

    def replay() -> Iterator[Trajectory]:
        trajectory = start_examples(job, copy_state(x), index)
        yield trajectory
        for _ in range(depth):
            trajectory.advance(1)
            yield trajectory

    spans: list[_Components] = []
    kept: list[Tensor] = []
    with seeded(job.options.seed, device):
        for reached, trajectory in enumerate(replay()):
            state = _watched(trajectory)
            if reached == 0:
                labelled = LabelledBatch(job.task, trajectory.x, upload(target, device))
                # The transient dominates the whole trajectory, so its second half gets a plane too.
                spans = [_Components(first, len(state)) for first in (0, depth // 2)]
            else:
                _note_predictions(portrait, labelled, trajectory, is_drawn=reached in depths)
            _show(spans, _Components.sketch, state, reached)
            if len(state) * (depth + 1) <= MOST_KEPT:
                kept.append(state)
        if not trajectory.dynamics.watched(trajectory.state).is_floating_point():
            return portrait  # the head may be undefined between whole numbers

        for take in (_Components.weigh, _Components.project):
            for reached, state in enumerate(kept or map(_watched, replay())):
                _show(spans, take, state, reached)
        is_right = None
        if trajectory.last_logits().numel() <= MOST_LOGITS:
            is_right = functools.partial(_is_right, trajectory, labelled)
        portrait.planes = [span.plane(is_right) for span in spans]
    return portrait


def _show(spans: list[_Components], take: Callable[..., None], state: Tensor, depth: int) -> None:
    for span in spans:
        if depth >= span.first:
            take(span, state.double(), depth)


def _watched(trajectory: Trajectory) -> Tensor:
    watched = trajectory.dynamics.watched(trajectory.loop.state)
    return watched.flatten().cpu().to(accumulate_dtype(watched.dtype)).nan_to_num(0, 0, 0)


def _note_predictions(
    portrait: Portrait, labelled: LabelledBatch, trajectory: Trajectory, *, is_drawn: bool
) -> None:
    depth = int(trajectory.depths[0])
    both = trajectory.mean()[0], trajectory.last_logits()
    for name, logits in zip(READOUTS, both, strict=True):
        prediction = labelled.predict(logits)
        portrait.correct.setdefault(name, []).append(not labelled.differences(prediction))
        if is_drawn:
            portrait.predictions.setdefault(depth, {})[name] = prediction[0].cpu().clone()


def _is_right(
    trajectory: Trajectory,
    labelled: LabelledBatch,
    centre: Tensor,
    directions: Tensor,
    points: Tensor,
) -> Tensor:
    """Tell whether the head is right on the last state, with its watched part at each point."""
    # Another's state may have parts without a batch's axis, such as a counter.
    if info_of(trajectory.model).built_in:
        size = sum(part.numel() for part in tensors_in(trajectory.state))
        counts = [count for count in (4, REGION_GRID) if count * size <= STATES_AT_ONCE]
        rows = np.zeros(max(counts, default=1), np.int64)
        trajectory = trajectory.select(rows)
        labelled = labelled.select(upload(rows, labelled.target.device))
    dynamics = trajectory.dynamics
    state = copy_state(trajectory.loop.state)
    # With a mask, `watched` would return a copy.
    watched = dynamics.watched(state) if dynamics.mask is None else measured_parts(state)[0]
    dtype = cast(Tensor, trajectory.loop.total).dtype
    centre, directions, points = (
        each.to(accumulate_dtype(watched.dtype)).to(watched.device)
        for each in (centre, directions, points)
    )
    found = []
    for some in points.split(len(labelled.target)):
        with torch.autocast(watched.device.type, enabled=False):
            watched.copy_(torch.addmm(centre, some, directions.T).view(watched.shape))
        logits = dynamics.readout(dynamics.observe(state).to(dtype))[0]
        found.append(labelled.differences(labelled.predict(logits)) == 0)
    return torch.cat(found).cpu()
