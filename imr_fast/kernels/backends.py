"""TEMPORARY."""

# ruff: noqa
# type: ignore
from imr_fast.kernels import FallbackWarning, warn_once, select as _target
from imr_fast.kernels.registry import KernelPlan
from imr_fast.kernels.select import (
    BACKENDS,
    ON_CPU,
    choose_one,
    candidates,
    obstacle,
    _triton_failure,
)

_names = {n: n for n in ("choose_one", "candidates", "obstacle", "_triton_failure")}


def choose(family, backend, x, sizes=()):
    if isinstance(backend, str) and " " in backend:
        backend = KernelPlan.parse(backend)
    return str(_target.choose(family, backend, x, sizes))


import sys, types


class _Forward(types.ModuleType):
    def __getattribute__(self, name):
        return getattr(_target, _names[name]) if name in _names else super().__getattribute__(name)

    def __setattr__(self, name, value):
        setattr(_target, _names[name], value) if name in _names else super().__setattr__(
            name, value
        )


sys.modules[__name__].__class__ = _Forward
