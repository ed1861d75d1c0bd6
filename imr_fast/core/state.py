"""A model's state, and arithmetic by example."""

from typing import Any

import torch
from torch import Tensor

from imr_fast.core import trees

State = Any  # a pytree of tensors


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype for sums and norms: 1,024 ones add up to 256 in bfloat16."""
    return torch.promote_types(dtype, torch.float32)


def copy_state(state: State) -> State:
    return trees.map_tensors(lambda part: part.detach().clone(), state)


def measured_parts(state: State) -> list[Tensor]:
    """Those that show how it moves: complex ones as pairs, and integers only if they are all."""
    parts = [
        torch.view_as_real(part.resolve_conj()) if part.is_complex() else part
        for part in trees.tensors(state)
    ]
    return [part for part in parts if part.is_floating_point()] or parts


def per_example(values: Tensor, like: Tensor) -> Tensor:
    """(batch,) values, shaped to broadcast over `like`."""
    return values.view(-1, *[1] * (like.dim() - 1))


def by_example(values: Tensor) -> Tensor:
    """(batch, all else)."""
    return values.reshape(len(values), -1)
