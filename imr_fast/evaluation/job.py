"""What stays the same throughout an evaluation: its options, its measures and its precision."""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from imr_fast.core.loop import Rule
from imr_fast.core.model import Reasoner, Trainable, device_of, info_of, provenance_of
from imr_fast.core.task import LabelledBatch, Task, overrides
from imr_fast.core.tensors import metric_dtype
from imr_fast.engine.rollout import MAX_BATCH, check_depths
from imr_fast.errors import InputError, check_count, check_number
from imr_fast.kernels import registry
from imr_fast.reports.report import READOUTS

Metric = Callable[[Tensor, Tensor], Any]  # from logits and targets to (batch,)
WRONG, LOSS, FIRST_METRIC = range(3)  # the places of an example's measures


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `run_evaluation`, which are also the flags of `imr-fast evaluate`."""

    depth: int = 512
    """The recurrent updates for each example. By default 512, or a language model's own."""
    burn_in: int | None = None
    """The first updates to leave out of the mean. By default, as many as in training."""
    readout: Literal["mean", "last"] | None = None
    """The readout that halting and the choice among restarts go by. By default it is the one that
    the model was trained on, or else the mean. The report always has the figures of both."""
    limit: int | None = None
    """Keep only the first N examples of each size."""
    split: str = "test"
    """Which split to read, where the source has several."""
    backend: str = "auto"
    """The kernels to run: auto, reference, native or triton."""
    batch: int | None = None
    """The number of trajectories that run at once. By default it suits the device's memory."""
    noise: float = 0.0
    """The standard deviation of the noise that is added to the state in each update."""
    seed: int = 0
    """The seed of the random starts and the noise."""
    score_depths: tuple[int, ...] = ()
    """Score only at these depths and at the full depth, which saves time with a large vocabulary.
    By default every depth is scored."""
    stability_window: int | None = None
    """The number of last depths that decide stability. By default 101 for images, and else 64."""
    early_stop: bool = False
    """Stop an example once its running mean has settled, and extrapolate the rest. A heuristic."""
    halt: bool = False
    """Stop an example once its halting logit is positive, and keep that answer."""
    halt_every: int = 50
    """Look at the halting logit at every multiple of this depth."""
    window: int = 50
    """The updates that are computed between two reads of the results. It is also the span of each
    mean that early stopping compares, and the longest period that can be found."""
    restarts: int = 1
    """The number of random starts for each example."""
    vote: bool = False
    """Insist on a vote over each puzzle's augmentations, for pass@1 and pass@2. It is held anyway
    where the puzzles' names record augmentations, as for ARC."""
    max_confidence: bool = False
    """Also score the prediction of the most confident depth (Deep Thinking only)."""
    lyapunov: bool = False
    """Estimate each example's largest Lyapunov exponent, and give the figures of fixed points,
    cycles, chaos and diverging states apart. It takes several times as long."""
    pictures: bool = True
    """Draw one example's trajectory and predictions in the report."""
    picture_example: int | None = None
    """Which example to draw. By default, one whose last-state prediction keeps changing."""
    picture_depths: tuple[int, ...] = ()
    """The depths at which to draw its prediction. By default, four depths up to 128."""
    token_examples: int = 4
    """For text: the number of first examples that the report shows token by token."""
    overwrite: bool = False
    """Replace a different evaluation in the output folder."""

    def check(self) -> None:
        """Refuse values that are out of range, or that cannot go together."""
        check_depths(self.depth, self.burn_in or 0, None)
        check_number("noise", self.noise)
        check_count("seed", self.seed, 0, 2**63 - 1)
        check_count("window", self.window, 2, 10_000)
        check_count("halt_every", self.halt_every, 1)
        check_count("restarts", self.restarts, 1, 2**16)
        check_count("token_examples", self.token_examples, 0)
        for name, most in (("limit", None), ("batch", MAX_BATCH), ("stability_window", None)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 1, most)
        for name in ("picture_depths", "score_depths"):
            for depth in getattr(self, name):
                check_count(f"each of {name}", depth, 1, self.depth)
        if self.readout not in (None, *READOUTS):
            raise InputError(f"readout must be mean or last, not {self.readout!r}")
        for name in ("max_confidence", "lyapunov"):
            if getattr(self, name) and self.stops:
                raise InputError(f"{name} needs every depth, so it cannot go with stopping early")
        if len(self.score_depths) and self.stops:
            raise InputError("score_depths cannot go with stopping early")

    @property
    def stops(self) -> bool:
        """Whether an example may end before the full depth."""
        return self.early_stop or self.halt


def default_depth(model: object) -> int:
    """Return the depth to run at, unless told otherwise. A language model has its own."""
    info = info_of(model)
    return info.depth if info.task == "text" and info.depth else Options.depth


@dataclass(frozen=True)
class Job:
    """One model under one task, with the options and what they mean for it."""

    model: Reasoner
    task: Task
    options: Options
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    has_loss: bool = True
    targets_are_bits: bool = True  # whether every target of the data is 0 or 1

    @functools.cached_property
    def device(self) -> torch.device:
        return device_of(self.model)

    @functools.cached_property
    def burn_in(self) -> int:
        """The one that was asked for, or else the checkpoint's, or else the module's own."""
        own = [provenance_of(self.model).burn_in, info_of(self.model).burn_in]
        choices = [self.options.burn_in, *own, 0]
        burn_in = next(choice for choice in choices if choice is not None)
        return min(burn_in, self.options.depth - 1)

    @functools.cached_property
    def readout(self) -> str:
        """The one that was asked for, or else the checkpoint's, or else the mean."""
        return self.options.readout or provenance_of(self.model).readout or "mean"

    @property
    def stability_window(self) -> int:
        return min(self.options.depth, self.options.stability_window or self.task.stability_window)

    @functools.cached_property
    def is_scored(self) -> np.ndarray:
        """For each depth from 0, whether the readouts are scored there."""
        options = self.options
        is_scored = np.full(options.depth + 1, not len(options.score_depths))
        is_scored[[*options.score_depths, options.depth]] = True
        is_scored[0] = False
        return is_scored

    def may_halt(self, depths: np.ndarray) -> np.ndarray:
        """Mark the depths at which the halting logit is looked at."""
        is_between = (self.burn_in < depths) & (depths < self.options.depth)
        return is_between & (depths % self.options.halt_every == 0) & self.options.halt

    @property
    def rule(self) -> Rule | None:
        """The scoring of a fused loop that gives the same figures as `measure`, if there is one."""
        task = self.task
        if self.metrics or not self.has_loss or len(self.options.score_depths):
            return None
        if task.scoring_rule is not None:
            return task.scoring_rule if self.targets_are_bits else None
        argmaxes = Task.predict, Trainable.predict
        takes_argmax = inspect.ismethod(task.predict) and task.predict.__func__ in argmaxes
        is_own = any(overrides(task, name) for name in ("loss", "scored", "weights", "matches"))
        return "classes" if takes_argmax and task.class_axis == -1 and not is_own else None

    def measure(self, labelled: LabelledBatch, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the prediction, and (batch, measures): wrong cells, loss, and each metric."""
        prediction = labelled.predict(logits)
        wrong = labelled.differences(prediction).to(metric_dtype(logits))
        measures = [wrong, labelled.loss(logits) if self.has_loss else torch.zeros_like(wrong)]
        for name, metric in self.metrics.items():
            values = torch.as_tensor(metric(logits, labelled.target), device=wrong.device)
            if values.shape != wrong.shape:
                raise InputError(
                    f"the metric {name!r} must return one value for each example, "
                    f"{tuple(wrong.shape)}, and returned {tuple(values.shape)}"
                )
            measures.append(values)
        return prediction, torch.stack([values.to(wrong.dtype) for values in measures], 1)

    def on_backend(self, backend: str) -> "Job":
        """Return the same job with other kernels."""
        return dataclasses.replace(self, options=dataclasses.replace(self.options, backend=backend))

    @contextlib.contextmanager
    def in_float32(self) -> Iterator["Job"]:
        """Yield the job that runs an example again after it has overflowed float16."""
        model: Any = copy.deepcopy(self.model)
        model.compute_in(torch.float32)
        with torch.autocast(self.device.type, enabled=False):
            # This backend has float32 on every device, and needs no check at first use.
            yield dataclasses.replace(self.on_backend("reference"), model=model)


def compute_in(model: Any, dtype: torch.dtype | None) -> contextlib.AbstractContextManager[Any]:
    """Set a model's precision, or with None leave it. Run the model within the result.

    A model without a `compute_in` of its own gets 16 bits by autocast.
    """
    if dtype is None:
        return contextlib.nullcontext()
    if info_of(model).has_compute_in:
        model.compute_in(dtype)
    elif dtype.itemsize == 2:
        return torch.autocast(device_of(model).type, dtype)
    else:
        model.to(dtype)
    return contextlib.nullcontext()


def dtype_of(model: object) -> torch.dtype | None:
    """Return the dtype of the model's arithmetic, or None if neither it nor autocast names one."""
    kind = device_of(model).type
    of_autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    return getattr(model, "dtype", of_autocast)


def can_rerun(model: object) -> bool:
    """Tell whether the model computes in float16 and could in float32. bfloat16 has that range."""
    return info_of(model).has_compute_in and dtype_of(model) == torch.float16


def rounds_to_tf32(model: object) -> bool:
    """Tell whether the model computes in float32, and its GPU rounds the factors to TF32."""
    gpu = registry.gpu_of(device_of(model))
    if gpu is None or gpu.capability < 80 or not isinstance(model, nn.Module):
        return False
    weights = [weight for weight in model.parameters() if weight.dtype == torch.float32]
    if not weights or getattr(model, "dtype", torch.float32) != torch.float32:
        return False
    convolves = any(hasattr(layer, "output_padding") for layer in model.modules())
    multiplies = not convolves or any(weight.dim() == 2 for weight in weights)
    if convolves and registry.uses_tf32("conv"):
        return True
    return multiplies and registry.uses_tf32("matmul")
