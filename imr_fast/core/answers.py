"""TEMPORARY re-exports."""

# ruff: noqa
from imr_fast.core.task import LabelledBatch

Answers = LabelledBatch
