"""TEMPORARY."""

# ruff: noqa
# type: ignore
from imr_fast.kernels.eqr import loops as _target
from imr_fast.kernels.eqr.loops import FusedLoop, Replayed

_names = {"Replayed": "Replayed"}

import sys, types


class _Forward(types.ModuleType):
    def __getattribute__(self, name):
        return getattr(_target, _names[name]) if name in _names else super().__getattribute__(name)

    def __setattr__(self, name, value):
        setattr(_target, _names[name], value) if name in _names else super().__setattr__(
            name, value
        )


sys.modules[__name__].__class__ = _Forward
