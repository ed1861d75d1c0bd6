import pytest

from tests.cuda.emulation import Builder, Emulated, stand_in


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
