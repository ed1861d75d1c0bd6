"""Fused kernels for the built-in models, and the choice among them.

`registry` defines operations and their variants, `select` picks one variant for each operation,
and `autotune` and `check` test them on a GPU first. The kernels are in `eqr`, `dt` and `common`.
"""

import warnings

_warned: set[str] = set()


class FallbackWarning(UserWarning):
    """A fast path could not be used, so a slower one gives the same results."""


def warn_once(message: str) -> None:
    """Give a FallbackWarning, unless this process has given the same one before."""
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=2)
