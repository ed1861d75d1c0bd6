"""TEMPORARY re-exports."""

# ruff: noqa
from imr_fast.core.noise import reseed, seeded, stream_marks

marks = stream_marks
