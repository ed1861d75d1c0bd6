"""imr-fast train and imr-fast finetune."""

import argparse
import dataclasses
import warnings
from typing import Any

import tyro

from imr_fast.checkpoints.load import is_inline
from imr_fast.cli import console
from imr_fast.cli.loading import find_code_here, overrides_in
from imr_fast.errors import InputError
from imr_fast.reports.report import READOUTS
from imr_fast.training.config import GROUPS, NAMES, DeviceConfig, read_settings
from imr_fast.training.finetune import tune_heads
from imr_fast.training.presets import MODEL_PRESET, PRESETS
from imr_fast.training.run import run_training

_TRAIN_HELP = f"""Train a reasoner. Flags override --config FILE (YAML), which overrides the preset.
--config NAME=VALUE overrides a setting of the checkpoint given to --init.

Presets: {", ".join(PRESETS)}."""
_FINETUNE_HELP = """Train the head of MODEL. Flags override --config FILE (YAML) and the preset.

With --readouts mean last, --seeds 0 1 2 or both, it trains a head for each combination, tests them
beside the untouched head, and writes comparison.html. Without --data, it takes the kind of data
that MODEL was trained on. --config NAME=VALUE overrides a setting of MODEL itself.

The preset is the one that fits MODEL. The defaults below are those for a Sudoku model."""


def train(arguments: list[str]) -> None:
    """Train a reasoner. With no arguments, by the quickstart preset."""
    config, called = _parse(arguments, "imr-fast train", _TRAIN_HELP, "quickstart")
    _train_one(config, called)


def finetune(arguments: list[str]) -> None:
    """Train one head of MODEL, or several."""
    program = "imr-fast finetune MODEL"
    model = None
    if arguments and not arguments[0].startswith("-"):
        model, *arguments = arguments
    parser = argparse.ArgumentParser(program, add_help=False, allow_abbrev=False)
    parser.add_argument("--readouts", nargs="+", choices=READOUTS)
    parser.add_argument("--seeds", nargs="+", type=int)
    heads, arguments = parser.parse_known_args(arguments)
    config, called = _parse(arguments, program, _FINETUNE_HELP, "sudoku-finetune")
    written = read_settings(config) if config else {}

    if model is not None:
        for name, value in {"init": model, "method": "finetune"}.items():
            if called.setdefault(name, value) != value:
                raise InputError(f"--{name} {called[name]} contradicts `{program}`; use `train`")
        if "preset" not in written:
            called.setdefault("preset", MODEL_PRESET)
    elif not called.get("resume"):
        raise InputError("name the model to fine-tune: imr-fast finetune MODEL [flags]")

    if heads.readouts is None and heads.seeds is None:
        return _train_one(config, called)
    if model is None:
        raise InputError("name the model that the heads began on: imr-fast finetune MODEL [flags]")
    with console.progress_bars() as progress:
        tuned = tune_heads(
            called, written, readouts=heads.readouts, seeds=heads.seeds, progress=progress
        )
    if tuned.comparison is not None:
        console.show_comparison(tuned.comparison, tuned.folder)
    console.say(f"Runs: {tuned.folder}")


def _train_one(config: str | None, called: dict[str, Any]) -> None:
    with console.progress_bars() as progress:
        run = run_training(config, progress=progress, **called)
    if run.report is not None:
        console.show_report(run.report, brief=True)
        console.say(f"Report: {run.folder / 'eval' / 'report.html'}")
    console.say(
        f"Run: {run.folder} ({run.step:,} updates; the best checkpoint is from {run.best_step:,})"
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DeviceFlags(DeviceConfig):
    """Where and how the arithmetic is done."""

    # Each is a pair of flags, such as --lean and --no-lean, and not one that takes a value.
    lean: tyro.conf.DisallowNone[bool | None] = None
    cuda_graph: tyro.conf.DisallowNone[bool | None] = None


def _parse(
    arguments: list[str], program: str, about: str, usual_preset: str
) -> tuple[str | None, dict[str, Any]]:
    """Return the YAML file, and the settings that the command line itself names."""
    parser = argparse.ArgumentParser(program, add_help=False, allow_abbrev=False)
    parser.add_argument("--config", nargs="+", action="extend", default=[])
    known, flags = parser.parse_known_args(arguments)
    files = [each for each in known.config if not is_inline(each)]
    if len(files) > 1:
        ignored = ", ".join(files[:-1])
        warnings.warn(f"only the last --config file counts, not {ignored}", stacklevel=1)
    overrides = overrides_in((tuple(filter(is_inline, known.config)),))

    # The help shows the defaults of the preset, with a section for each group of settings.
    parser.add_argument("--preset", default=usual_preset)
    preset = parser.parse_known_args(flags)[0].preset
    recipe = PRESETS.get(preset, {}) | {"preset": preset}
    groups = {}
    for group in GROUPS:
        defaults = {k: v for k, v in recipe.items() if k in group.__annotations__}
        title = group.__name__.removesuffix("Config").lower()
        groups[title] = (_DeviceFlags if group is DeviceConfig else group)(**defaults)
    flag_groups = dataclasses.make_dataclass("Flags", [(k, type(v)) for k, v in groups.items()])
    parsed = tyro.cli(
        flag_groups,
        prog=program,
        description=about,
        args=flags,
        default=flag_groups(**groups),
        config=(tyro.conf.OmitArgPrefixes,),
    )
    values = {k: v for group in dataclasses.asdict(parsed).values() for k, v in group.items()}

    # tyro cannot tell a flag from its default, so the flags are also found by name.
    named = {flag[2:].split("=")[0].replace("-", "_") for flag in flags if flag.startswith("--")}
    called = {"init_config": overrides} if overrides else {}
    called |= {name: values[name] for name in NAMES if {name, f"no_{name}"} & named}
    find_code_here(called.get("model"), called.get("task"))
    return files[-1] if files else None, called
