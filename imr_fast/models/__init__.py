"""The built-in families of models, and how a training run's settings give one its sizes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from imr_fast.models.base import Model
from imr_fast.models.deep_thinking import DeepThinking
from imr_fast.models.eqr import HRM, EqR

Settings = Mapping[str, Any]  # of a training run, by their flat names

# The sizes that have the same name as a setting and in a model's config.
_EQR_SIZES = ("width", "layers", "mixing", "heads", "prefix", "low_updates", "inner_multiple")
_DT_SIZES = ("width", "recall", "group_norm")


class Inputs(NamedTuple):
    """What a new model must take."""

    shape: tuple[int, ...]  # of one example
    tokens: Callable[[], int]  # the size of the vocabulary; finding it may read all of the data
    puzzles: int


class Family(NamedTuple):
    """One choice of `--model`.

    Attributes:
        model: The class of its models.
        build: Returns a new model for a run's settings and data.
        sizes: Returns a model's own values of the settings that `build` reads.
    """

    model: type[Model]
    build: Callable[[Settings, Inputs], Model]
    sizes: Callable[[Any], dict[str, Any]]


def _eqr_keywords(settings: Settings, inputs: Inputs) -> dict[str, Any]:
    keywords = {name: settings[name] for name in (*_EQR_SIZES, "noise", "rope_base")}
    keywords["tokens"] = inputs.tokens()
    keywords["channel_inner"] = settings["inner"]
    keywords["position_inner"] = settings["inner"]
    keywords["cells"] = None
    if settings["mixing"] == "mixer":
        keywords["cells"] = inputs.shape[0] if inputs.shape else 1
    return keywords


def _trm_keywords(settings: Settings, inputs: Inputs) -> dict[str, Any]:
    """Ask for no damping, a stored start, and an embedding for each of the data's puzzles."""
    keywords = _eqr_keywords(settings, inputs) | {"damping": 1.0, "stored_start": True}
    if inputs.puzzles > 1:
        keywords["puzzles"] = inputs.puzzles
        keywords["prefix"] = max(1, keywords["prefix"])
    return keywords


def _build_eqr(settings: Settings, inputs: Inputs) -> EqR:
    return EqR(**_eqr_keywords(settings, inputs), damping=settings["damping"])


def _build_trm(settings: Settings, inputs: Inputs) -> EqR:
    return EqR(**_trm_keywords(settings, inputs))


def _build_hrm(settings: Settings, inputs: Inputs) -> HRM:
    high_layers = settings["high_layers"] or settings["layers"]
    return HRM(**_trm_keywords(settings, inputs), high_layers=high_layers)


def _build_dt(settings: Settings, inputs: Inputs) -> DeepThinking:
    dimensions = 1 if len(inputs.shape) == 2 else 2
    return DeepThinking(**{name: settings[name] for name in _DT_SIZES}, dimensions=dimensions)


def _trm_sizes(model: EqR) -> dict[str, Any]:
    config = model.config
    sizes = {name: getattr(config, name) for name in _EQR_SIZES}
    has_one_inner = config.mixing == "attention" or config.channel_inner == config.position_inner
    sizes["inner"] = config.channel_inner if has_one_inner else None
    if config.rope_base:
        sizes["rope_base"] = config.rope_base
    return sizes


def _eqr_sizes(model: EqR) -> dict[str, Any]:
    return _trm_sizes(model) | {"damping": model.config.damping}


def _hrm_sizes(model: HRM) -> dict[str, Any]:
    return _trm_sizes(model) | {"high_layers": model.high_layers}


def _dt_sizes(model: DeepThinking) -> dict[str, Any]:
    return {name: getattr(model.config, name) for name in _DT_SIZES}


# A model's kind is the first that fits it, so a TRM is stored as the EqR that it is.
FAMILIES = {
    "hrm": Family(HRM, _build_hrm, _hrm_sizes),
    "eqr": Family(EqR, _build_eqr, _eqr_sizes),
    "trm": Family(EqR, _build_trm, _trm_sizes),
    "dt": Family(DeepThinking, _build_dt, _dt_sizes),
}


def kind_of(model: object) -> str | None:
    """Return the name of the model's family, or None if it is of none of these."""
    for kind, family in FAMILIES.items():
        if isinstance(model, family.model):
            return kind
    return None
