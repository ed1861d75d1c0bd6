"""Claiming an output folder, and reading YAML."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import imr_fast
from imr_fast.errors import InputError
from imr_fast.files import claimed, parse_yaml
from tests.helpers import FIXTURES, TINY

pytestmark = pytest.mark.filterwarnings("ignore:flock")


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def no_flock(request, monkeypatch):
    def refuse(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr("fcntl.flock", refuse)


def test_a_file_system_without_flock_runs_and_resumes(no_flock):
    imr_fast.run_training(TINY | {"out": "run", "steps": 1})
    assert imr_fast.run_training({"out": "run", "resume": True, "steps": 2}).step == 2
    assert not list(Path("run").glob(".*"))


def test_without_flock_a_folder_still_has_one_writer(no_flock):
    with claimed(Path("run")):
        for _ in range(2):
            with pytest.raises(InputError, match="in use"), claimed(Path("run")):
                pass
    assert not Path("run").exists()


def test_a_key_that_stands_twice_in_upstreams_config_is_refused():
    shutil.copytree(FIXTURES / "checkpoints" / "hrm", "run")
    config = Path("run/all_config.yaml")
    config.write_text(config.read_text().replace("arch:\n", "arch:\n  L_cycles: 9\n"))
    with pytest.raises(InputError, match="L_cycles is set twice"):
        imr_fast.load("run/step_1")


def test_yaml_numbers_with_an_exponent_are_numbers():
    found = parse_yaml("{a: 1e-4, b: -2.E3, c: .5e1, d: '1e-4', e: 1e-4x, f: e5}", "text")
    assert found == {"a": 1e-4, "b": -2000, "c": 5, "d": "1e-4", "e": "1e-4x", "f": "e5"}
