"""On a stand-in H100 the commands, with no options, run the fused 16-bit kernels."""

import json
import warnings
from pathlib import Path

import pytest
import torch

import imr_fast
from imr_fast.kernels import FallbackWarning, autotune, check, dt, eqr, registry, select
from imr_fast.reports import plots
from imr_fast.tasks.mazes import io as maze_files
from imr_fast.tasks.mazes import task as mazes
from tests.cuda.emulation import Builder, Emulated, stand_in
from tests.helpers import lively_dt, small_eqr
from tests.kernels.catalogue import H100

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
BRIEFLY = ("--depth", 2, "--device", "cpu")


@pytest.fixture
def ran(monkeypatch, interpreter, tmp_path):
    """The variants that were built for a rollout, each with the dtype that it got."""
    stand_in(monkeypatch, Emulated(Builder(tmp_path)))
    monkeypatch.setattr(registry, "gpu_of", lambda _: H100)
    monkeypatch.setattr(select, "obstacle", lambda *_: None)
    monkeypatch.setattr(plots, "accuracy_plots", lambda _: {})
    # Other tests judge the variants. Here all are right and equally fast.
    for name in ("check_here", "check_in_child"):
        monkeypatch.setattr(check, name, lambda *_: check.CheckResult(0.0))
    monkeypatch.setattr(select, "WORTH_CHECKING_SECONDS", 0)  # these jobs are tiny
    monkeypatch.setattr(autotune, "measure", lambda _, choices, __: dict.fromkeys(choices, [1] * 7))
    found, build_dt, loop_eqr = set(), dt.build, eqr.loop

    def note(plan, like):
        found.update((word.partition("/")[0], like.dtype) for word in str(plan).split()[1:])

    monkeypatch.setattr(dt, "build", lambda *a: note(a[0], a[2]) or build_dt(*a))
    monkeypatch.setattr(eqr, "loop", lambda *a: note(a[0], a[2][0]) or loop_eqr(*a))
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        yield found


def test_deep_thinking(ran, command):
    imr_fast.save(lively_dt(8), "model.safetensors")
    data = ("--data", "ood-mazes:9", "--limit", 1, "--out", "out", "--no-pictures")
    command("evaluate", "model.safetensors", *data, *BRIEFLY)
    assert ran == {("dt_loop=wgmma", torch.float16)}
    assert "float16" in json.dumps(json.loads(Path("out/report.json").read_text()))

    ran.clear()
    Path("maze.txt").write_text(maze_files.to_text(mazes.lattice_maze(9, True, "0")))
    command("solve", "model.safetensors", "maze.txt", *BRIEFLY)
    assert ran == {("dt_loop=wgmma", torch.float16)}


@pytest.mark.parametrize(
    ("mixing", "variants"),
    [
        ("mixer", ["mixing=interleaved", "swiglu=interleaved"]),
        ("attention", ["attention=unshifted", "post_attention=one_kernel"]),
    ],
)
def test_eqr(ran, command, mixing, variants):
    imr_fast.save(small_eqr(mixing, 16, low_updates=1), "model.safetensors")
    data = ("--data", "sudoku:size=4", "--limit", 1, "--out", "out", "--no-pictures")
    command("evaluate", "model.safetensors", *data, *BRIEFLY)
    assert ran == {(name, torch.float16) for name in variants}

    ran.clear()
    command("solve", "model.safetensors", "1.3..4.22.4..3.1", *BRIEFLY)
    assert ran == {(name, torch.float16) for name in variants}
