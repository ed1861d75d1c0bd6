"""TEMPORARY re-exports."""

# ruff: noqa
from imr_fast.core.tensors import *

tensors, flatten, select, join, to = tensors_in, flatten_tree, select_rows, join_rows, to_device
