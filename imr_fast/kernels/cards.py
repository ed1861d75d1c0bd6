"""TEMPORARY."""

# ruff: noqa
# type: ignore
from imr_fast.kernels import registry as _target
from imr_fast.kernels.registry import Gpu as Card, gpu_of as card_of, uses_tf32

_names = {"card_of": "gpu_of"}

import sys, types


class _Forward(types.ModuleType):
    def __getattribute__(self, name):
        return getattr(_target, _names[name]) if name in _names else super().__getattribute__(name)

    def __setattr__(self, name, value):
        setattr(_target, _names[name], value) if name in _names else super().__setattr__(
            name, value
        )


sys.modules[__name__].__class__ = _Forward
