# TEMPORARY
# ruff: noqa
from imr_fast.tasks.mazes.io import to_text
