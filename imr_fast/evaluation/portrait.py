"""One example up close: its trajectory's principal components (appendix B.5), and predictions."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from imr_fast import randomness
from imr_fast.core import trees
from imr_fast.core.reasoner import device_of
from imr_fast.core.state import copy_state, wide
from imr_fast.data.dataset import DataSet, Part
from imr_fast.evaluation import precision
from imr_fast.evaluation.batch import Batch
from imr_fast.evaluation.job import Job
from imr_fast.evaluation.track import Track
from imr_fast.kernels import cards
from imr_fast.reports.portrait import Plane, Portrait
from imr_fast.reports.report import Row

DEEPEST = 128
SKETCH = 2048  # buckets that a state is summed into, to find its principal components
REGION_GRID = 20
KEPT = 2**24  # values of states. A larger trajectory is computed again for each pass
AT_ONCE = 2**20  # values of the grid's states, for one call of the head


class _Components:
    """Principal components in three passes over the states, which need not be stored."""

    def __init__(self, first: int, size: int) -> None:
        self.first = first
        self._signs = torch.randint(2, (size,), generator=torch.Generator().manual_seed(0)) * 2 - 1
        self._sketches: list[Tensor] = []
        self._centre = torch.zeros(size, dtype=torch.float64)
        self._sums = torch.zeros(size, 2, dtype=torch.float64)
        self._points: list[Tensor] = []
        self._variance = 1e-300

    def sketch(self, state: Tensor, _: int) -> None:
        self._sketches.append(
            F.pad(state * self._signs, (0, -len(state) % SKETCH)).view(-1, SKETCH).sum(0)
        )

    @functools.cached_property
    def _scores(self) -> Tensor:
        sketches = torch.stack(self._sketches)
        return F.pad(torch.linalg.svd(sketches - sketches.mean(0), False).U, (0, 1))[:, :2]

    def weigh(self, state: Tensor, depth: int) -> None:
        self._centre += state / len(self._scores)
        self._sums.addr_(state, self._scores[depth - self.first])

    @functools.cached_property
    def _directions(self) -> Tensor:
        return F.pad(torch.linalg.qr(self._sums).Q, (0, 2))[:, :2]

    def project(self, state: Tensor, _: int) -> None:
        self._points.append((state - self._centre) @ self._directions)
        self._variance += float((state - self._centre).square().sum())

    def plane(self, is_right: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Plane:
        path = torch.stack(self._points).numpy()
        margin = 0.1 * np.ptp(path, axis=0) + 1e-6
        across, up = np.linspace(path.min(0) - margin, path.max(0) + margin, REGION_GRID).T
        points = torch.cartesian_prod(torch.tensor(up), torch.tensor(across)).flip(1)
        regions = is_right(self._centre, self._directions, points).view(len(up), len(across))
        explained = np.square(path).sum(0) / self._variance
        return Plane(self.first, path, explained, (across, up), regions.numpy())


def _replay(job: Job, part: Part, index: int, depth: int) -> Iterator[Batch]:
    """The evaluation's own trajectory, at depths 0 to `depth`."""
    randomness.reseed(job.options.seed, device_of(job.model))  # for what a step draws itself
    batch = Batch.start(job, part, [Track(index, 0)])
    yield batch
    for reached in range(1, depth + 1):
        batch.trajectory.advance(1)
        yield batch
        if (job.options.depth - reached) % job.options.window == 0:
            batch.begin_window(job)


def _watched(batch: Batch) -> Tensor:
    watched = batch.trajectory.dynamics.watched(batch.trajectory.loop.state)
    return watched.flatten().cpu().to(wide(watched.dtype)).nan_to_num(0, 0, 0)


def _is_right(job: Job, batch: Batch, centre: Tensor, directions: Tensor, points: Tensor) -> Tensor:
    """Whether the head is right on the last state, with its watched part at each point."""
    size = sum(part.numel() for part in trees.tensors(batch.trajectory.state))
    # Another's state may have parts without a batch's axis, such as a counter.
    counts = (4, REGION_GRID) if batch.trajectory.dynamics._plan else ()
    rows = max((count for count in counts if count * size <= AT_ONCE), default=1)
    copies = batch.select([0] * rows)
    loop, dynamics = copies.trajectory.loop, copies.trajectory.dynamics
    answers = copies.answers(job)
    assert loop.total is not None
    state, found = copy_state(loop.state), []
    watched = dynamics.watched(state)
    centre, directions, points = (
        each.to(wide(watched.dtype)).to(watched.device) for each in (centre, directions, points)
    )
    for some in points.split(rows):
        with torch.autocast(watched.device.type, enabled=False):
            watched.copy_(torch.addmm(centre, some, directions.T).view(watched.shape))
        logits = dynamics.readout(dynamics.observe(state).to(loop.total.dtype))[0]
        found.append(answers.differences(answers.predict(logits)) == 0)
    return torch.cat(found).cpu()


def portray(job: Job, part: Part, index: int, depths: list[int], title: str = "") -> Portrait:
    depth = max(depths)
    predictions: dict[int, dict[str, Tensor]] = {}
    correct: dict[str, list[bool]] = {"mean": [], "last": []}
    spans: list[_Components] = []
    kept: list[Tensor] = []

    def show(take: Callable[[_Components, Tensor, int], None], state: Tensor, reached: int) -> None:
        for span in spans:
            if reached >= span.first:
                take(span, state.double(), reached)

    for reached, batch in enumerate(_replay(job, part, index, depth)):
        trajectory, answers, state = batch.trajectory, batch.answers(job), _watched(batch)
        # The transient dominates the whole trajectory, so its second half gets its own plane.
        spans = spans or [_Components(first, len(state)) for first in (0, depth // 2)]
        show(_Components.sketch, state, reached)
        if len(state) * (depth + 1) <= KEPT:
            kept.append(state)
        both = {"mean": trajectory.mean()[0], "last": trajectory.last_logits()} if reached else {}
        for name, logits in both.items():
            prediction = answers.predict(logits)
            correct[name].append(not answers.differences(prediction))
            if reached in depths:
                predictions.setdefault(reached, {})[name] = prediction[0].cpu().clone()
    if not trajectory.dynamics.watched(trajectory.state).is_floating_point():
        spans = []  # the head may be undefined between whole numbers
    for take in (_Components.weigh, _Components.project):
        for reached, state in enumerate(kept or map(_watched, _replay(job, part, index, depth))):
            show(take, state, reached)
    planes = [span.plane(functools.partial(_is_right, job, batch)) for span in spans]
    return Portrait(title, *trees.select(part.batch([index]), 0), predictions, correct, planes)


def portrait_for(job: Job, data: DataSet, rows: list[Row]) -> Portrait | None:
    """Of the example that was asked for, or else of a small one that shows what the mean is for."""
    options, example = job.options, job.options.picture_example
    if example is None:
        example = max(
            [row for row in rows if row.example < len(data.parts[0])] or rows,
            key=lambda row: (row.finite, row.last_stability == "unstable", row.mean_correct),
        ).example
    if (
        drawn := next((row for row in rows if row.example == example), None)
    ) is None or not drawn.finite:
        return None
    index = example
    for part in data.parts:
        if index < len(part):
            break
        index -= len(part)
    usual = [max(1, round(min(options.depth, DEEPEST) ** (n / 4))) for n in range(1, 5)]
    what = part, index, list(options.picture_depths) or usual, f"Example {example}"
    plain = dataclasses.replace(job, options=dataclasses.replace(options, backend="reference"))
    with randomness.seeded(options.seed, device_of(job.model)):
        if drawn.rerun_in_float32:
            with precision.in_float32(job.model) as model:
                return portray(dataclasses.replace(plain, model=model), *what)
        # Checking the kernels for a batch of one would take longer than the drawing.
        unchecked = options.backend == "auto" and cards.card_of(device_of(job.model))
        return portray(plain if unchecked else job, *what)
