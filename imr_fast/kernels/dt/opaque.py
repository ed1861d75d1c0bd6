"""TEMPORARY."""

# ruff: noqa
# type: ignore
from imr_fast.kernels.dt.ops import OpaqueLoop
