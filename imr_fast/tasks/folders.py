# TEMPORARY
# ruff: noqa
from imr_fast.tasks.sources import files_of
