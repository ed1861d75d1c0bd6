"""The built-in families, by the names that checkpoints and `--model` use."""

from imr_fast.models import deep_thinking, eqr, hrm

# The first that fits a model or a file is its family. A TRM is stored as the EqR that it is.
FAMILIES = {"hrm": hrm.FAMILY, "eqr": eqr.FAMILY, "trm": eqr.TRM, "dt": deep_thinking.FAMILY}


def kind_of(model: object) -> str | None:
    """None for another's model."""
    return next((k for k, family in FAMILIES.items() if isinstance(model, family.model)), None)
