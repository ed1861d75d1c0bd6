"""Checking the tokens and the puzzle identifiers of a batch."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from imr_fast.core.devices import can_read
from imr_fast.errors import InputError
from imr_fast.models.base import Model, WithPrefix


def _indices(name: str, values: Tensor, noun: str, count: int | None) -> Tensor:
    if values.is_floating_point() or values.is_complex() or values.dtype == torch.bool:
        raise InputError(f"{name} must hold integer {noun}s, not {values.dtype}")
    values = values.long()
    if count and can_read(values) and (outside := (values < 0) | (values >= count)).any():
        place = outside.nonzero()[0].tolist()
        raise InputError(
            f"{name}{place} is {noun} {int(values[tuple(place)])}, "
            f"but the model knows {noun}s 0 to {count - 1}"
        )
    return values


def prefix_and_tokens(model: Model, x: Any) -> tuple[Tensor | None, Tensor]:
    """The prefix has a row for each example, or one for all."""
    config, table = model.config, cast(Tensor | None, model.prefix)
    is_pair = isinstance(x, tuple | list) and len(x) == 2 and isinstance(x[0], Tensor)
    tokens = x[0] if is_pair else x
    model.check_tensor("x", tokens, ("batch", config.cells or "cells"))
    tokens = _indices("x", tokens, "token", config.tokens)
    if isinstance(x, WithPrefix):
        return x.prefix, tokens
    if not is_pair:
        if config.puzzles > 1:
            raise InputError(
                f"it has an embedding for each of {config.puzzles:,} puzzles, and so takes "
                "(tokens, puzzle_identifiers), or a token folder that holds both"
            )
        return table, tokens
    model.check_tensor("puzzle_identifiers", x[1], (len(tokens),))
    count = None if table is None else config.puzzles
    identifiers = _indices("puzzle_identifiers", x[1], "identifier", count)
    return None if table is None else F.embedding(identifiers, table), tokens
