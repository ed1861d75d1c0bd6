"""Deep Thinking, for maze images."""

from imr_fast.models.deep_thinking import importer
from imr_fast.models.deep_thinking.model import DeepThinking
from imr_fast.models.family import Family

FAMILY = Family(
    DeepThinking,
    lambda settings, shape, tokens: DeepThinking(settings["width"]),
    importer.read,
    lambda model: {"width": model.config.width},
    importer.head_moments,
)
