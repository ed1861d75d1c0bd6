"""TEMPORARY re-exports."""

# ruff: noqa
Plan = dict
