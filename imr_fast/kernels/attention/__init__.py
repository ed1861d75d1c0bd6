"""TEMPORARY."""
# ruff: noqa
# type: ignore
