"""What a model's arithmetic really is, and a second try in float32 where float16 overflows."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from imr_fast.core.reasoner import Reasoner, device_of
from imr_fast.kernels import cards

# It runs float32 on every device, as a named backend may not, and needs no check at first use.
RERUN_BACKEND = "reference"


def compute_in(
    model: nn.Module, dtype: torch.dtype | None
) -> contextlib.AbstractContextManager[Any]:
    """Set a model's precision, or with None leave it. Run the model within the result.

    Another's model gets 16 bits by autocast.
    """
    if dtype is not None and dtype.itemsize == 2 and not hasattr(model, "compute_in"):
        return torch.autocast(device_of(model).type, dtype)
    if dtype is not None:
        getattr(model, "compute_in", model.to)(dtype)
    return contextlib.nullcontext()


def can_rerun(model: object) -> bool:
    """Whether the model computes in float16 and could in float32. bfloat16 has that range."""
    return getattr(model, "dtype", None) == torch.float16 and hasattr(model, "compute_in")


@contextlib.contextmanager
def in_float32(model: Reasoner) -> Iterator[Reasoner]:
    """A copy of the model that computes in float32, even under the caller's autocast."""
    wide = copy.deepcopy(model)
    wide.compute_in(torch.float32)  # type: ignore[attr-defined]
    with torch.autocast(device_of(model).type, enabled=False):
        yield wide


def rounds_to_tf32(model: object) -> bool:
    """Whether the model computes in float32, and its GPU rounds the factors to TF32."""
    card = cards.card_of(device_of(model))
    if card is None or card.capability < 80 or not isinstance(model, nn.Module):
        return False
    weights = [weight for weight in model.parameters() if weight.dtype == torch.float32]
    if not weights or getattr(model, "dtype", torch.float32) != torch.float32:
        return False
    convolves = any(isinstance(layer, nn.modules.conv._ConvNd) for layer in model.modules())
    multiplies = not convolves or any(weight.dim() == 2 for weight in weights)
    return (convolves and cards.uses_tf32("conv")) or (multiplies and cards.uses_tf32("matmul"))
