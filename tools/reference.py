"""Writes the manual's reference pages from the code: python -m tools.reference"""

import ast
import dataclasses
import inspect
import re
from pathlib import Path
from typing import Any

import docstring_parser

import imr_fast
from imr_fast.cli import COMMANDS
from imr_fast.training.config import GROUPS

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- Written by `make docs` from the code. Change the docstrings, not this page. -->"


def _cell(text: str) -> str:
    """Put text on one line of a table, where none of it may be taken for markup."""
    pieces = " ".join(text.split()).split("`")
    pieces[::2] = [re.sub(r"([\[\]*])", r"\\\1", piece) for piece in pieces[::2]]
    pieces[::2] = [piece.replace("<", "&lt;") for piece in pieces[::2]]
    return "`".join(pieces).replace("|", "\\|")


def _field_docs(kind: type) -> dict[str, str]:
    """Return the docstring under each field of a dataclass, its bases' included."""
    docs = {}
    for base in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        definition = ast.parse(inspect.getsource(base)).body[0]
        assert isinstance(definition, ast.ClassDef)
        for field, after in zip(definition.body, definition.body[1:], strict=False):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                docs[ast.unparse(field.target)] = ast.literal_eval(after.value)
    return docs


def _annotated_help(annotation: Any) -> str:
    """Return the help that tyro.conf.arg gives a flag which several commands share."""
    marks = getattr(annotation, "__metadata__", ())
    return next((mark.help for mark in marks if getattr(mark, "help", None)), "")


def _flags_table(function: Any) -> list[str]:
    """Tabulate a command's parameters, or the fields of the dataclass that it takes."""
    parameters = inspect.signature(function).parameters
    docs = {
        p.arg_name: p.description or "" for p in docstring_parser.parse(function.__doc__).params
    }
    if "flags" in parameters:
        kind = parameters["flags"].annotation.__origin__
        parameters = inspect.signature(kind).parameters
        docs = _field_docs(kind)
    lines = ["| Argument | Default | Meaning |", "| --- | --- | --- |"]
    required_first = sorted(parameters.values(), key=lambda each: each.default is not each.empty)
    for parameter in required_first:
        name = parameter.name
        default = parameter.default
        flag = name.replace("_", "-")
        is_positional = "Positional" in str(parameter.annotation)
        if is_positional or parameter.kind is parameter.POSITIONAL_ONLY:
            shown = f"`{name.upper()}`"
        elif isinstance(default, bool):
            shown = f"`--{flag}`, `--no-{flag}`"
        else:
            shown = f"`--{flag}`"
        if default is parameter.empty:
            value = "required"
        elif default is None or default == ():
            value = ""
        elif isinstance(default, bool):
            value = "on" if default else "off"
        else:
            value = f"`{default}`"
        meaning = docs.get(name) or _annotated_help(parameter.annotation)
        lines.append(f"| {shown} | {value} | {_cell(meaning)} |")
    return lines


def commands_page() -> str:
    """Return the page of every command's flags, and of training's settings."""
    lines = ["# Flags and settings", "", NOTICE, ""]
    lines += [
        "`imr-fast COMMAND --help` prints the same. [Commands](../commands.md) has examples.",
        "",
    ]
    for name, command in COMMANDS.items():
        if not command.parses_itself:
            summary = inspect.cleandoc(command.function.__doc__ or "").split("\n\n")[0]
            lines += [f"## imr-fast {name}", "", _cell(summary), ""]
            lines += [*_flags_table(command.function), ""]
    lines += [
        "## imr-fast train and finetune",
        "",
        "Each setting is a keyword of `run_training`, a key of a YAML file, and a flag such as",
        "`--grad-steps`. Its default comes from the [preset](../training.md), and",
        "`imr-fast train --preset NAME --help` shows them all.",
        "",
    ]
    for group in GROUPS:
        lines += [f"### {_cell(group.__doc__ or '').split('.')[0]}", ""]
        lines += ["| Setting | Meaning |", "| --- | --- |"]
        docs = _field_docs(group)
        lines += [f"| `{f.name}` | {_cell(docs[f.name])} |" for f in dataclasses.fields(group)]
        lines.append("")
    return "\n".join(lines)


def python_page() -> str:
    """Return the page of the public names. The site adds their signatures and docstrings."""
    names = sorted(imr_fast.__all__, key=str.lower)
    lines = ["# Python names", "", NOTICE, ""]
    lines += [
        "These are all the public names. `help(imr_fast.NAME)` prints the details of one.",
        "",
    ]
    lines += ["| Name | What it does | Source |", "| --- | --- | --- |"]
    for name in names:
        thing = getattr(imr_fast, name)
        summary = _cell(inspect.cleandoc(thing.__doc__).split("\n\n")[0])
        lines.append(f"| `{name}` | {summary} | `{thing.__module__.replace('.', '/')}.py` |")
    for name in names:
        lines += ["", f"::: imr_fast.{name}"]
    return "\n".join(lines) + "\n"


PAGES = {FOLDER / "commands.md": commands_page, FOLDER / "python.md": python_page}

if __name__ == "__main__":
    for path, write_page in PAGES.items():
        path.write_text(write_page(), encoding="utf-8")
