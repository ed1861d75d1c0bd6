"""TEMPORARY re-exports."""

# ruff: noqa
from imr_fast.core.tensors import *

wide = accumulate_dtype
