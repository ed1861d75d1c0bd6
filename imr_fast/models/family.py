"""What the rest of the package needs to know of a family of models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from imr_fast.models.base import Model

Beside = Callable[[str], Path]  # finds a file that lies beside the checkpoint


@dataclass(frozen=True)
class Family:
    model: type[Model]
    # From a run's settings, the shape of one input, and a function that counts the data's tokens.
    build: Callable[[Mapping[str, Any], tuple[int, ...], Callable[[], int]], Model]
    # From an upstream file's content, and whether to take its EMA. None if it is another family's.
    read: Callable[[dict[str, Any], bool, Beside], Model | None]
    # A model's own values of the settings that `build` reads.
    sizes: Callable[[Any], dict[str, Any]]
    # The Adam state of the head in such a file.
    head_moments: Callable[[dict[str, Any]], dict[str, Tensor]] = lambda _: {}
