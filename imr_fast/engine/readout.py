"""TEMPORARY re-exports."""

# ruff: noqa
import types


def Readout(burn_in: int = 0) -> object:
    return types.SimpleNamespace(burn_in=burn_in)
