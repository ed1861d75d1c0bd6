"""The presets against the paper, and the settings."""

import json
import math
import re
import shutil
import sys
import typing
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import imr_fast
from imr_fast.tasks.sources import export
from imr_fast.tasks.sudoku import task as sudoku
from imr_fast.training.config import NAMES, SOURCES, Settings, read_settings
from imr_fast.training.optim import lr_factor
from imr_fast.training.presets import PRESETS, resolve
from tests.helpers import DT32, TINY, flags
from tests.training.runs import last, logged, setup_of

EQR = {
    "optimizer": "adam-atan2",
    "lr": 1e-4,
    "beta1": 0.9,
    "beta2": 0.95,
    "weight_decay": 1.0,
    "batch": 768,
}
EQR |= {
    "noise": 0.01,
    "loss": "stablemax",
    "select": "accuracy",
    "stability_window": 64,
    "train_examples": 1000,
}
SCRATCH = {
    "warmup": 2000,
    "decay_steps": None,
    "ema": 0.999,
    "prefix_lr": 1e-4,
    "halt_weight": 0.5,
    "burn_in": 0,
}
SCRATCH |= {
    "outer_steps": 16,
    "exploration": 0.1,
    "damping": 0.95,
    "validation_depth": None,
    "clip": None,
}
MAZE = {
    "test_depth": 512,
    "validation_examples": 1000,
    "test_examples": 1000,
    "data": "maze-unique",
}
SUDOKU = {
    "test_depth": 1024,
    "validation_examples": 10_000,
    "test_examples": None,
    "data": "sudoku-extreme",
}
MAZE_MODEL = {"width": 128, "layers": 1, "low_updates": 4, "mixing": "attention", "steps": 150_000}
SUDOKU_MODEL = {"width": 512, "layers": 2, "low_updates": 6, "mixing": "mixer", "steps": 50_000}
FINETUNE = {
    "method": "finetune",
    "depth": 384,
    "burn_in": 84,
    "validation_depth": 384,
    "warmup": 0,
    "ema": None,
}
DT = {
    "batch": 50,
    "optimizer": "adam",
    "beta1": 0.9,
    "beta2": 0.999,
    "weight_decay": 2e-4,
    "select": "loss",
}
DT |= {
    "train_examples": 40_000,
    "validation_examples": 10_000,
    "test_depth": 5000,
    "stability_window": 101,
}

PAPER = {
    "maze-finetune": EQR | MAZE | FINETUNE | {"steps": 1000},
    "sudoku-finetune": EQR | SUDOKU | FINETUNE | {"steps": 1000},
    "dt-finetune": DT | FINETUNE | {"steps": 1600, "lr": 1e-4, "test_data": "ood-mazes"},
    "dt-progressive": DT
    | {
        "depth": 30,
        "progressive_weight": 0.01,
        "lr": 1e-3,
        "block_lr_scale": 1 / 30,
        "steps": 50 * 800,
        "warmup": 10 * 800,
    },
}
for name, task, readout, depth, grad_steps in [
    ("maze-imr", MAZE | MAZE_MODEL, "mean", 36, 4),
    ("maze-eqr", MAZE | MAZE_MODEL, "last", 36, 4),
    ("maze-eqr-upstream", MAZE | MAZE_MODEL, "last", 3, 1),
    ("sudoku-imr", SUDOKU | SUDOKU_MODEL, "mean", 36, 4),
    ("sudoku-eqr", SUDOKU | SUDOKU_MODEL, "last", 3, 1),
    ("sudoku-eqr-upstream", SUDOKU | SUDOKU_MODEL, "last", 3, 1),
]:
    row = EQR | SCRATCH | task | {"readout": readout, "depth": depth, "grad_steps": grad_steps}
    PAPER |= {name: row | {"prefix": 16}, f"{name}-no-prefix": row | {"prefix": 0}}


def splits(settings):
    setup = setup_of(settings.stored())
    return setup.train.data, setup.validation


@pytest.mark.parametrize("preset", PAPER)
def test_presets_hold_the_papers_tables(preset):
    settings = resolve({"preset": preset, "init": "model"})
    assert {name: getattr(settings, name) for name in PAPER[preset]} == PAPER[preset]


@pytest.mark.parametrize(
    "preset",
    [
        pytest.param(name, marks=pytest.mark.slow) if re.search("no-prefix|[th]rm", name) else name
        for name in PRESETS
        if name != "text-finetune"  # test_language_heads.py runs it
    ],
)
def test_each_preset_runs_two_updates(preset):
    """At its own depth, with its own model, on small grids."""
    data = {
        "maze": "maze-unique:size=6",
        "dt": "dt-mazes:size=5",
        "prefix": "prefix-sums:bits=8",
    }.get(preset.split("-")[0], "sudoku:size=4")
    small = {"data": data, "batch": 1, "steps": 2, "train_examples": 2, "validation_examples": 1}
    small |= {"validation_depth": 2, "evaluate": False, "out": "run"}
    if preset.endswith("finetune"):
        sizes = {"tokens": 6, "width": 16, "inner_multiple": 16}
        models = {"maze": imr_fast.EqR("maze", **sizes), "sudoku": imr_fast.EqR(cells=16, **sizes)}
        models["prefix"] = imr_fast.DeepThinking(4, dimensions=1)
        imr_fast.save(models.get(preset.split("-")[0], imr_fast.load(DT32)), "model")
        small["init"] = "model"
    run = imr_fast.run_training(small, preset=preset)
    line = next(
        line
        for line in map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
        if "task_loss" in line
    )
    assert run.step == line["step"] == 2 and line["task_loss"] >= 0
    assert {"halt_loss", "accuracy", "outer_steps", "examples_per_second", "format"} <= line.keys()


def test_the_fast_sudoku_recipe_follows_the_published_ones():
    published = {"batch": 384, "optimizer": "muon", "beta1": 0.6, "loss": "softmax", "steps": 8000}
    published |= {"halt_weight": 0.05, "grad_steps": 1, "decay_steps": 8000}
    settings = resolve({"preset": "sudoku-fast"})
    assert {name: getattr(settings, name) for name in published} == published
    assert settings.muon_lr * settings.muon_decay == pytest.approx(0.02 * 0.005)


def test_trm_has_upstreams_number_of_updates():
    assert resolve({"preset": "sudoku-trm"}).steps == pytest.approx(50_000 * 1000 / 768, abs=10)


def test_deep_thinking_warms_up_as_upstream_does_and_stored_runs_as_they_did():
    settings = resolve({"preset": "dt-progressive"})
    factors = [lr_factor(settings, step) for step in (1, 800, 801, 7200, 7201, 9000)]
    assert factors == pytest.approx([1 - math.exp(-n / 10) for n in (1, 1, 2, 9)] + [1, 1])
    Path("settings.yaml").write_text("format: 1\npreset: dt-progressive\nwarmup: 8000")
    assert lr_factor(resolve(read_settings("settings.yaml")), 800) == 0.1


def test_an_editor_sees_every_setting_on_run_training():
    (keywords,) = typing.get_args(typing.get_type_hints(imr_fast.run_training)["keywords"])
    shown, types = typing.get_type_hints(keywords), typing.get_type_hints(Settings)
    assert tuple(shown) == NAMES
    takes_objects = {"out", "device", "task", "model", "init", "init_config", *SOURCES.values()}
    assert {name for name in NAMES if shown[name] != types[name]} == takes_objects


def test_the_help_describes_every_flag(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    printed = command("train", "--help")
    assert all(f"--{name.replace('_', '-')}" in printed for name in NAMES)
    assert "Recompute activations" in printed and "optimizer options" in printed


def test_flags_override_the_file_which_overrides_the_preset(command):
    Path("my.yaml").write_text(yaml.safe_dump({**TINY, "seed": 4, "low-updates": 1}) + "lr: 2e-3\n")
    printed = command(
        "train",
        "--config",
        "my.yaml",
        "--seed=5",
        "--readout",
        "last",
        "--evaluate",
        "--no-augment",
    )
    (folder,) = Path("runs").iterdir()
    saved = yaml.safe_load((folder / "settings.yaml").read_text())
    expected = {
        "format": 2,
        "seed": 5,
        "lr": 2e-3,
        "readout": "last",
        "augment": False,
        "low_updates": 1,
        "depth": 3,
    }
    assert saved.items() >= expected.items() and "stable correct" in printed
    assert json.loads((folder / "eval" / "report.json").read_text())["examples"] == 5
    command("train", "--config", folder / "settings.yaml", "--out", "again", "--no-evaluate")
    torch.testing.assert_close(
        *(imr_fast.load(run).state_dict() for run in (folder, "again")), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("widht: 3", "my.yaml: unknown setting 'widht'; did you mean 'width'?"),
        ("width: wide", "width must be a whole number"),
        ("lr: -1", "lr must be"),
        ("lean: 1", "lean must be true or false"),
        ("readout: median", "readout must be one of mean, last"),
        ("preset: fastest", "unknown preset"),
        ("grad_steps: 9", "grad_steps"),
        ("seed: 1\nseed: 2", "seed is set twice"),
        ("", "name: value"),
        ("- a list", "name: value"),
        ("a: [", "my.yaml: cannot be read as YAML"),
        ("model: dt\ndata: sudoku:size=4", "does not fit"),
        ("data: ood-mazes", "no train split"),
    ],
)
def test_bad_settings(command, text, message):
    Path("my.yaml").write_text(text)
    assert message in command("train", "--config", "my.yaml", status=2)
    assert not Path("runs").exists()


def test_a_file_of_settings_that_does_not_count_is_named(command):
    Path("a.yaml").write_text("seed: 1")
    Path("b.yaml").write_text("lr: -1")
    said = command("train", "--config", "a.yaml", "--config", "b.yaml", status=2)
    assert "only the last --config file counts, not a.yaml" in said and "lr must be" in said


def test_an_unknown_flag(command):
    command("train", "--widht", 3, status=2)


def test_selection_never_reads_test_data():
    export("sudoku:size=4,count=20", Path("data"))
    tested = imr_fast.run_training(TINY, data="data", evaluate=True, validate_every=1)
    Path("data/test/all__inputs.npy").write_text("unreadable")
    untested = imr_fast.run_training(TINY, data="data", validate_every=1)
    torch.testing.assert_close(
        tested.model.state_dict(), untested.model.state_dict(), rtol=0, atol=0
    )


def test_validation_excludes_training_puzzles_up_to_symmetry():
    puzzles = [sudoku.generate(9, 38, str(seed)) for seed in range(4)]
    cells, digits = sudoku.symmetry(9, np.random.default_rng(0))
    disguised = [digits[grid[cells]] for grid in puzzles[0]]
    for name, pairs in (("train.txt", puzzles[:3]), ("other.txt", [disguised, puzzles[3]])):
        Path(name).write_text(
            "\n".join(",".join("".join(map(str, g)) for g in pair) for pair in pairs)
        )
    _, validation = splits(resolve({"data": "train.txt", "validation_data": "other.txt"}))
    assert (validation.parts[0].inputs[:] - 1).tolist() == [puzzles[3][0].tolist()]
    train, validation = splits(resolve({"data": "train.txt"}))
    rows = {row.tobytes() for data in (train, validation) for row in data.parts[0].inputs[:]}
    assert (len(train), len(validation), len(rows)) == (2, 1, 3)


@pytest.mark.parametrize("readout", ["mean", "last"])
@pytest.mark.parametrize("kind", ["dt", "eqr"])
def test_finetuning_changes_only_the_head(command, kind, readout):
    source, data = (DT32, "dt-mazes") if kind == "dt" else ("model", "sudoku:size=4")
    imr_fast.save(imr_fast.EqR(tokens=6, cells=16, width=16, inner_multiple=16), "model")
    small = {
        "data": data,
        "steps": 2,
        "batch": 2,
        "train_examples": 4,
        "validation_examples": 2,
        "lr": 1.0,
    }
    small |= {"depth": 6, "burn_in": 2, "validation_depth": 20, "evaluate": False, "out": "run"}
    command("finetune", source, "--readout", readout, *flags(small))
    before, tuned, best = (
        imr_fast.load(path).state_dict() for path in (source, "run/last.safetensors", "run")
    )
    assert {n for n in before if not torch.equal(before[n], tuned[n])} == {
        n for n in before if n.startswith("head")
    }
    # So large a rate only does harm to a trained model, and may help a random one.
    first, second = logged("run", "validation_loss")
    is_better = kind == "eqr" and second < first
    torch.testing.assert_close(best, tuned if is_better else before, rtol=0, atol=0)
    if kind == "dt":
        steps = last("run").sections["optimizer"]["head.0.weight/step"]
        assert steps == torch.load(DT32)["optimizer"]["state"][1]["step"] + 2


def test_tensorboard_and_wandb(monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    Path("wandb.py").write_text(
        "logged = []\nclass init:\n def __init__(self, **_): pass\n def finish(self): pass\n"
        " def log(self, figures, step): logged.append(step)"
    )
    monkeypatch.syspath_prepend(".")
    imr_fast.run_training(TINY, out="run", tensorboard=True, wandb="project")
    assert sys.modules.pop("wandb").logged == [1, 2, 3, 4, 4]
    assert [
        event.step for event in EventAccumulator("run/tensorboard").Reload().Scalars("task_loss")
    ] == [1, 2, 3, 4]


def test_it_learns():
    settings = TINY | {
        "data": "sudoku:size=4,givens=10",
        "width": 32,
        "inner": 64,
        "batch": 32,
        "steps": 200,
    }
    run = imr_fast.run_training(
        settings, lr=1e-2, decay_steps=200, test_examples=50, test_depth=16, evaluate=True
    )
    assert run.report["accuracy"]["mean"][-1] >= 0.8


def test_an_augmented_folder_is_limited_and_split_by_puzzle():
    export("maze-unique:size=8,count=30", Path("data"))
    shutil.rmtree("data/validation")
    np.save("data/train/all__group_indices.npy", np.arange(0, 31, 3, dtype=np.int32))
    settings = resolve({"data": "data", "train_examples": 6, "validation_examples": 3})
    train, validation = splits(settings)
    assert train.parts[0].bounds.tolist() == list(range(0, 19, 3)) and len(validation) == 3
    rows = [row.tobytes() for row in np.load("data/train/all__inputs.npy")]
    groups = [
        {rows.index(row.tobytes()) // 3 for row in d.parts[0].inputs[:]}
        for d in (train, validation)
    ]
    assert len(groups[0]) == 6 and groups[0].isdisjoint(groups[1])
