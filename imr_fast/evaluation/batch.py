"""Trajectories under way, which can be split and joined between windows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from imr_fast.data.dataset import Part
from imr_fast.data.hashing import seeds_for
from imr_fast.engine.reasoner import Dynamics, Reasoner
from imr_fast.evaluation.options import Options
from imr_fast.evaluation.track import Track
from imr_fast.kernels import flags
from imr_fast.kernels.loop import Loop
from imr_fast.kernels.noise import Noise


def device_of(model: object) -> torch.device:
    tensors = [*model.parameters(), *model.buffers()] if isinstance(model, torch.nn.Module) else []
    return tensors[0].device if tensors else torch.device("cpu")


def per_example(values: Tensor, like: Tensor) -> Tensor:
    """(batch,) values, shaped to broadcast over `like`."""
    return values.to(like).view(-1, *[1] * (like.dim() - 1))


class Batch:
    """`carried` holds tensors with one row for each track: all that moves with an example."""

    def __init__(
        self, model: Reasoner, options: Options, tracks: list[Track], carried: dict[str, Any]
    ) -> None:
        self.model, self.options, self.tracks, self.carried = model, options, tracks, carried
        self._running: tuple[Dynamics, Loop] | None = None
        self._predictions: list[Tensor] | None = None

    @classmethod
    def start(cls, model: Reasoner, options: Options, part: Part, tracks: list[Track]) -> "Batch":
        x, target = part.batch(np.array([track.index for track in tracks]))
        device = device_of(model)
        return cls(model, options, tracks, {"x": x.to(device), "target": target.to(device)})

    def __len__(self) -> int:
        return len(self.tracks)

    def select(self, rows: list[int]) -> "Batch":
        carried = tree_map(lambda tensor: tensor[rows], self.carried)
        return Batch(self.model, self.options, [self.tracks[row] for row in rows], carried)

    def join(self, other: "Batch") -> "Batch":
        carried = tree_map(lambda *pair: torch.cat(pair), self.carried, other.carried)
        return Batch(self.model, self.options, self.tracks + other.tracks, carried)

    def begin_window(self) -> None:
        """Bind the model to these examples, unless it still is."""
        options = self.options
        if self._running is None or options.noise:
            # Each window has its own noise, so it is the same wherever the batch was rearranged.
            numbers = np.array([(track.index, track.restart, track.depth) for track in self.tracks])
            noise = Noise(options.noise, seeds=seeds_for(options.seed, *numbers.T))
            dynamics = self.model.bind(self.carried["x"], noise, options.backend)
            start = dynamics.start(self.carried.get("state"))
            loop = dynamics.loop(start)
            loop.resume(self.carried.get("total"), self.carried.get("last"))
            self._running = dynamics, loop
        self._depths = torch.tensor([track.depth for track in self.tracks]).to(
            self.carried["target"]
        )
        target = self.carried["target"]
        self._binary = bool(((target == 0) | (target == 1)).all())

    def end_window(self) -> None:
        self.carried |= {"state": self.loop.state, "total": self.loop.total, "last": self.loop.last}

    @property
    def dynamics(self) -> Dynamics:
        assert self._running is not None
        return self._running[0]

    @property
    def loop(self) -> Loop:
        assert self._running is not None
        return self._running[1]

    def read_mean(self) -> tuple[Tensor, Tensor | None]:
        """The logits and the halting logit of the mean so far."""
        total = self.loop.total
        assert total is not None
        return self.dynamics.readout(total / per_example(self._depths, total))

    def last_logits(self) -> Tensor:
        """They may share the loop's buffer: clone them to keep them past the next step."""
        assert self.loop.last is not None and self.loop.total is not None
        return self.dynamics.readout(self.loop.last.to(self.loop.total.dtype))[0]

    def predict(self, logits: Tensor, rows: slice = slice(None)) -> Tensor:
        """The prediction, with the target's own mark on the cells that are not scored."""
        target = self.carried["target"][rows]
        return torch.where(target < 0, target, self.model.predict(logits, self.carried["x"][rows]))

    def score(self, steps: int) -> Tensor:
        """Advance, and return the (steps, batch) flags of both readouts."""
        if self._binary and (fused := self.loop.score(steps, self.carried["target"])) is not None:
            self._depths += steps
            self._predictions = None
            return fused
        return torch.stack([self._score_step() for _ in range(steps)])

    def _score_step(self) -> Tensor:
        def differ(a: Tensor, b: Tensor) -> Tensor:
            return (a != b).reshape(len(a), -1).any(1)

        before = self._predictions
        if before is None and self.loop.total is not None:
            before = [self.predict(self.read_mean()[0]), self.predict(self.last_logits())]
        self.loop.advance(1)
        self._depths += 1
        logits, target = self.read_mean()[0], self.carried["target"]
        self._predictions = mean, last = [self.predict(logits), self.predict(self.last_logits())]
        before = before or self._predictions
        return (
            flags.MEAN_WRONG * differ(mean, target)
            + flags.LAST_WRONG * differ(last, target)
            + flags.MEAN_CHANGED * differ(mean, before[0])
            + flags.LAST_CHANGED * differ(last, before[1])
            + flags.NON_FINITE * ~logits.reshape(len(logits), -1).sum(1).isfinite()
        ).int()
