"""TEMPORARY re-exports."""

# ruff: noqa
from imr_fast.core.tensors import finite_logits, finite_rows
from imr_fast.engine.rollout import Output

sound_rows = finite_logits
