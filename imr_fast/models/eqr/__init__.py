"""The equilibrium reasoner, and TRM, which has the same network."""

from collections.abc import Callable, Mapping
from typing import Any

from imr_fast.models.eqr import importer
from imr_fast.models.eqr.model import EqR
from imr_fast.models.family import Family

_SAME_NAMES = ("width", "layers", "mixing", "heads", "prefix", "low_updates", "damping", "noise")


def _build(settings: Mapping[str, Any], shape: tuple[int, ...], tokens: Callable[[], int]) -> EqR:
    return EqR(
        tokens=tokens(),
        cells=(*shape, 1)[0] if settings["mixing"] == "mixer" else None,
        channel_inner=settings["inner"],
        position_inner=settings["inner"],
        **{name: settings[name] for name in (*_SAME_NAMES, "rope_base", "inner_multiple")},
    )


def _sizes(model: EqR) -> dict[str, Any]:
    config = model.config
    sizes = {name: getattr(config, name) for name in _SAME_NAMES if name != "noise"}
    is_one = config.mixing == "attention" or config.channel_inner == config.position_inner
    sizes |= {
        "inner": config.channel_inner if is_one else None,
        "inner_multiple": config.inner_multiple,
    }
    return sizes | ({"rope_base": config.rope_base} if config.rope_base else {})


FAMILY = Family(EqR, _build, importer.read, _sizes)
