"""The built-in families of models, and how a training run's settings give one its sizes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from imr_fast.models.base import Model
from imr_fast.models.deep_thinking import DeepThinking
from imr_fast.models.eqr import HRM, EqR

Settings = Mapping[str, Any]  # of a training run, by their flat names


class Inputs(NamedTuple):
    """What a new model must take."""

    shape: tuple[int, ...]  # of one example
    tokens: Callable[[], int]  # the size of the vocabulary; finding it may read all of the data
    puzzles: int


class Family(NamedTuple):
    """One choice of `--model`.

    Attributes:
        model: The class of its models.
        named: The sizes that have the same name as a setting and in the model's config.
        derive: Returns the constructor's other keywords, for a run's settings and data.
    """

    model: type[Model]
    named: tuple[str, ...]
    derive: Callable[[Settings, Inputs], dict[str, Any]]

    def build(self, settings: Settings, inputs: Inputs) -> Model:
        """Return a new model for a run's settings and data."""
        keywords = {name: settings[name] for name in self.named}
        return self.model(**keywords | self.derive(settings, inputs))

    def sizes(self, model: Any) -> dict[str, Any]:
        """Return a model's own values of the settings that `build` reads."""
        config = vars(model.config)
        sizes = {name: config[name] for name in self.named if config[name] is not None}
        if isinstance(model, EqR):
            inner = config["channel_inner"]
            has_one_inner = config["mixing"] == "attention" or inner == config["position_inner"]
            sizes["inner"] = inner if has_one_inner else None
        return sizes


def _eqr(settings: Settings, inputs: Inputs) -> dict[str, Any]:
    cells = inputs.shape[0] if inputs.shape else 1
    return {
        "tokens": inputs.tokens(),
        "cells": cells if settings["mixing"] == "mixer" else None,
        "channel_inner": settings["inner"],
        "position_inner": settings["inner"],
        "noise": settings["noise"],
    }


def _trm(settings: Settings, inputs: Inputs) -> dict[str, Any]:
    """Ask for no damping, a stored start, and an embedding for each of the data's puzzles."""
    keywords = _eqr(settings, inputs) | {"damping": 1.0, "stored_start": True}
    if inputs.puzzles > 1:
        keywords |= {"puzzles": inputs.puzzles, "prefix": max(1, settings["prefix"])}
    return keywords


def _hrm(settings: Settings, inputs: Inputs) -> dict[str, Any]:
    return _trm(settings, inputs) | {"high_layers": settings["high_layers"] or settings["layers"]}


def _dt(settings: Settings, inputs: Inputs) -> dict[str, Any]:
    return {"dimensions": 1 if len(inputs.shape) == 2 else 2}


_SIZES = ("width", "layers", "mixing", "heads", "rope_base", "prefix", "low_updates")
# A model's kind is the first that fits it, so a TRM is stored as the EqR that it is.
FAMILIES = {
    "hrm": Family(HRM, (*_SIZES, "inner_multiple", "high_layers"), _hrm),
    "eqr": Family(EqR, (*_SIZES, "inner_multiple", "damping"), _eqr),
    "trm": Family(EqR, (*_SIZES, "inner_multiple"), _trm),
    "dt": Family(DeepThinking, ("width", "recall", "group_norm"), _dt),
}


def kind_of(model: object) -> str | None:
    """Return the name of the model's family, or None if it is of none of these."""
    return next((kind for kind, each in FAMILIES.items() if isinstance(model, each.model)), None)
