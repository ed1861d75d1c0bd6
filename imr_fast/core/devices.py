"""TEMPORARY re-exports."""

# ruff: noqa
from imr_fast.core.tensors import *
from imr_fast.core.torch_compat import is_exporting, is_transformed

precise, unread, mark = metric_dtype, no_host_sync, record_event
