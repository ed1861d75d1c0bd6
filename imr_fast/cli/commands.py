"""The imr-fast command."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import tyro

from imr_fast import distributed
from imr_fast.cli import console
from imr_fast.cli.doctor import doctor
from imr_fast.cli.evaluate import evaluate
from imr_fast.cli.predict import predict
from imr_fast.cli.solve import solve
from imr_fast.cli.train import finetune, train
from imr_fast.errors import InputError
from imr_fast.files import path_of, unused_folder
from imr_fast.reports.compare import compare
from imr_fast.tasks import sources


def _compare(reports: list[str], /, out: Path | None = None) -> None:
    """Join reports into the paper's tables, with the mean ± sd over seeds.

    Args:
        reports: For each model LABEL=REPORT,REPORT,... with a report or run folder for each seed.
            LABEL:mean or LABEL:last shows one readout. Bare reports are seeds of one model.
        out: A folder for the page, the Markdown tables and the plots; by default a new one.
    """
    bare = [row for row in reports if "=" not in row or path_of(row).exists()]
    models = {"": bare} if bare else {}
    for label, _, paths in (row.partition("=") for row in reports if row not in bare):
        models.setdefault(label, []).extend(paths.split(","))
    out = path_of(out or unused_folder("comparison"))
    console.show_comparison(compare(models, out=out), out)


def _export(source: str, /, out: Path | None = None, limit: int | None = None) -> None:
    """Write a data set in the upstream folder layout for its kind.

    Args:
        source: A path, or a name such as maze-unique:count=1000,seed=0.
        out: An empty or new folder; by default a new one under runs/.
        limit: At most this many examples of each split and size.
    """
    out = path_of(out or unused_folder("data"))
    sources.check_unambiguous(source)
    counts = sources.export(source, out, limit)
    console.say(
        f"Wrote {', '.join(f'{n:,} {split}' for split, n in counts.items())} examples to {out}"
    )


def _parsed(name: str, command: Callable[..., int | None]) -> Callable[[list[str]], int | None]:
    return lambda arguments: tyro.cli(command, prog=f"imr-fast {name}", args=arguments)


_COMMANDS: dict[str, tuple[Callable[[list[str]], int | None], str]] = {
    "train": (train, "train a reasoner; with no flags, the quickstart preset"),
    "finetune": (finetune, "train the head of an existing model"),
    "evaluate": (evaluate, "accuracy at every depth, and stability, for both readouts"),
    "predict": (_parsed("predict", predict), "write answers for inputs that have no labels"),
    "solve": (_parsed("solve", solve), "solve your own Sudoku puzzles and mazes"),
    "compare": (_parsed("compare", _compare), "join reports into tables over seeds"),
    "data export": (_parsed("data export", _export), "write a data set in upstream's layout"),
    "doctor": (_parsed("doctor", doctor), "check and time the kernels on this machine"),
}


def _dispatch(arguments: list[str]) -> int | None:
    for name, (command, _) in _COMMANDS.items():
        if arguments[: len(words := name.split())] == words:
            return command(arguments[len(words) :])
    if arguments and not {"-h", "--help"} & set(arguments):
        raise InputError(f"unknown command {arguments[0]!r}; there are {', '.join(_COMMANDS)}")
    console.say("usage: imr-fast COMMAND [--help]\n")
    console.say(*(f"  {name:<13}{summary}" for name, (_, summary) in _COMMANDS.items()))
    return 0


def main(arguments: list[str] | None = None) -> int:
    status = console.run_command(
        lambda: _dispatch(sys.argv[1:] if arguments is None else arguments)
    )
    if status and distributed.has_failed():
        # At once, so that torchrun ends the others. An orderly exit could wait for them.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status
