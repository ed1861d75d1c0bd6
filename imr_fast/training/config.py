"""Every setting of a training run, in a group for each part. presets.py holds the recipes.

`Settings` joins the groups by inheritance, so a setting has one flat name as a flag, a YAML key, a
keyword and an attribute. To add one, give its group a documented field, and `Keywords` a line.
"""

import contextlib
import dataclasses
import json
import numbers
import os
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import torch
import yaml
from torch import nn

from imr_fast import migrate
from imr_fast.core.task import Task
from imr_fast.engine.rollout import MAX_BATCH, check_depths
from imr_fast.errors import InputError, check_count, check_known, check_number, naming
from imr_fast.files import check_format, path_of, read_yaml
from imr_fast.models import FAMILIES
from imr_fast.models.base import MAX_WIDTH
from imr_fast.names import is_code

FORMAT = 2  # of settings.yaml
IN_MEMORY = "<in memory>"  # what a run records of data that the call brought
SOURCES = {"train": "data", "validation": "validation_data", "test": "test_data"}  # by split


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The run, its folder and its logs."""

    preset: str = "sudoku-imr"
    """The recipe that gives the other settings their defaults: quickstart, unless you name one.
    "finetune" stands for the fine-tuning preset that fits the model of `init`."""
    out: str | None = None
    """The run folder. By default it is a new one under runs/."""
    resume: bool = False
    """Continue the run in that folder."""
    overwrite: bool = False
    """Replace the run in that folder."""
    seed: int = 0
    """Seeds the weights, the order of the examples, the random starts and the noise."""
    checkpoint_every: int = 500
    """Updates between two writes of last.safetensors."""
    log_every: int = 10
    """Updates between two lines of metrics.jsonl."""
    tensorboard: bool = False
    """Log to TensorBoard too."""
    wandb: str | None = None
    """Log to this Weights & Biases project too."""


@dataclass(frozen=True, kw_only=True)
class DeviceConfig:
    """Where and how the arithmetic is done."""

    device: str = "auto"
    """auto, cpu, cuda, or another of torch's devices."""
    precision: Literal["auto", "float32", "bfloat16", "float64"] = "auto"
    """The dtype of the arithmetic. auto is bfloat16 on a GPU and float32 on a CPU. It leaves your
    own model as it is, and fine-tunes in bfloat16 only what was trained in it."""
    backend: str = "auto"
    """The kernels: auto, reference, native or triton."""
    lean: bool | None = None
    """Recompute activations in the backward pass, for far less memory and a little more time. By
    default they are kept if they fit."""
    micro_batch: int | None = None
    """Examples in one forward pass. Smaller ones give the same gradient in less memory. By default
    it is as many as fit."""
    cuda_graph: bool | None = None
    """On a GPU, replay each update as a CUDA graph, which runs no Python. By default that is done
    for a built-in model on a built-in task, and for ImR(cuda_graph=True)."""


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """The examples and their task."""

    data: str = "sudoku-extreme"
    """The source to train on: a path or a name."""
    validation_data: str | None = None
    """A source for validation. By default it is the data's own split, or else held-out examples."""
    test_data: str | None = None
    """A source for the final evaluation. By default it is the data's own split."""
    train_examples: int | None = 1000
    """At most this many training puzzles. None takes all, which is the default for data that you
    name, unless you name a preset too."""
    validation_examples: int | None = 10_000
    """The same for validation. Where examples must be held out, None holds out up to 200."""
    test_examples: int | None = None
    """The same for the test puzzles of each size."""
    sampling: Literal["random", "first"] = "random"
    """Whether those three caps take a seeded sample, or the first examples."""
    task: str = "auto"
    """sudoku, maze, maze-image, pixels, prefix-sums, classes, text, or package.module:MyTask. auto
    is the one whose rules the data obeys."""
    augment: bool = True
    """Apply the task's augmentation: for Sudoku, a random symmetry."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The model. DT takes width, recall and group_norm, and the others width and the rest."""

    model: str = "eqr"
    """eqr, trm, hrm, dt, or package.module:factory. trm and hrm embed each of the puzzles."""
    init: str | None = None
    """A checkpoint to start from. Its architecture replaces the sizes below."""
    init_config: str | None = None
    """Overrides for that checkpoint's settings, such as L_cycles=4,group_norm=true."""
    width: int = 512
    """The channels of the state."""
    recall: bool = True
    """Let every recurrent update see the input again."""
    group_norm: bool = False
    """Normalise after each convolution of the residual blocks."""
    layers: int = 2
    """The layers of the recurrent network."""
    high_layers: int | None = None
    """Those of HRM's network for the high state. By default it has as many as the low one."""
    mixing: Literal["mixer", "attention"] = "mixer"
    """How a layer mixes positions: by a swiglu over them, or by attention."""
    heads: int = 8
    """The heads of the attention."""
    rope_base: float = 10_000.0
    """The base of its rotary position encoding."""
    prefix: int = 16
    """Learned positions in front of the grid, or 0 for none."""
    low_updates: int = 6
    """J, the updates of the low state in one recurrent update."""
    damping: float = 0.95
    """EqR's λ: the share of a new state in the damped update."""
    inner_multiple: int = 256
    """The inner size of a swiglu is rounded up to a multiple of this."""
    inner: int | None = None
    """One inner size for every swiglu, in place of that rule."""


@dataclass(frozen=True, kw_only=True)
class AlgorithmConfig:
    """The rollouts of an update, and their loss."""

    method: Literal["deep-supervision", "progressive", "finetune"] = "deep-supervision"
    """Algorithm 1, Deep Thinking's progressive loss, or training the head alone."""
    readout: Literal["mean", "last"] = "mean"
    """Predict from the mean over the trajectory (ImR), or from its last state (the baseline)."""
    depth: int = 36
    """L, the recurrent updates in one optimizer update."""
    grad_steps: int = 4
    """K, how many of the last of them carry gradient in deep supervision."""
    burn_in: int = 0
    """The first recurrent updates, which are left out of the mean."""
    noise: float = 0.01
    """The standard deviation of the transition noise, in training and validation."""
    outer_steps: int = 16
    """The most inner loops for one example."""
    exploration: float = 0.1
    """The chance that a random minimum of outer steps overrules the halting head."""
    replace_probability: float = 0.0
    """The chance that an example is replaced after an inner loop anyway."""
    progressive_weight: float = 0.01
    """The share of the progressive term in the progressive loss."""
    loss: Literal["stablemax", "softmax"] = "stablemax"
    """How the cross-entropy turns logits into probabilities, also in `super().loss` of a Task."""
    halt_weight: float = 0.5
    """The weight of the halting head's loss."""
    state_penalty: float = 0.0
    """The weight of the last state's mean square in the loss."""

    def burn_in_for(self, depth: int, burn_in: int) -> int:
        """Return the burn-in at which the mean over `depth` updates is this run's readout."""
        return burn_in if self.readout == "mean" else depth - 1


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """The optimizer and its schedule."""

    steps: int = 50_000
    """Optimizer updates."""
    batch: int = 768
    """Examples in one update, over all processes."""
    optimizer: Literal["adam-atan2", "adamw", "adam", "muon"] = "adam-atan2"
    """adam couples its weight decay to the gradient, as an L2 term. muon trains the block's
    matrices by Muon, and the other weights by AdamW."""
    lr: float = 1e-4
    """The learning rate after the warm-up."""
    beta1: float = 0.9
    """The decay of Adam's first moment, and Muon's momentum."""
    beta2: float = 0.95
    """The decay of Adam's second moment."""
    weight_decay: float = 1.0
    """Each update shrinks a weight by this times the learning rate."""
    muon_lr: float = 0.02
    """The learning rate of the matrices that Muon trains."""
    muon_decay: float = 0.1
    """Their weight decay."""
    prefix_lr: float = 1e-4
    """The learning rate of signSGD, which trains the prefix or the puzzles' embeddings."""
    block_lr_scale: float = 1.0
    """Multiplies the learning rate of the recurrent block, for Deep Thinking or an ImR."""
    warmup: int = 2000
    """Updates over which the learning rate rises."""
    warmup_stages: int | None = None
    """By default it rises linearly. With N it is 1 − exp(−n / N) in the nth of N equal stages, and
    full from the last on, as in Deep Thinking's code."""
    decay_steps: int | None = None
    """The update at which a cosine decay reaches 2% of the rate, or None for no decay. Where the
    preset has a decay, it ends with the run by default."""
    clip: float | None = None
    """The largest gradient norm, or None for no clipping."""
    ema: float | None = 0.999
    """The coefficient of the weights' moving average, which validation and evaluation use."""


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig:
    """Validation, and the final evaluation."""

    validate_every: int = 1000
    """Updates between two validations."""
    validation_depth: int | None = None
    """Validate on the mean up to this depth. By default validation runs outer_steps inner loops,
    and averages the last."""
    select: Literal["accuracy", "loss"] = "accuracy"
    """The validation figure that picks best.safetensors. A tie goes to the lower loss."""
    evaluate: bool = True
    """End with an evaluation of the best checkpoint, in eval/."""
    test_depth: int = 1024
    """The depth of that evaluation."""
    test_burn_in: int | None = None
    """The burn-in that the checkpoint is read with: in that evaluation, in later ones, and up to
    validation_depth. By default it is burn_in."""
    stability_window: int = 64
    """The last predictions that decide whether an answer is stable."""


GROUPS = (
    RunConfig,
    DeviceConfig,
    DataConfig,
    ModelConfig,
    AlgorithmConfig,
    OptimizerConfig,
    EvaluationConfig,
)
NAMES = tuple(field.name for group in GROUPS for field in dataclasses.fields(group))
SIZES = NAMES[NAMES.index("width") : NAMES.index("inner") + 1]
FOR_ONE_START = ("out", "resume", "overwrite")  # these are not stored with a run

_MAXIMUM = {"batch": MAX_BATCH, "width": MAX_WIDTH}
_MAY_BE_ZERO = {"seed", "prefix", "grad_steps", "burn_in", "test_burn_in", "warmup", "steps"}
_SHARES = {"damping", "exploration", "replace_probability", "progressive_weight", "ema"}


@dataclass(frozen=True, kw_only=True)
class Settings(
    EvaluationConfig,
    OptimizerConfig,
    AlgorithmConfig,
    ModelConfig,
    DataConfig,
    DeviceConfig,
    RunConfig,
):
    """All settings of a run, checked. The defaults are the paper's ImR on Sudoku-Extreme."""

    def __post_init__(self) -> None:
        for name in NAMES:
            value = _typed(name, getattr(self, name))
            object.__setattr__(self, name, value)
            if type(value) is int:
                least = 0 if name in _MAY_BE_ZERO else 1
                check_count(name, value, least, _MAXIMUM.get(name, 2**63 - 1))
            elif type(value) is float:
                check_number(name, value, 0, 1 if name in _SHARES else 1e30)

        grad_steps = self.grad_steps if self.method == "deep-supervision" else None
        check_depths(self.depth, self.burn_in, grad_steps)
        check_depths(self.validation_depth or self.depth * self.outer_steps, 0, None)
        check_depths(self.test_depth, 0, None)
        if max(self.beta1, self.beta2) >= 1:
            raise InputError("beta1 and beta2 must be below 1")
        if self.resume and (self.overwrite or self.out is None):
            raise InputError("resume needs the run's folder (--out), and cannot go with overwrite")
        if self.model not in FAMILIES and not is_code(self.model):
            raise InputError(
                f"model must be one of {', '.join(FAMILIES)}, or package.module:factory, "
                f"not {self.model!r}"
            )
        if self.method == "finetune" and self.init is None and not is_code(self.model):
            raise InputError("fine-tuning needs a model: imr-fast finetune MODEL, or --init MODEL")

    @property
    def reading_burn_in(self) -> int:
        """The burn-in with which the trained model is read."""
        return self.burn_in if self.test_burn_in is None else self.test_burn_in

    def stored(self) -> dict[str, Any]:
        """Return the settings that a run stores, by name."""
        return {name: getattr(self, name) for name in NAMES if name not in FOR_ONE_START}

    def to_yaml(self) -> str:
        return yaml.safe_dump({"format": FORMAT, **self.stored()}, sort_keys=False)


PathName = str | os.PathLike[str]


class Keywords(TypedDict, total=False):
    """The settings as `run_training` takes them, for editors. `model`, `task` and the three
    sources of data may be objects here."""

    preset: str
    out: PathName | None
    resume: bool
    overwrite: bool
    seed: int
    checkpoint_every: int
    log_every: int
    tensorboard: bool
    wandb: str | None
    device: str | torch.device
    precision: Literal["auto", "float32", "bfloat16", "float64"]
    backend: str
    lean: bool | None
    micro_batch: int | None
    cuda_graph: bool | None
    data: Any
    validation_data: Any
    test_data: Any
    train_examples: int | None
    validation_examples: int | None
    test_examples: int | None
    sampling: Literal["random", "first"]
    task: str | Task | type[Task] | None
    augment: bool
    model: str | nn.Module | Callable[[], nn.Module]
    init: PathName | None
    init_config: PathName | dict[str, Any] | None
    width: int
    recall: bool
    group_norm: bool
    layers: int
    high_layers: int | None
    mixing: Literal["mixer", "attention"]
    heads: int
    rope_base: float
    prefix: int
    low_updates: int
    damping: float
    inner_multiple: int
    inner: int | None
    method: Literal["deep-supervision", "progressive", "finetune"]
    readout: Literal["mean", "last"]
    depth: int
    grad_steps: int
    burn_in: int
    noise: float
    outer_steps: int
    exploration: float
    replace_probability: float
    progressive_weight: float
    loss: Literal["stablemax", "softmax"]
    halt_weight: float
    state_penalty: float
    steps: int
    batch: int
    optimizer: Literal["adam-atan2", "adamw", "adam", "muon"]
    lr: float
    beta1: float
    beta2: float
    weight_decay: float
    muon_lr: float
    muon_decay: float
    prefix_lr: float
    block_lr_scale: float
    warmup: int
    warmup_stages: int | None
    decay_steps: int | None
    clip: float | None
    ema: float | None
    validate_every: int
    validation_depth: int | None
    select: Literal["accuracy", "loss"]
    evaluate: bool
    test_depth: int
    test_burn_in: int | None
    stability_window: int


_TYPES = typing.get_type_hints(Settings)


def _typed(name: str, value: Any) -> Any:
    """Return `value` in that setting's type, or refuse it."""
    hint = _TYPES[name]
    choices = typing.get_args(hint)
    if typing.get_origin(hint) is Literal:
        if value not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        return value

    kinds = choices if isinstance(hint, types.UnionType) else (hint,)
    if type(value) in kinds:
        return value
    if str in kinds and isinstance(value, os.PathLike):
        return os.fspath(value)
    if name == "device" and isinstance(value, torch.device):
        return str(value)
    if name == "init_config" and isinstance(value, dict):
        return json.dumps(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            if float in kinds:
                return float(value)
            if int in kinds and float(value).is_integer():
                return int(float(value))
    wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    raise InputError(f"{name} must be {wanted[kinds[0]]}, not {value!r}")


def check_types(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return some settings in their own types. Refuse an unknown name or a wrong type."""
    check_known(values, NAMES, "unknown setting")
    return {name: _typed(name, value) for name, value in values.items()}


def read_settings(path: PathName) -> dict[str, Any]:
    """Return the settings that a YAML file names. It may be a run's own settings.yaml."""
    content = read_yaml(path_of(path))
    if "format" in content:
        check_format(content["format"], FORMAT, path_of(path))
        content = migrate.upgrade_settings(content)
        del content["format"]
    with naming(path):
        return check_types({name.replace("-", "_"): value for name, value in content.items()})
