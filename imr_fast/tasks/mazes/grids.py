# TEMPORARY
# ruff: noqa
from imr_fast.tasks.mazes.task import *
