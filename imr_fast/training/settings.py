"""Every setting of a training run. presets.py holds the recipes."""

import dataclasses
import json
import types
import typing
from dataclasses import dataclass
from typing import Any, Literal

import torch

from imr_fast.engine.rollout import MAX_BATCH, check_depths
from imr_fast.errors import InputError, check_count, check_number
from imr_fast.models import FAMILIES
from imr_fast.models.base import MAX_WIDTH
from imr_fast.names import is_code


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The defaults are the paper's recipe for ImR on Sudoku-Extreme."""

    preset: str = "sudoku-imr"
    """The recipe that gives the other settings their defaults."""
    out: str | None = None
    """The run folder; by default a new one under runs/."""
    resume: bool = False
    """Continue the run in that folder."""
    overwrite: bool = False
    """Replace the run in that folder."""
    seed: int = 0
    """Seeds the weights, the order of the examples, the random starts and the noise."""
    device: str = "auto"
    """auto, cpu or cuda."""
    precision: Literal["auto", "float32", "bfloat16", "float64"] = "auto"
    """The dtype of the arithmetic; auto is bfloat16 on a GPU and float32 on a CPU, and leaves your
    own model as it is."""
    backend: str = "auto"
    """auto, reference, native or triton."""
    lean: bool | None = None
    """Recompute activations in the backward pass. None keeps them if they fit."""
    cuda_graph: bool = True
    """On a GPU, replay each update as a CUDA graph."""

    data: str = "sudoku-extreme"
    """The SOURCE to train on: a path or a name."""
    validation_data: str | None = None
    """A SOURCE for validation; by default the data's own split, or else held-out puzzles."""
    test_data: str | None = None
    """A SOURCE for the final evaluation; by default the data's own split."""
    train_examples: int | None = 1000
    """At most this many training puzzles."""
    validation_examples: int = 10_000
    """At most this many validation puzzles."""
    test_examples: int | None = None
    """At most this many test puzzles of each size."""
    task: str = "auto"
    """sudoku, maze, maze-image, pixels, prefix-sums, classes, or package.module:MyTask. auto is
    the one whose rules the data obeys."""
    augment: bool = True
    """Apply the task's augmentation: for Sudoku, a random symmetry."""

    model: str = "eqr"
    """eqr, trm, hrm, dt, or package.module:factory. DT takes width, recall and group_norm, and the
    others the remaining sizes below. trm and hrm get an embedding for each puzzle."""
    init: str | None = None
    """A checkpoint to start from. Its architecture replaces the sizes below."""
    init_config: str | None = None
    """Overrides for that checkpoint's settings, such as L_cycles=4,group_norm=true."""
    width: int = 512
    recall: bool = True
    """Every update sees the input again."""
    group_norm: bool = False
    layers: int = 2
    high_layers: int | None = None
    """Of HRM's network for the high state; by default as many as for the low one."""
    mixing: Literal["mixer", "attention"] = "mixer"
    heads: int = 8
    rope_base: float = 10_000.0
    prefix: int = 16
    """Positions in front of the grid; 0 for no prefix."""
    low_updates: int = 6
    """J, the updates of the low state in one recurrent update."""
    damping: float = 0.95
    inner_multiple: int = 256
    """The inner size of a swiglu is rounded up to a multiple of this."""
    inner: int | None = None
    """One inner size for every swiglu, in place of that rule."""

    method: Literal["deep-supervision", "progressive", "finetune"] = "deep-supervision"
    """Algorithm 1, Deep Thinking's progressive loss, or training the head alone."""
    readout: Literal["mean", "last"] = "mean"
    """Predict from the mean over the trajectory (ImR), or from its last state (the baseline)."""
    depth: int = 36
    """L, the recurrent updates in one optimizer update."""
    grad_steps: int = 4
    """K, how many of the last of them carry gradient (deep supervision only)."""
    burn_in: int = 0
    """Updates left out of the mean."""
    noise: float = 0.01
    """Standard deviation of the transition noise, in training and validation."""
    outer_steps: int = 16
    """The most inner loops for one example."""
    exploration: float = 0.1
    """Chance that a random minimum of outer steps overrules the halting head."""
    replace_probability: float = 0.0
    """Chance that an example is replaced after an inner loop anyway."""
    progressive_weight: float = 0.01
    """The share of the progressive term in the loss."""
    loss: Literal["stablemax", "softmax"] = "stablemax"
    halt_weight: float = 0.5
    state_penalty: float = 0.0
    """Weight of the last state's mean square in the loss."""

    steps: int = 50_000
    """Optimizer updates."""
    batch: int = 768
    """Examples in one update, over all processes."""
    micro_batch: int | None = None
    """Examples in one forward pass; smaller ones give the same gradient in less memory. By
    default, as many as fit."""
    optimizer: Literal["adam-atan2", "adamw", "adam", "muon"] = "adam-atan2"
    """adam couples its weight decay to the gradient, as an L2 term. muon trains the block's
    matrices by Muon, with beta1 as its momentum, and the other weights by AdamW."""
    lr: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    weight_decay: float = 1.0
    muon_lr: float = 0.02
    """The rate of the matrices that Muon trains."""
    muon_decay: float = 0.1
    """Their weight decay."""
    prefix_lr: float = 1e-4
    """For signSGD on the prefix, or on the puzzles' embeddings."""
    block_lr_scale: float = 1.0
    """Multiplies the learning rate of the recurrent block, for Deep Thinking or an ImR."""
    warmup: int = 2000
    """Updates over which the learning rate rises."""
    warmup_stages: int | None = None
    """By default it rises linearly. With N it is 1 − exp(−n / N) in the nth of N equal stages, and
    full from the last on, as in Deep Thinking's code."""
    decay_steps: int | None = None
    """The update at which a cosine decay reaches 2% of the rate; by default there is no decay."""
    clip: float | None = None
    """The largest gradient norm."""
    ema: float | None = 0.999
    """Coefficient of the weights' moving average, which validation and evaluation use."""

    validate_every: int = 1000
    validation_depth: int | None = None
    """All of it is averaged. By default: outer_steps inner loops, and the last is averaged."""
    select: Literal["accuracy", "loss"] = "accuracy"
    """The validation figure that picks best.safetensors."""
    test_depth: int = 1024
    stability_window: int = 64
    evaluate: bool = True
    """End with an evaluation of the best checkpoint, in eval/."""
    checkpoint_every: int = 500
    log_every: int = 10
    tensorboard: bool = False
    """Log to TensorBoard too."""
    wandb: str | None = None
    """Log to this Weights & Biases project too."""

    def __post_init__(self) -> None:
        for name in NAMES:
            value = conform(name, getattr(self, name))
            object.__setattr__(self, name, value)
            if type(value) is int:
                check_count(
                    name, value, 0 if name in _MAY_BE_ZERO else 1, _MOST.get(name, 2**63 - 1)
                )
            elif type(value) is float:
                check_number(name, value, 0, 1 if name in _SHARES else 1e30)
        grad_steps = self.grad_steps if self.method == "deep-supervision" else None
        check_depths(self.depth, self.burn_in, grad_steps)
        for depth in (self.test_depth, self.validation_depth or self.depth * self.outer_steps):
            check_depths(depth, 0, None)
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

    def averaging(self, depth: int, burn_in: int) -> dict[str, Any]:
        """Options for a rollout whose `mean_logits` are this run's readout."""
        return {"depth": depth, "burn_in": burn_in if self.readout == "mean" else depth - 1}


NAMES = tuple(field.name for field in dataclasses.fields(Settings))
SIZES = NAMES[NAMES.index("width") : NAMES.index("inner") + 1]
_KINDS = typing.get_type_hints(Settings)
_MOST = {"batch": MAX_BATCH, "width": MAX_WIDTH}
_MAY_BE_ZERO = {"seed", "prefix", "grad_steps", "burn_in", "warmup", "steps"}
_SHARES = {"damping", "exploration", "replace_probability", "progressive_weight", "ema"}


def conform(name: str, value: Any) -> Any:
    """`value` in that setting's type. YAML reads 1e-4 as text, and a path may be a Path."""
    kind = _KINDS[name]
    kinds = typing.get_args(kind) if isinstance(kind, types.UnionType) else (kind,)
    if typing.get_origin(kind) is Literal:
        if value not in typing.get_args(kind):
            raise InputError(
                f"{name} must be one of {', '.join(typing.get_args(kind))}, not {value!r}"
            )
        return value
    if type(value) in kinds:
        return value
    if str in kinds and hasattr(value, "__fspath__"):
        return value.__fspath__()
    if name == "init_config" and isinstance(value, dict):
        return json.dumps(value)
    if isinstance(value, torch.device):
        return str(value)
    if not isinstance(value, bool):
        try:
            if float in kinds:
                return float(value)
            if int in kinds and float(value).is_integer():
                return int(float(value))
        except (TypeError, ValueError, OverflowError):
            pass
    wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    raise InputError(f"{name} must be {wanted[kinds[0]]}, not {value!r}")
