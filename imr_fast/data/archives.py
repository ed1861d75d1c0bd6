# TEMPORARY
# ruff: noqa
from imr_fast.data.dataset import unlabelled
