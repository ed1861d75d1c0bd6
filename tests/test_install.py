"""The package as a user gets it, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import DT32, ROOT, TINY, flags, python


@pytest.fixture
def clone():
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    for name in ("csrc", "imr_fast"):
        shutil.copytree(ROOT / name, Path("clone", name), ignore=ignored)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, "clone")
    return Path("clone").resolve()


def pip(*arguments, **variables):
    command = [sys.executable, "-m", "pip", *map(str, arguments), "--no-deps"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def installed(*arguments):
    # -S leaves out the editable install's hook, which would lend the checkout's extension.
    path = os.pathsep.join(["site", *(entry for entry in sys.path if entry.endswith("-packages"))])
    return python("-S", *arguments, env=os.environ | {"PYTHONPATH": path})


def backend_of_an_evaluation():
    arguments = [
        "--data",
        "ood-mazes:9",
        "--limit",
        3,
        "--depth",
        30,
        "--out",
        "out",
        "--device",
        "cpu",
    ]
    installed("-m", "imr_fast.evaluate", DT32, *arguments, "--no-pictures")
    report = json.loads(Path("out/report.json").read_text())
    assert report["accuracy"]["mean"][-1] == 1
    return report["backend"]


def test_a_wheel_from_a_git_url(clone):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        subprocess.run(["git", *command], cwd=clone, check=True, capture_output=True)
    built = pip(
        "wheel",
        f"git+{clone.as_uri()}",
        "-w",
        "wheels",
        TORCH_CUDA_ARCH_LIST="7.5+PTX",
        CXXFLAGS="-O0",
    )
    assert built.returncode == 0, built.stderr
    assert pip("install", *Path("wheels").iterdir(), "--target", "site").returncode == 0
    installed("-m", "imr_fast.train", *flags(TINY), "--out", "run")
    assert Path("run/best.safetensors").exists() and backend_of_an_evaluation() == "native"
    has_cuda = installed("-c", "from imr_fast import _native; print(hasattr(_native, 'cuda'))")
    assert has_cuda.strip() == str(bool(shutil.which("nvcc")))


def test_with_a_broken_compiler_the_reference_backend_works(clone):
    done = pip("install", "-v", clone, "--target", "site", CXX="false")
    assert done.returncode == 0 and "native backend is left out" in done.stderr
    assert backend_of_an_evaluation() == "reference"
    assert "without a C++ compiler" in installed(
        "-c", "import imr_fast.cli.doctor as d; print(d.machine())"
    )


def test_a_compile_error_fails_the_install(clone):
    (clone / "csrc" / "arguments.h").write_text("#include <planted>\n")
    done = pip("install", clone, "--target", "site", IMR_FAST_CUDA="0")
    assert done.returncode != 0 and "planted" in done.stderr + done.stdout


def test_importing_loads_neither_triton_nor_the_compiler():
    loaded = python("-c", "import sys, imr_fast; print(*sys.modules)").split()
    assert "imr_fast.engine" in loaded and not {"triton", "torch._dynamo", "matplotlib"} & set(
        loaded
    )
