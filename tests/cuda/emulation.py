"""Runs the sources of csrc/cuda on the CPU, in place of the extension's CUDA module."""

import contextlib
import functools
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves

from imr_fast.kernels import native
from tests.helpers import ROOT

HERE = Path(__file__).parent


class Fault(NamedTuple):
    file: str  # in csrc/cuda
    right: str
    wrong: str


class Builder:
    """Compiles each program once, in `folder`. A sanitizer is "address", "thread" or None."""

    def __init__(self, folder):
        self._folder = folder
        self.program = functools.cache(self._program)
        self._runtime = functools.cache(self._compile_runtime)

    def _compile(self, sanitizer, *arguments, sources=ROOT / "csrc"):
        out = Path(tempfile.mkdtemp(dir=self._folder), "built")
        options = ["-std=c++17", "-fno-strict-aliasing", "-pthread", f"-I{sources}"]
        if sanitizer:
            options += [f"-fsanitize={sanitizer}", "-fno-builtin"]
        subprocess.run(["g++", *options, *arguments, "-o", out], check=True)
        return out

    def _compile_runtime(self, sanitizer):
        return self._compile(sanitizer, "-O2", "-c", HERE / "hopper_emulator.cpp")

    def _program(self, hopper, sanitizer, fault):
        sources = ROOT / "csrc"
        if fault:
            sources = shutil.copytree(sources, Path(tempfile.mkdtemp(dir=self._folder), "csrc"))
            file = sources / "cuda" / fault.file
            assert file.read_text().count(fault.right) == 1
            file.write_text(file.read_text().replace(fault.right, fault.wrong))
        # Hopper's arithmetic is in its runtime, so its many kernels need no optimising.
        parts = ["-O1", HERE / "main.cpp"]
        if hopper:
            parts = ["-O0", HERE / "hopper_main.cpp", self._runtime(sanitizer)]
        return self._compile(sanitizer, *parts, sources=sources)


class Emulated:
    """Takes the place of the extension's CUDA module, and as `.hopper` of its submodule."""

    def __init__(self, builder, sanitizer=None, fault=None, *, is_hopper=False):
        self._program = functools.partial(builder.program, is_hopper, sanitizer, fault)
        self._real = getattr(native.extension(), "cuda", None)
        if is_hopper:
            self._real = getattr(self._real, "hopper", None)
        else:
            self.hopper = Emulated(builder, sanitizer, fault, is_hopper=True)
        self.conv = functools.partial(self._call, "conv")
        self.run_dt = functools.partial(self._call, "run_dt")

    def check_device(self, index):
        pass

    def _call(self, name, *arguments):
        if self._real and not torch.cuda.is_available():
            # The real binding must take the same arguments, and get as far as the driver.
            with pytest.raises(RuntimeError, match=r"driver|CUDA"):
                getattr(self._real, name)(*arguments)
        with tempfile.TemporaryDirectory() as folder:
            words, tensors = [], {}
            for index, value in enumerate(tree_leaves([tuple(arguments[0]), *arguments[1:]])):
                if torch.is_tensor(value):
                    file = Path(folder, str(index))
                    tensors[file] = value.view(-1).view(torch.uint8).numpy()
                    tensors[file].tofile(file)
                    words.append(file)
                else:
                    words.append("-" if value is None else str(int(value)))
            # ThreadSanitizer cannot live with the widest address randomisation.
            command = ["setarch", platform.machine(), "-R", self._program(), name, *words]
            done = subprocess.run(command, capture_output=True, text=True, timeout=600)
            if done.returncode:
                raise RuntimeError(done.stderr[:3000])
            for file, data in tensors.items():
                data.data[:] = file.read_bytes()


def stand_in(monkeypatch, module):
    """Lets CudaKernels and HopperKernels run on CPU tensors, through an `Emulated` module."""
    monkeypatch.setattr(native, "cuda_build", lambda: module)
    monkeypatch.setattr(
        native,
        "cuda_place",
        lambda like: contextlib.nullcontext((0, 0, like.dtype == torch.bfloat16)),
    )
