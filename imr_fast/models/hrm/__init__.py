"""The Hierarchical Reasoning Model."""

from collections.abc import Mapping
from typing import Any

from imr_fast.models import eqr
from imr_fast.models.family import Family, Inputs
from imr_fast.models.hrm import importer
from imr_fast.models.hrm.model import HRM


def _build(settings: Mapping[str, Any], inputs: Inputs) -> HRM:
    high_layers = settings["high_layers"] or settings["layers"]
    return HRM(**eqr.trm_keywords(settings, inputs), high_layers=high_layers)


FAMILY = Family(
    HRM,
    _build,
    importer.read,
    lambda model: eqr.trm_sizes(model) | {"high_layers": model._high_layers},
    eqr.arch.translate,
)
