"""One example up close: its trajectory's principal components (appendix B.5), and predictions."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map

from imr_fast.data.dataset import Part
from imr_fast.engine.reasoner import Reasoner
from imr_fast.evaluation.batch import Batch
from imr_fast.evaluation.options import Options
from imr_fast.evaluation.track import Track

SKETCH = 2048  # buckets that a state is summed into, to find its principal components
REGION_GRID = 20


@dataclass
class Plane:
    """The first two principal components of the states from depth `first` on."""

    first: int
    path: np.ndarray  # (states, 2)
    explained: np.ndarray  # the share of the variance on each axis
    axes: tuple[np.ndarray, np.ndarray]
    regions: np.ndarray  # whether the head is right at each point of a grid


@dataclass
class Portrait:
    x: np.ndarray
    target: np.ndarray
    predictions: dict[int, dict[str, np.ndarray]]  # by depth, then by readout
    correct: dict[str, list[bool]]  # by readout, at depths 1, 2, ...
    planes: list[Plane]


class _Components:
    """Principal components in three passes over the states, which are never stored."""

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
        return torch.linalg.svd(sketches - sketches.mean(0), full_matrices=False).U[:, :2]

    def weigh(self, state: Tensor, depth: int) -> None:
        self._centre += state / len(self._scores)
        self._sums.addr_(state, self._scores[depth - self.first])

    @functools.cached_property
    def _directions(self) -> Tensor:
        return F.pad(torch.linalg.qr(self._sums).Q, (0, 2))[:, :2]

    def project(self, state: Tensor, _: int) -> None:
        self._points.append((state - self._centre) @ self._directions)
        self._variance += float((state - self._centre).square().sum())

    def plane(self, batch: Batch) -> Plane:
        path = torch.stack(self._points).numpy()
        margin = 0.1 * np.ptp(path, axis=0) + 1e-6
        across, up = np.linspace(path.min(0) - margin, path.max(0) + margin, REGION_GRID).T
        regions = [
            [
                _is_right(batch, self._centre + self._directions @ torch.tensor([a, b]))
                for a in across
            ]
            for b in up
        ]
        explained = np.square(path).sum(0) / self._variance
        return Plane(self.first, path, explained, (across, up), np.array(regions))


def _replay(
    model: Reasoner, options: Options, part: Part, index: int, depth: int
) -> Iterator[Batch]:
    """The evaluation's own trajectory, at depths 0 to `depth`."""
    batch = Batch.start(model, options, part, [Track(index, 0)])
    batch.begin_window()
    yield batch
    for reached in range(1, depth + 1):
        batch.score(1)
        yield batch
        batch.tracks[0].depth = reached
        if (options.depth - reached) % options.window == 0:
            batch.end_window()
            batch.begin_window()


def _vector(batch: Batch) -> Tensor:
    return batch.dynamics.watched(batch.loop.state).flatten().double().cpu().nan_to_num(0, 0, 0)


def portray(
    model: Reasoner, options: Options, part: Part, index: int, depths: list[int]
) -> Portrait:
    depth = max(depths)
    predictions: dict[int, dict[str, np.ndarray]] = {}
    correct: dict[str, list[bool]] = {"mean": [], "last": []}
    spans: list[_Components] = []
    for take in (_Components.sketch, _Components.weigh, _Components.project):
        for reached, batch in enumerate(_replay(model, options, part, index, depth)):
            state = _vector(batch)
            # The transient dominates the whole trajectory, so its second half gets its own plane.
            spans = spans or [_Components(first, len(state)) for first in (0, depth // 2)]
            for span in spans:
                if reached >= span.first:
                    take(span, state, reached)
            if reached and take is _Components.sketch:
                for name, logits in (("mean", batch.read_mean()[0]), ("last", batch.last_logits())):
                    prediction = batch.predict(logits)
                    correct[name].append(torch.equal(prediction, batch.carried["target"]))
                    if reached in depths:
                        predictions.setdefault(reached, {})[name] = prediction[0].cpu().numpy()
    x, target = (batch.carried[name][0].cpu().numpy() for name in ("x", "target"))
    return Portrait(x, target, predictions, correct, [span.plane(batch) for span in spans])


def _is_right(batch: Batch, vector: Tensor) -> bool:
    """Whether the head is right on the last state with its watched part set to `vector`."""
    dynamics, state = batch.dynamics, tree_map(Tensor.clone, batch.loop.state)
    watched = dynamics.watched(state)
    watched.copy_(vector.view(watched.shape))
    assert batch.loop.total is not None
    logits = dynamics.readout(dynamics.observe(state).to(batch.loop.total.dtype))[0]
    return torch.equal(batch.predict(logits), batch.carried["target"])
