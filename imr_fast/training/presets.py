"""The recipes: the paper's Tables 5 and 6, Deep Thinking's own, and small ones for a CPU."""

from typing import Any

Recipe = dict[str, Any]  # what differs from the defaults in settings.py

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
    # Untried: sized for about a quarter of an hour on an H100.
    "sudoku-fast": {
        "optimizer": "muon",
        "muon_lr": 0.01,
        "lr": 1e-3,
        "prefix_lr": 1e-3,
        "weight_decay": 0.1,
        "depth": 6,
        "grad_steps": 2,
        "burn_in": 3,
        "batch": 256,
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
    "sudoku-trm": _TRM,
    "sudoku-hrm": _HRM,
    "arc-trm": _ARC,
    "maze-finetune": _MAZE | _FINETUNE,
    "sudoku-finetune": _FINETUNE,
    "dt-finetune": _DT | _FINETUNE | {"steps": 1600},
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
