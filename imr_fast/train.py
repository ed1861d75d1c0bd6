"""python -m imr_fast.train: train a reasoner. With no arguments, the quickstart preset."""

import argparse
import dataclasses
import sys
from typing import Any

import tyro

from imr_fast import console
from imr_fast.checkpoints.loading import load
from imr_fast.errors import InputError
from imr_fast.evaluation.tables import entries_of, remarks, tables
from imr_fast.training.presets import PRESETS
from imr_fast.training.resolve import read_settings
from imr_fast.training.run import run_training
from imr_fast.training.settings import NAMES, Settings

_HELP = f"""Train a reasoner. Flags override --config FILE (YAML), which overrides the preset.

Presets: {", ".join(PRESETS)}."""


def _given(arguments: list[str], program: str, implied: dict[str, Any]) -> dict[str, Any]:
    """The settings that the command line and its YAML file name, and no others."""
    first = argparse.ArgumentParser(program, add_help=False, allow_abbrev=False)
    first.add_argument("--config")
    known, flags = first.parse_known_args(arguments)
    given = implied | (read_settings(known.config) if known.config else {})

    # tyro cannot tell a flag from its default, so the flags are also found by name.
    named = {flag[2:].split("=")[0].replace("-", "_") for flag in flags if flag.startswith("--")}
    named |= {name.removeprefix("no_") for name in named}
    first.add_argument("--preset", default=given.get("preset", "quickstart"))
    preset = first.parse_known_args(flags)[0].preset
    defaults = {**dataclasses.asdict(Settings()), **PRESETS.get(str(preset), {}), "preset": preset}
    parsed = tyro.cli(
        _Flags, prog=program, description=_HELP, args=flags, default=_Flags(**defaults)
    )
    return given | {name: getattr(parsed, name) for name in NAMES if name in named}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Flags(Settings):
    def __post_init__(self) -> None:
        """The settings are checked once the preset, the file and the flags are combined."""


def _train(given: dict[str, Any]) -> None:
    with console.progress_bars() as progress:
        run = run_training(given, progress=progress)
    if run.report is not None:
        console.show(tables(entries_of(run.report))[0])
        console.say(*remarks(run.report), f"Plot: {run.folder / 'eval' / 'accuracy.png'}")
    console.say(
        f"Run: {run.folder} ({run.step:,} updates; the best checkpoint is from {run.best_step:,})"
    )


def train(arguments: list[str]) -> None:
    _train(_given(arguments, "imr-fast train", {}))


def finetune(arguments: list[str]) -> None:
    """imr-fast finetune MODEL: the fine-tuning preset that fits the model."""
    implied: dict[str, Any] = {}
    if arguments and not arguments[0].startswith("-"):
        implied["init"], *arguments = arguments
        mixing = getattr(load(implied["init"]).config, "mixing", None)
        implied["preset"] = {"mixer": "sudoku", "attention": "maze", None: "dt"}[
            mixing
        ] + "-finetune"
    elif not {"-h", "--help", "--resume"} & set(arguments):
        raise InputError("name the model to fine-tune: imr-fast finetune MODEL [flags]")
    _train(_given(arguments, "imr-fast finetune MODEL", implied))


if __name__ == "__main__":
    sys.exit(console.run_command(lambda: train(sys.argv[1:])))
