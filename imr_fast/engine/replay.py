"""TEMPORARY re-exports."""

# ruff: noqa
from imr_fast.engine.recompute import leaves_behind
