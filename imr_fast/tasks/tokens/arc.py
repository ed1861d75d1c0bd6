# TEMPORARY
# ruff: noqa
from imr_fast.tasks.arc import Augmentation
