"""What the rest of the package needs to know of a family of models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from imr_fast.models.base import Model


class Upstream(NamedTuple):
    """Another project's checkpoint, and how to read it."""

    content: dict[str, Any]
    beside: Callable[[str], Path | None]  # finds a file next to it, if there is one
    ema: bool
    overrides: Mapping[str, Any]  # under our names or upstream's


class Inputs(NamedTuple):
    """What a new model must take."""

    shape: tuple[int, ...]  # of one example
    tokens: Callable[[], int]  # it may have to read all the data
    puzzles: int


@dataclass(frozen=True)
class Family:
    model: type[Model]
    build: Callable[[Mapping[str, Any], Inputs], Model]  # from a run's settings
    read: Callable[[Upstream], Model | None]  # None if the file is another family's
    # A model's own values of the settings that `build` reads.
    sizes: Callable[[Any], dict[str, Any]]
    # The constructor's keywords for these overrides.
    translate: Callable[[Mapping[str, Any]], dict[str, Any]]
    # The Adam state of the head in an upstream file.
    head_moments: Callable[[dict[str, Any]], dict[str, Tensor]] = lambda _: {}
