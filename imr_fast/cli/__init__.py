"""The imr-fast command. This package alone parses arguments and prints."""

import os
import sys
from collections.abc import Callable
from typing import NamedTuple

import tyro

from imr_fast import distributed
from imr_fast.cli import console, data, doctor, evaluate, predict, train
from imr_fast.errors import InputError


class Command(NamedTuple):
    """A command. Its flags and their help are the parameters and the docstring of `function`."""

    function: Callable[..., int | None]
    summary: str
    parses_itself: bool = False  # then `function` takes the list of arguments


COMMANDS = {
    "train": Command(
        train.train, "train a reasoner; with no flags, the quickstart", parses_itself=True
    ),
    "finetune": Command(train.finetune, "train the head of an existing model", parses_itself=True),
    "evaluate": Command(evaluate.evaluate, "score the mean and the last state at every depth"),
    "compare": Command(evaluate.compare, "join reports into tables over seeds"),
    "predict": Command(predict.predict, "write answers for inputs that have no labels"),
    "solve": Command(predict.solve, "solve your own Sudoku puzzles and mazes"),
    "generate": Command(predict.generate, "continue a text with a looped language model"),
    "data export": Command(data.export, "write a data set in upstream's layout"),
    "doctor": Command(doctor.doctor, "check and time the kernels on this machine"),
}


def _dispatch(arguments: list[str]) -> int | None:
    for name, command in COMMANDS.items():
        words = name.split()
        if arguments[: len(words)] != words:
            continue
        flags = arguments[len(words) :]
        if command.parses_itself:
            return command.function(flags)
        return tyro.cli(command.function, prog=f"imr-fast {name}", args=flags)
    if arguments and not {"-h", "--help"} & set(arguments):
        raise InputError(f"unknown command {arguments[0]!r}; there are {', '.join(COMMANDS)}")
    console.say("usage: imr-fast COMMAND [--help]\n")
    console.say(*(f"  {name:<13}{command.summary}" for name, command in COMMANDS.items()))
    return 0


def main(arguments: list[str] | None = None) -> int:
    """Run a command, by default the one on the command line, and return its exit status."""
    given = sys.argv[1:] if arguments is None else arguments
    status = console.run_command(lambda: _dispatch(given))
    if status and distributed.has_failed():
        # At once, so that torchrun ends the others. An orderly exit could wait for them.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status
