import importlib.util

import numpy as np
import pytest
import torch


@pytest.fixture
def nan_in_fresh_buffers(monkeypatch):
    """So that a value which a kernel fails to write, or reads too early, shows."""

    def poisoned(allocate):
        def allocator(*arguments, **options):
            tensor = allocate(*arguments, **options)
            real = type(tensor) is torch.Tensor and tensor.is_floating_point()
            return tensor.fill_(torch.nan) if real else tensor

        return allocator

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty))
    monkeypatch.setattr(torch, "empty_like", poisoned(torch.empty_like))


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """It patches the whole language anew at every call of a helper. Once a launch is enough."""
    if not importlib.util.find_spec("triton"):
        return
    from triton.runtime import interpreter

    patch, start, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch(*arguments, **constants):
        patched.clear()
        try:
            return start(*arguments, **constants)
        finally:
            patched.clear()

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)


@pytest.fixture
def interpreter(monkeypatch):
    """Triton's interpreter holds bfloat16 as uint16, and would compute on those integers."""
    tl = pytest.importorskip("triton.language")
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def widen(value):
        if value.dtype.scalar != tl.bfloat16:
            return value
        return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(value):
        rounded = torch.tensor(value.data, dtype=torch.float32).bfloat16().view(torch.uint16)
        return TensorHandle(rounded.numpy(), tl.bfloat16)

    cast, dot, binary = (
        getattr(InterpreterBuilder, n) for n in ("cast_impl", "create_dot", "binary_op")
    )

    def cast_impl(self, value, to):
        if to.scalar == tl.bfloat16:
            return narrow(cast(self, widen(value), tl.float32))
        return cast(self, widen(value), to)

    def binary_op(self, a, b, operation):
        result = binary(self, widen(a), widen(b), operation)
        return (
            narrow(result)
            if a.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
            else result
        )

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast_impl)
    monkeypatch.setattr(InterpreterBuilder, "binary_op", binary_op)
    monkeypatch.setattr(
        InterpreterBuilder,
        "create_dot",
        lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest),
    )
