# TEMPORARY
# ruff: noqa
from imr_fast.data.readers import write_array
