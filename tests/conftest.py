import pytest
import torch

from imr_fast import cli
from imr_fast.kernels import backends
from imr_fast.kernels.check import first_use


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IMR_FAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(backends, "_warned", set())
    monkeypatch.setattr(first_use, "_known", {})
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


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
