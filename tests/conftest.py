import types

import pytest
import torch

from imr_fast import cli, kernels, startup
from imr_fast.evaluation import loop
from imr_fast.kernels import autotune, graphs, select
from tests import recording
from tests.cuda.emulation import Builder, Emulated, stand_in


@pytest.fixture
def new_process(monkeypatch):
    """Call it to forget the warnings, the jobs and the kernels' results that are not on disk."""

    def forget():
        monkeypatch.setattr(kernels, "_warned", set())
        monkeypatch.setattr(select, "_reported", set())
        monkeypatch.setattr(autotune, "_records", {})
        monkeypatch.setattr(autotune, "_decided", {})
        monkeypatch.setattr(startup, "_earlier_job_seconds", 0.0)

    return forget


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, new_process):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IMR_FAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    new_process()


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def builder(tmp_path_factory):
    return Builder(tmp_path_factory.mktemp("emulator"))


@pytest.fixture
def emulate(builder, monkeypatch):
    """Call it to put the emulator in the CUDA module's place. It returns the device to use."""

    def arrange(sanitizer=None, fault=None):
        stand_in(monkeypatch, Emulated(builder, sanitizer, fault))
        return "cpu"

    return arrange


@pytest.fixture
def command(capsys):
    """Runs imr-fast, checks its exit status, and returns what it printed."""

    def run(*arguments, status=0):
        try:
            found = cli.main([str(argument) for argument in arguments])
        except SystemExit as exit:
            found = exit.code
        printed = capsys.readouterr()
        assert found == status, printed.out + printed.err
        return printed.err if status == 2 else printed.out

    return run


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def graphed(request, monkeypatch):
    """A device with graphs, real or recorded. `replays` counts them, and `off()` ends their use."""
    if request.param == "cpu":
        recording.stand_in(monkeypatch)
    kind = recording.Recording if request.param == "cpu" else torch.cuda.CUDAGraph
    replay, capture = kind.replay, graphs.capture
    found = types.SimpleNamespace(device=request.param, replays=0, captures=0)

    def count(name):
        setattr(found, name, getattr(found, name) + 1)

    def off():
        monkeypatch.setattr(graphs, "possible", lambda _: False)
        monkeypatch.setattr(loop, "runs_ahead", lambda _: False)

    monkeypatch.setattr(kind, "replay", lambda graph: count("replays") or replay(graph))
    monkeypatch.setattr(graphs, "capture", lambda *given: count("captures") or capture(*given))
    found.off = off
    return found
