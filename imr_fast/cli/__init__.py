"""The commands, which alone parse arguments and print."""

from imr_fast.cli.commands import main

__all__ = ["main"]
