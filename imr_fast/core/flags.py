"""TEMPORARY re-exports."""

# ruff: noqa
from imr_fast.core.loop import *

of = flags_of
