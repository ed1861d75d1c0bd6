"""TEMPORARY re-exports."""

# ruff: noqa
from imr_fast.core.model import *
