"""Deep Thinking, for maze images and for sequences of bits."""

from collections.abc import Mapping
from typing import Any

from imr_fast.models.deep_thinking import importer
from imr_fast.models.deep_thinking.model import DeepThinking
from imr_fast.models.family import Family, Inputs

_SIZES = ("width", "recall", "group_norm")


def _build(settings: Mapping[str, Any], inputs: Inputs) -> DeepThinking:
    dimensions = 1 if len(inputs.shape) == 2 else 2
    return DeepThinking(**{name: settings[name] for name in _SIZES}, dimensions=dimensions)


FAMILY = Family(
    DeepThinking,
    _build,
    importer.read,
    lambda model: {name: getattr(model.config, name) for name in _SIZES},
    importer.translate,
    importer.head_moments,
)
