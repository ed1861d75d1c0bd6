"""The recipes, and how a recipe and the user's own settings become the settings in force.

The recipes are the paper's Tables 5 and 6, upstream's own, and small ones for a CPU.
"""

from collections.abc import Mapping
from typing import Any

from imr_fast.checkpoints.load import training_record
from imr_fast.core.model import Trainable, info_of
from imr_fast.core.task import Task, overrides
from imr_fast.errors import InputError
from imr_fast.files import path_of
from imr_fast.names import is_code
from imr_fast.tasks.sources import as_name, is_generated
from imr_fast.training.config import (
    FOR_ONE_START,
    IN_MEMORY,
    NAMES,
    SIZES,
    SOURCES,
    Settings,
    check_types,
)

Recipe = dict[str, Any]  # what differs from the defaults in config.py
MODEL_PRESET = "finetune"  # a call's word for the fine-tuning preset that fits its model

_MAZE: Recipe = {
    "data": "maze-unique",
    "validation_examples": 1000,
    "test_examples": 1000,
    "width": 128,
    "layers": 1,
    "mixing": "attention",
    "low_updates": 4,
    "steps": 150_000,
    "test_depth": 512,
}
_BASELINE: Recipe = {"readout": "last"}
_UPSTREAM: Recipe = {"readout": "last", "depth": 3, "grad_steps": 1}
_FROM_SCRATCH: dict[str, Recipe] = {
    "maze-imr": _MAZE,
    "maze-eqr": _MAZE | _BASELINE,
    "maze-eqr-upstream": _MAZE | _UPSTREAM,
    "sudoku-imr": {},
    "sudoku-eqr": _UPSTREAM,  # Table 6 chose upstream's (L, K) for this baseline
    "sudoku-eqr-upstream": _UPSTREAM,
}

_TRM: Recipe = _UPSTREAM | {"model": "trm", "noise": 0.0}
_HRM: Recipe = _TRM | {
    "model": "hrm",
    "mixing": "attention",
    "layers": 4,
    "prefix": 1,
    "low_updates": 2,
    "depth": 2,
    "batch": 384,
    "lr": 7e-5,
    "prefix_lr": 7e-5,
    "ema": None,
    "steps": 52_000,
}
_ARC: Recipe = _TRM | {
    "data": "data/arc1concept-aug-1000",  # where TRM's builder writes it
    "train_examples": None,
    "validation_examples": 32,
    "mixing": "attention",
    "low_updates": 4,
    "weight_decay": 0.1,
    "prefix_lr": 1e-2,
    "steps": 518_000,
    "validate_every": 10_000,
    "checkpoint_every": 5000,
    "test_depth": 48,
    "stability_window": 12,
}

_FINETUNE: Recipe = {
    "method": "finetune",
    "depth": 384,
    "burn_in": 84,
    "test_burn_in": 0,  # the paper validates and tests on the mean from depth 1
    "validation_depth": 384,
    "steps": 1000,
    "warmup": 0,
    "ema": None,
    "validate_every": 100,
    "checkpoint_every": 100,
}
_DT: Recipe = {
    "model": "dt",
    "width": 128,
    "data": "dt-mazes",
    "test_data": "ood-mazes",
    "train_examples": 40_000,
    "batch": 50,
    "noise": 0.0,
    "loss": "softmax",
    "optimizer": "adam",
    "beta2": 0.999,
    "weight_decay": 2e-4,
    "ema": None,
    "select": "loss",
    "test_depth": 5000,
    "stability_window": 101,
}
_DT_ALGORITHM_1: Recipe = _DT | {
    "depth": 8,
    "grad_steps": 8,
    "replace_probability": 0.22,
    "state_penalty": 1e-3,
    "lr": 1e-3,
    "weight_decay": 0.0,
    "clip": 1.0,
    "warmup": 500,
    "steps": 40_000,
    "decay_steps": 40_000,
}

_BITS: Recipe = {
    "data": "prefix-sums",
    "test_data": "prefix-sums:32,64,512",
    "train_examples": 8000,
    "validation_examples": 500,
    "test_examples": 200,
    "test_depth": 500,
}

_QUICKSTART: Recipe = {
    "data": "sudoku",
    "validation_examples": 200,
    "test_examples": 1000,
    "width": 64,
    "layers": 1,
    "inner": 128,
    "prefix": 0,
    "low_updates": 2,
    "depth": 3,
    "grad_steps": 2,
    "outer_steps": 4,
    "lean": False,
    "loss": "softmax",
    "steps": 1500,
    "batch": 32,
    "optimizer": "adamw",
    "lr": 3e-3,
    "weight_decay": 0.01,
    "warmup": 50,
    "decay_steps": 1500,
    "clip": 1.0,
    "ema": None,
    "validate_every": 250,
    "checkpoint_every": 250,
    "test_depth": 128,
}

PRESETS: dict[str, Recipe] = {
    "quickstart": _QUICKSTART,
    "demo": _QUICKSTART
    | {
        "optimizer": "muon",
        "muon_lr": 0.04,
        "lr": 6e-3,
        "beta1": 0.8,
        "burn_in": 1,
        "outer_steps": 3,
        "exploration": 0.6,
        "halt_weight": 0.05,  # at 0.5, this short a run solves 2 to 4 points fewer
        "batch": 24,
        "steps": 760,
        "decay_steps": 760,
        "validate_every": 380,
        "checkpoint_every": 380,
    },
    # Untried. It follows jvdillon/sic and rekursiv-ai/priml as far as our network allows.
    "sudoku-fast": {
        "depth": 6,
        "low_updates": 9,
        "grad_steps": 1,
        "burn_in": 3,
        "loss": "softmax",
        "halt_weight": 0.05,
        "batch": 384,
        "optimizer": "muon",
        "beta1": 0.6,
        "muon_lr": 0.01,  # theirs is 0.02, with a normalised swiglu that our network lacks
        "muon_decay": 0.01,  # so each update decays as much as theirs: 0.02 × 0.005
        "lr": 1e-3,
        "prefix_lr": 1e-3,
        "weight_decay": 0.1,
        "clip": 1.0,
        "warmup": 200,
        "steps": 8000,
        "decay_steps": 8000,
        "ema": 0.99,
        "validation_examples": 1000,
        "test_examples": 10_000,
    },
    # The -small presets are the first stage of each bundled model: docs/models.md has the second.
    "sudoku-small": _QUICKSTART
    | {
        "data": "sudoku:givens=33",
        "test_data": "sudoku",
        "train_examples": 3000,
        "depth": 6,
        "outer_steps": 6,
        "exploration": 0.6,
        "lr": 5e-3,
        "weight_decay": 0.1,
        "steps": 4000,
        "decay_steps": 4000,
        "validate_every": 1000,
        "validation_depth": 128,
    },
    **_FROM_SCRATCH,
    **{f"{name}-no-prefix": recipe | {"prefix": 0} for name, recipe in _FROM_SCRATCH.items()},
    "sudoku-trm": _TRM | {"steps": 65_100},  # 50,000 epochs of 1,000 puzzles
    "sudoku-hrm": _HRM,
    "arc-trm": _ARC,
    "maze-finetune": _MAZE | _FINETUNE,
    "sudoku-finetune": _FINETUNE,
    "dt-finetune": _DT | _FINETUNE | {"steps": 1600},
    # Its depths are the model's own.
    "text-finetune": {
        "method": "finetune",
        "task": "text",
        "loss": "softmax",
        "select": "loss",
        "noise": 0.0,
        "augment": False,
        "steps": 200,
        "batch": 4,
        "optimizer": "adamw",
        "beta2": 0.999,
        "weight_decay": 0.0,
        "clip": 1.0,
        "warmup": 10,
        "ema": None,
        "validate_every": 50,
        "checkpoint_every": 50,
    },
    # 50 epochs of 800 updates, 10 of them warm-up.
    "dt-progressive": _DT
    | _BASELINE
    | {
        "method": "progressive",
        "depth": 30,
        "validation_depth": 30,
        "lr": 1e-3,
        "block_lr_scale": 1 / 30,
        "steps": 40_000,
        "warmup": 8000,
        "warmup_stages": 10,
        "validate_every": 800,
    },
    "prefix-sums": _DT
    | _BASELINE
    | _BITS
    | {
        "method": "progressive",
        "progressive_weight": 1.0,
        "width": 32,
        "depth": 30,
        "validation_depth": 30,
        "lean": False,
        "state_penalty": 1e-2,  # without it the state grows, and overflows on long sequences
        "optimizer": "muon",
        "muon_lr": 5e-3,
        "muon_decay": 0.01,
        "lr": 1e-3,
        "clip": 1.0,
        "warmup": 200,
        "steps": 2000,
        "decay_steps": 2000,
        "validate_every": 500,
    },
    "prefix-sums-finetune": _DT | _FINETUNE | _BITS,
    "dt-imr": _DT_ALGORITHM_1,
    "dt-maze-small": _DT_ALGORITHM_1
    | {
        "width": 32,
        "train_examples": 20_000,
        "validation_examples": 200,
        "test_data": "dt-mazes:size=19",
        "test_examples": 200,
        "test_depth": 500,
        "batch": 16,
        "lean": False,
        "steps": 6000,
        "warmup": 200,
        "decay_steps": 6000,
        "validate_every": 500,
    },
}

# These leave the sequence of updates as it is, up to rounding, so a resumed run may change them.
_FREE_ON_RESUME = {
    *FOR_ONE_START,
    *("steps", "checkpoint_every", "log_every", "tensorboard", "wandb"),
    *("device", "backend", "lean", "micro_batch", "cuda_graph"),
    *("validate_every", "evaluate", "test_data", "test_examples", "test_depth", "stability_window"),
    *("data", "validation_data", "init", "task"),  # these are checked by their identity
}


def resolve(given: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Settings:
    """Return the settings of a new run.

    Args:
        given: What the user set. It overrides all else.
        defaults: What suits the model and the task, where the user names no preset. They may name
            a preset to use in place of the quickstart.
    """
    given = check_types(given)
    is_named = "preset" in given
    defaults = {} if is_named else {"preset": "quickstart", **(defaults or {})}
    preset = {**defaults, **given}["preset"]
    if preset not in PRESETS:
        raise InputError(f"unknown preset {preset!r}; there are {', '.join(PRESETS)}")

    recipe = PRESETS[preset] | defaults
    if not is_named:
        recipe |= _lifted_caps(given, recipe)
    if recipe.get("decay_steps") and "steps" in given:
        recipe["decay_steps"] = max(1, given["steps"])
    if "burn_in" in given:
        recipe["test_burn_in"] = None
    return Settings(**recipe | given)


def with_decay_following(written: Mapping[str, Any], called: Mapping[str, Any]) -> dict[str, Any]:
    """Return a file's settings. A decay that ends with its steps ends with the call's instead."""
    ends_with_run = "steps" in written and written.get("decay_steps") == written["steps"]
    if ends_with_run and called.get("steps"):
        return {**written, "decay_steps": called["steps"]}
    return dict(written)


def _lifted_caps(given: Mapping[str, Any], recipe: Recipe) -> Recipe:
    """Return no cap for each split whose examples come from data that the user named."""
    lifted: Recipe = {}
    for split, setting in SOURCES.items():
        source = given.get(setting)
        is_named = source is not None
        if not is_named and not recipe.get(setting):
            source = given.get("data")  # it is one of the training data's own splits
        if source is None:
            continue
        # A generator needs a number of examples to make, unless the user gave it one.
        if not is_generated(source) or (is_named and "count=" in source):
            lifted[f"{split}_examples"] = None
    return lifted


def model_defaults(
    model: Trainable | None, given: Mapping[str, Any], *, is_own: bool, use_preset: bool
) -> Recipe:
    """Return the settings that suit a model better than the quickstart's."""
    defaults: Recipe = {"method": "finetune"} if use_preset else {}
    if model is None:
        return defaults
    info = info_of(model)
    if info.finetune_preset and (info.head_only or (use_preset and not is_own)):
        defaults["preset"] = info.finetune_preset
    if info.head_only:
        depth = given.get("depth", info.depth or 1)
        return defaults | {"depth": depth, "validation_depth": depth, "test_depth": depth}
    if not is_own:
        return defaults

    own = {"depth": info.depth, "grad_steps": info.grad_steps, "burn_in": info.burn_in}
    defaults |= {name: value for name, value in own.items() if value is not None}
    depth = given.get("depth", defaults.get("depth"))
    if depth is not None:
        defaults["grad_steps"] = min(depth, (PRESETS["quickstart"] | defaults)["grad_steps"])
        defaults["test_depth"] = max(128, 2 * depth)
    defaults["lean"] = None if getattr(model, "lean", True) else False
    return defaults | {"noise": 0.0, "train_examples": None, "test_examples": None}


def task_defaults(task: Task | None) -> Recipe:
    """Return the settings that suit a task which the user names."""
    defaults: Recipe = {}
    if task is not None and overrides(task, "loss"):
        defaults["select"] = "loss"
    if task is not None and task.stability_window != Task.stability_window:
        defaults["stability_window"] = task.stability_window
    return defaults


def inherited_data(settings: Settings, given: Mapping[str, Any]) -> Recipe:
    """Return the data of a fine-tuning that names none: that which its model was trained on.

    For an upstream checkpoint there is nothing to return, since the preset knows its data.
    """
    if settings.method != "finetune":
        return {}
    if settings.task == "text":
        raise InputError("name the text to tune the head on: --data FILE")
    earlier = training_record(settings.init).get("settings") if settings.init else None
    if not isinstance(earlier, dict) or earlier.get("data") in (None, settings.data):
        return {}
    data = str(earlier["data"])
    if not (as_name(data) or data.startswith("hf://") or path_of(data).exists()):
        what = "data in memory" if data == IN_MEMORY else f"{data}, which is not here"
        raise InputError(f"{settings.init}: was trained on {what}; name the data with --data")
    # With the same caps, the same puzzles are held out of a file again.
    inherited = ["sampling"]
    for split, setting in SOURCES.items():
        if setting not in given:
            inherited += [setting, f"{split}_examples"]
    return {name: earlier[name] for name in inherited if name in earlier}


def resolve_resumed(given: Mapping[str, Any], stored: Mapping[str, Any]) -> Settings:
    """Return a run's `stored` settings with those `given`. Refuse any that change its updates."""
    before = Settings(**stored)
    settings = Settings(**{**stored, **check_types(given)})
    free = _FREE_ON_RESUME
    if any(is_code(each.model) or each.init for each in (before, settings)):
        free = free | {"model", *SIZES}  # such a model has its own sizes
    for name in NAMES:
        if name not in free and getattr(settings, name) != getattr(before, name):
            raise InputError(
                f"{settings.out}: the run has {name} = {getattr(before, name)!r}, and cannot be "
                f"resumed with {getattr(settings, name)!r}"
            )
    return settings
