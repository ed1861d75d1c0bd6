"""One example up close: its trajectory's principal components (appendix B.5), and predictions."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from imr_fast.data.dataset import Part
from imr_fast.engine.reasoner import Reasoner
from imr_fast.evaluation.batch import Batch
from imr_fast.evaluation.options import Options
from imr_fast.evaluation.track import Track

SKETCH = 2048  # buckets that a state is summed into, to find its principal components
REGION_GRID = 24


@dataclass
class Portrait:
    x: np.ndarray
    target: np.ndarray
    predictions: dict[int, dict[str, np.ndarray]]  # by depth, then by readout
    correct: dict[str, list[bool]]  # by readout, at depths 1, 2, ...
    path: np.ndarray  # (depth + 1, 2), from the starting state on
    explained: np.ndarray  # the share of the variance on each of the two axes
    axes: tuple[np.ndarray, np.ndarray]
    regions: np.ndarray  # whether the head is right at each point of the plane's grid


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
    return batch.dynamics.watched(batch.loop.state).flatten().double().cpu()


def portray(
    model: Reasoner, options: Options, part: Part, index: int, depths: list[int]
) -> Portrait:
    """Runs the trajectory three times rather than store it."""
    depth = max(depths)
    predictions: dict[int, dict[str, np.ndarray]] = {}
    correct: dict[str, list[bool]] = {"mean": [], "last": []}
    sketches = []
    for reached, batch in enumerate(_replay(model, options, part, index, depth)):
        state = _vector(batch)
        if reached == 0:
            generator = torch.Generator().manual_seed(0)
            signs = torch.randint(2, state.shape, generator=generator) * 2 - 1
        padded = torch.nn.functional.pad(state * signs, (0, -len(state) % SKETCH))
        sketches.append(padded.view(-1, SKETCH).sum(0))
        if reached:
            for name, logits in (("mean", batch.read_mean()[0]), ("last", batch.last_logits())):
                prediction = batch.predict(logits)
                correct[name].append(torch.equal(prediction, batch.carried["target"]))
                if reached in depths:
                    predictions.setdefault(reached, {})[name] = prediction[0].cpu().numpy()
    sketch = torch.stack(sketches).nan_to_num(0, 0, 0)
    scores = torch.linalg.svd(sketch - sketch.mean(0), full_matrices=False).U[:, :2]

    centre, directions = torch.zeros_like(state), torch.zeros(len(state), 2, dtype=state.dtype)
    for score, batch in zip(scores, _replay(model, options, part, index, depth), strict=True):
        centre += _vector(batch) / (depth + 1)
        directions.addr_(_vector(batch), score)
    directions = torch.nn.functional.pad(torch.linalg.qr(directions).Q, (0, max(0, 2 - len(state))))

    points, variance = [], 1e-300
    for batch in _replay(model, options, part, index, depth):
        offset = _vector(batch) - centre
        points.append(offset @ directions)
        variance += float(offset.square().sum())
    path = torch.stack(points).numpy()
    margin = 0.1 * np.ptp(path, axis=0) + 1e-9
    across, up = np.linspace(path.min(0) - margin, path.max(0) + margin, REGION_GRID).T
    regions = [
        [_is_right(batch, centre + directions @ torch.tensor([a, b])) for a in across] for b in up
    ]
    x, target = (batch.carried[name][0].cpu().numpy() for name in ("x", "target"))
    explained = np.square(path).sum(0) / variance
    return Portrait(
        x, target, predictions, correct, path, explained, (across, up), np.array(regions)
    )


def _is_right(batch: Batch, vector: Tensor) -> bool:
    """Whether the head is right on the last state with its watched part set to `vector`."""
    dynamics, state = batch.dynamics, tree_map(Tensor.clone, batch.loop.state)
    watched = dynamics.watched(state)
    watched.copy_(vector.view(watched.shape))
    assert batch.loop.total is not None
    logits = dynamics.readout(dynamics.observe(state).to(batch.loop.total.dtype))[0]
    return torch.equal(batch.predict(logits), batch.carried["target"])
