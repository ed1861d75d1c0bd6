"""Settings that a user lays over a checkpoint's own, and the YAML files that hold either."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from imr_fast import yamls
from imr_fast.errors import InputError, check_known
from imr_fast.files import path_of

Overrides = Mapping[str, Any] | str | os.PathLike[str] | None


def read_yaml(path: Path) -> dict[str, Any]:
    """An upstream's own file."""
    return yamls.parse(path.read_bytes(), path)


def number(value: Any) -> Any:
    """YAML reads 1e-5 as text."""
    try:
        return (int if value.isdigit() else float)(value) if isinstance(value, str) else value
    except ValueError:
        return value


def is_inline(text: str) -> bool:
    """Whether it holds the settings, and does not name a file of them."""
    return ("=" in text or text.startswith("{")) and not os.path.isfile(path_of(text))  # noqa: PTH113 (Path raises for a long name)


def overrides_of(given: Overrides) -> dict[str, Any]:
    """From a mapping, NAME=VALUE,NAME=VALUE, the same as JSON, or a YAML file."""
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    if isinstance(given, str) and is_inline(given):
        pairs = given.replace("=", ": ")
        return yamls.parse(given if given.startswith("{") else f"{{{pairs}}}", f"config {given!r}")
    if not isinstance(given, str | os.PathLike) or not path_of(given).is_file():
        raise InputError(f"config {given!r} is neither NAME=VALUE, a mapping nor a YAML file")
    return yamls.parse(path_of(given).read_bytes(), given)


def check_names(overrides: Mapping[str, Any], known: Iterable[str]) -> None:
    check_known(overrides, known, "config: this model has no setting")
