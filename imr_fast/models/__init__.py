"""The built-in families, by the names that checkpoints and `--model` use."""

from imr_fast.models import deep_thinking, eqr

FAMILIES = {"eqr": eqr.FAMILY, "dt": deep_thinking.FAMILY}
