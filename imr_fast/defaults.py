"""The precision that the commands compute in unless they are told one."""

from typing import Literal

import torch

from imr_fast.evaluation.batch import device_of
from imr_fast.kernels import cards
from imr_fast.models.base import Model
from imr_fast.models.deep_thinking import DeepThinking

Precision = Literal["auto", "float32", "bfloat16", "float16", "float64"]


def fastest_dtype(model: Model) -> torch.dtype:
    """16 bits on a GPU, with the mantissa that upstream evaluates the model in."""
    card = cards.card_of(device_of(model))
    if card is None:
        return torch.float32
    if isinstance(model, DeepThinking):
        return torch.float16  # as many bits as TF32
    return torch.bfloat16 if card.capability >= 80 else torch.float32
