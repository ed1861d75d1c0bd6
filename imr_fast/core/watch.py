"""TEMPORARY re-exports."""

# ruff: noqa
from imr_fast.core.loop import Measure, StateDistances

Watch = StateDistances
