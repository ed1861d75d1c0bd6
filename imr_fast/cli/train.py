"""imr-fast train and finetune: train a reasoner. With no arguments, the quickstart preset."""

import argparse
import dataclasses
import warnings
from typing import Any

import tyro

from imr_fast.checkpoints.loading import load
from imr_fast.cli import console
from imr_fast.cli.opening import find_code_here, overrides_in
from imr_fast.errors import InputError
from imr_fast.models.overrides import is_inline
from imr_fast.names import is_code
from imr_fast.reports.report import READOUTS
from imr_fast.reports.tables import entries_of, remarks, tables
from imr_fast.training.heads import tune_heads
from imr_fast.training.presets import PRESETS
from imr_fast.training.resolve import read_settings
from imr_fast.training.run import run_training
from imr_fast.training.settings import NAMES, Settings

_HELP = f"""Train a reasoner. Flags override --config FILE (YAML), which overrides the preset.
--config NAME=VALUE overrides a setting of the checkpoint given to --init.

Presets: {", ".join(PRESETS)}."""
_FINETUNE_HELP = """Train the head of MODEL. Flags override --config FILE (YAML) and the preset.

With --readouts mean last, --seeds 0 1 2 or both, it trains a head for each combination, tests them
beside the untouched head, and writes comparison.html. Without --data, it takes the kind of data
that MODEL was trained on. --config NAME=VALUE overrides a setting of MODEL itself."""


def _configs(arguments: list[str]) -> tuple[list[str], dict[str, Any], list[str]]:
    """--config's files of settings, its overrides for the checkpoint, and the other flags."""
    parser = argparse.ArgumentParser("imr-fast", add_help=False, allow_abbrev=False)
    parser.add_argument("--config", nargs="+", action="extend", default=[])
    known, flags = parser.parse_known_args(arguments)
    files = [each for each in known.config if not is_inline(each)]
    return files, overrides_in((tuple(filter(is_inline, known.config)),)), flags


def _given(
    arguments: list[str], program: str, implied: dict[str, Any], about: str = _HELP
) -> tuple[str | None, dict[str, Any]]:
    """The YAML file, and the settings that the command line names. Only those may name code."""
    first = argparse.ArgumentParser(program, add_help=False, allow_abbrev=False)
    files, overrides, flags = _configs(arguments)
    config = files.pop() if files else None
    if files:
        warnings.warn(f"only the last --config file counts, not {', '.join(files)}", stacklevel=1)
    written = read_settings(config) if config else {}
    given = {k: v for k, v in implied.items() if k != "preset" or k not in written}
    given |= {"init_config": overrides} if overrides else {}

    # tyro cannot tell a flag from its default, so the flags are also found by name.
    named = {flag[2:].split("=")[0].replace("-", "_") for flag in flags if flag.startswith("--")}
    named |= {name.removeprefix("no_") for name in named}
    first.add_argument("--preset", default=(given | written).get("preset", "quickstart"))
    preset = first.parse_known_args(flags)[0].preset
    defaults = {**dataclasses.asdict(Settings()), **PRESETS.get(str(preset), {}), "preset": preset}
    defaults["lean"] = defaults["lean"] is not False
    parsed = tyro.cli(
        _Flags, prog=program, description=about, args=flags, default=_Flags(**defaults)
    )
    flagged = {name: getattr(parsed, name) for name in NAMES if name in named}
    for name in (flagged.keys() & implied.keys()) - {"preset"}:
        if flagged[name] != implied[name]:
            raise InputError(f"--{name} {flagged[name]} contradicts `{program}`; use `train`")
    return config, given | flagged


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Flags(Settings):
    lean: bool = True  # as two flags, and not as one that takes a value
    """Recompute activations in the backward pass: far less memory, a little more time. With
    neither flag they are kept if they fit."""

    def __post_init__(self) -> None:
        """The settings are checked once the preset, the file and the flags are combined."""


def _train(config: str | None, given: dict[str, Any]) -> None:
    find_code_here(given.get("model"), given.get("task"))
    with console.progress_bars() as progress:
        run = run_training(config, progress=progress, **given)
    if run.report is not None:
        for table in tables(entries_of(run.report))[:2]:
            console.show(table)
        console.say(*remarks(run.report), f"Plot: {run.folder / 'eval' / 'accuracy.png'}")
    console.say(
        f"Run: {run.folder} ({run.step:,} updates; the best checkpoint is from {run.best_step:,})"
    )


def train(arguments: list[str]) -> None:
    _train(*_given(arguments, "imr-fast train", {}))


def _several(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser("imr-fast finetune MODEL", add_help=False, allow_abbrev=False)
    parser.add_argument("--readouts", nargs="+", choices=READOUTS)
    parser.add_argument("--seeds", nargs="+", type=int)
    return parser.parse_known_args(arguments)


def finetune(arguments: list[str]) -> None:
    """imr-fast finetune MODEL: the fine-tuning preset that fits the model."""
    implied: dict[str, Any] = {}
    if arguments and not arguments[0].startswith("-"):
        implied["init"], *arguments = arguments
        flags = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        flags.add_argument("--model")
        implied["method"] = "finetune"
        if not is_code(flags.parse_known_args(arguments)[0].model):  # that keeps its own depth
            flags.add_argument("--init-config")
            config = _configs(arguments)[1] or flags.parse_known_args(arguments)[0].init_config
            with warnings.catch_warnings(action="ignore"):  # the run will give them
                implied["preset"] = load(implied["init"], config=config)._finetune_preset
    several, arguments = _several(arguments)
    is_one = several.readouts is None and several.seeds is None
    if not implied and not {"-h", "--help", *["--resume"] * is_one} & set(arguments):
        raise InputError("name the model to fine-tune: imr-fast finetune MODEL [flags]")
    config, given = _given(arguments, "imr-fast finetune MODEL", implied, _FINETUNE_HELP)
    if is_one:
        return _train(config, given)
    find_code_here(given.get("model"), given.get("task"))
    with console.progress_bars() as progress:
        heads = tune_heads(config, given, several.readouts, several.seeds, progress)
    if heads.comparison is not None:
        console.show_comparison(heads.comparison, heads.folder)
    console.say(f"Runs: {heads.folder}")
