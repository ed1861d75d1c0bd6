"""The equilibrium reasoner, and TRM, which has the same network."""

from collections.abc import Mapping
from typing import Any

from imr_fast.models.eqr import arch, importer
from imr_fast.models.eqr.model import EqR
from imr_fast.models.family import Family, Inputs

_SAME_NAMES = ("width", "layers", "mixing", "heads", "prefix", "low_updates")


def _keywords(settings: Mapping[str, Any], inputs: Inputs) -> dict[str, Any]:
    return {
        "tokens": inputs.tokens(),
        "cells": (*inputs.shape, 1)[0] if settings["mixing"] == "mixer" else None,
        "channel_inner": settings["inner"],
        "position_inner": settings["inner"],
        **{name: settings[name] for name in (*_SAME_NAMES, "noise", "rope_base", "inner_multiple")},
    }


def trm_keywords(settings: Mapping[str, Any], inputs: Inputs) -> dict[str, Any]:
    """No damping, a stored start, and an embedding for each of the data's puzzles."""
    sizes = _keywords(settings, inputs) | {"damping": 1.0, "stored_start": True}
    if inputs.puzzles > 1:
        sizes |= {"puzzles": inputs.puzzles, "prefix": max(1, sizes["prefix"])}
    return sizes


def trm_sizes(model: EqR) -> dict[str, Any]:
    config = model.config
    sizes = {name: getattr(config, name) for name in _SAME_NAMES}
    is_one = config.mixing == "attention" or config.channel_inner == config.position_inner
    sizes |= {
        "inner": config.channel_inner if is_one else None,
        "inner_multiple": config.inner_multiple,
    }
    return sizes | ({"rope_base": config.rope_base} if config.rope_base else {})


FAMILY = Family(
    EqR,
    lambda settings, inputs: EqR(**_keywords(settings, inputs), damping=settings["damping"]),
    importer.read,
    lambda model: trm_sizes(model) | {"damping": model.config.damping},
    arch.translate,
)
TRM = Family(
    EqR,
    lambda settings, inputs: EqR(**trm_keywords(settings, inputs)),
    lambda file: None,
    trm_sizes,
    arch.translate,
)
