# TEMPORARY
# ruff: noqa
from imr_fast.data.readers import from_memory
