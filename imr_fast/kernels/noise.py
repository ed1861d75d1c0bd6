"""TEMPORARY."""

# ruff: noqa
# type: ignore
from imr_fast.kernels.common import normal, truncate
