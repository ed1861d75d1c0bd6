"""TEMPORARY re-exports."""

# ruff: noqa
from imr_fast.engine.lyapunov import Tangents, lyapunov
