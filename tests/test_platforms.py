"""torchrun, other people's GPUs and compilers, as far as a CPU can stand in for them."""

import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import imr_fast
from imr_fast import cli, distributed
from imr_fast.kernels import autotune, registry, select
from imr_fast.training.trainer import Trainer
from tests.helpers import ROOT, TINY, gloo_threads, python, small_eqr

EVALUATION = {"data": TINY["data"], "limit": 5, "depth": 2}


def under_torchrun():
    """One job for all of it, since each start takes seconds."""
    torch.manual_seed(0)
    rank, model = int(os.environ["RANK"]), small_eqr(cells=16)
    assert imr_fast.run_evaluation(model, **EVALUATION)["examples_per_process"] == [3, 2]
    with pytest.raises(ValueError, match="differ in their model_sha256"):
        imr_fast.run_evaluation(small_eqr(cells=16, width=8 + 8 * rank), **EVALUATION)
    for out in ("first", "second"):
        assert imr_fast.run_training(TINY, out=out).step == 4

    update = Trainer.train_step

    def signalled(trainer):
        if (rank, trainer.step + 1) == (1, 6):
            os.kill(os.getpid(), 15)
        return update(trainer)

    with mock.patch.object(Trainer, "train_step", signalled), pytest.raises(KeyboardInterrupt):
        imr_fast.run_training(resume=True, out="first", steps=20, log_every=10)
    assert imr_fast.run_training(resume=True, out="first", steps=6).step == 6
    assert cli.main(["train", "--resume", "--out", "second", "--steps", "5"]) == 0


def test_under_torchrun():
    printed = python(__file__, processes=2, stderr=-2, stdout=-1, capture_output=False)
    assert printed.count("training: ") == printed.count("Run: second") == 1


@pytest.fixture
def launched(monkeypatch):
    """As the second of two processes, with torch.distributed and CUDA as mocks."""
    for name, value in {"LOCAL_RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    group = mock.Mock(is_initialized=lambda: group.init_process_group.called)
    monkeypatch.setattr(distributed, "dist", group)
    monkeypatch.setattr(torch.cuda, "set_device", group.set_device)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("atexit.register", group.at_exit)
    for name in ("_is_ours", "_failed"):
        monkeypatch.setattr(distributed, name, False, raising=False)
    monkeypatch.delattr(sys, "last_value", raising=False)
    return group


def test_a_process_that_fails_waits_for_no_other(launched):
    with pytest.raises(ZeroDivisionError), distributed.joined(torch.device("cpu")):
        raise ZeroDivisionError
    assert not launched.destroy_process_group.called
    launched.at_exit.call_args[0][0]()
    assert not launched.destroy_process_group.called and distributed.has_failed()


def test_each_process_trains_on_its_own_card(launched, monkeypatch):
    monkeypatch.setattr("imr_fast.training.run.working_device", torch.device)
    prepare = mock.Mock(side_effect=ZeroDivisionError)
    monkeypatch.setattr("imr_fast.training.run.prepare", prepare)
    monkeypatch.setattr(distributed, "on_first", lambda action: action())
    with pytest.raises(ZeroDivisionError):
        imr_fast.run_training(TINY, device="cuda:0")
    assert prepare.call_args.args[1] == torch.device("cuda", 1)


def test_a_device_without_float64(monkeypatch):
    class Narrow(TorchDispatchMode):
        """The host's own tensors may be float64, until they are sent."""

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            frames, frame = [], sys._getframe()
            while frame := frame.f_back:
                frames.append(frame.f_code.co_name)
            if not {"upload", "_bytes"} & set(frames):
                assert all(getattr(t, "dtype", 0) != torch.float64 for t in tree_leaves(out)), func
            return out

    monkeypatch.setattr("imr_fast.core.tensors.has_float64", lambda _: False)
    with Narrow():
        run = imr_fast.run_training(TINY, loss="stablemax", backend="reference", steps=1)
        options = {"early_stop": True, "window": 2, "depth": 9, "backend": "reference"}
        imr_fast.run_evaluation(run.model, **EVALUATION | options)
        imr_fast.run_evaluation(
            imr_fast.load("dt-maze-small"), "dt-mazes:size=3", limit=1, **options
        )


def test_an_amd_card(monkeypatch):
    launch = pytest.importorskip("imr_fast.kernels.triton_utils")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "MI250")
    assert launch.precision(torch.bfloat16) == "ieee"
    assert registry.gpu_of(torch.device("cuda")).capability != 90


def test_a_cudnn_that_cannot_tell_its_version(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "version", mock.Mock(side_effect=RuntimeError))
    assert autotune.software_hash.__wrapped__()


def test_triton_without_a_c_compiler(monkeypatch):
    runtime = pytest.importorskip("triton.runtime")
    failing = mock.Mock(side_effect=RuntimeError("Failed to find C compiler"))
    monkeypatch.setattr(runtime, "driver", mock.Mock(active=mock.Mock(get_current_target=failing)))
    monkeypatch.setattr(select, "_triton_failure", select._triton_failure.__wrapped__)
    assert "C compiler" in select.obstacle("eqr", "triton", torch.device("cuda"), torch.float16)


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("7.5+PTX", ["compute_80"]),
        ("Turing;Ampere+Tegra Hopper", ["compute_80", "sm_87", "sm_90", "compute_90"]),
        ("native", ["sm_89", "compute_89"]),
        ("7.0;8.6,12.0", ["sm_86", "compute_90"]),
        ("All", ["sm_80", "sm_90", "compute_90"]),
    ],
)
def test_the_list_of_architectures(monkeypatch, listed, expected):
    programs = {
        "nvcc": "compute_75 compute_80 compute_86 compute_87 compute_89 compute_90",
        "nvidia-smi": "8.9",
    }
    for name, text in programs.items():
        Path(name).write_text(f"#!/bin/sh\necho {text}")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    with mock.patch("setuptools.setup"):
        build = runpy.run_path(str(ROOT / "setup.py"))
    assert [flag.rpartition("=")[2] for flag in build["cuda_targets"]("nvcc")] == expected
    assert build["find_nvcc"]() is None or os.environ.get("CUDA_HOME")  # this one compiles nothing


if __name__ == "__main__":
    under_torchrun()
    distributed._leave()
    assert not dist.is_initialized() and not gloo_threads()
