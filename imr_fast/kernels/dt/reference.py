"""TEMPORARY."""

# ruff: noqa
# type: ignore
from imr_fast.kernels.dt.library import Kernels
