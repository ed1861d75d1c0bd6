import contextlib
import json
import random
import shutil
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

import imr_fast
from imr_fast.checkpoints.load import adam_moments
from imr_fast.errors import InputError
from tests.helpers import DT32, FIXTURES, lively_dt, small_eqr

UPSTREAM = FIXTURES / "checkpoints"


@pytest.mark.parametrize(
    "build", [small_eqr, lambda: lively_dt(5), lambda: imr_fast.load(UPSTREAM / "trm" / "step_100")]
)
def test_save_then_load(build):
    model = build()
    imr_fast.save(model, "new/model.any")
    loaded = imr_fast.load("new/model.any", dtype=torch.bfloat16)
    assert (loaded.config, loaded.dtype) == (model.config, torch.bfloat16)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung").resolve(),)


def test_nothing_in_a_file_is_run():
    torch.save({**torch.load(DT32), "extra": Trap()}, "trap.pth")
    assert imr_fast.load("trap.pth").config.width == 32
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: net.pop("module.head.2.weight"), "head.2.weight is missing"),
        (lambda net: net.update({"module.head.0.bias": torch.zeros(32)}), "does not belong"),
        (lambda net: net.update({"module.head.4.weight": torch.zeros(3, 8, 3, 3)}), "has shape"),
        (lambda net: net["module.head.4.weight"].fill_(torch.nan), "non-finite"),
        (lambda net: net.update({"module.head.4.weight": "text"}), "not a tensor"),
        (
            lambda net: net.update({"module.projection.0.weight": torch.zeros(60_000, 1, 1, 1)}),
            "has shape",
        ),
        (
            lambda net: net.update({"module.head.4.weight": torch.zeros(1).expand(2**20, 2**20)}),
            "not a tensor",
        ),
    ],
)
def test_loading_is_strict(change, message):
    content = torch.load(DT32)
    change(content["net"])
    torch.save(content, "changed.pth")
    with pytest.raises(InputError, match=f"changed.pth: .*{message}"):
        imr_fast.load("changed.pth")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "web page"),
        (b"some notes", "not a checkpoint"),
        (DT32.read_bytes()[:50_000], "damaged or incomplete"),
        (safetensors.torch.save({"a": torch.zeros(1)}), "did not write it"),
    ],
    ids=range(6),
)
def test_files_that_are_no_checkpoint(content, message):
    Path("model.pth").write_bytes(content)
    with pytest.raises(InputError, match=f"model.pth: .*{message}"):
        imr_fast.load("model.pth")


@pytest.mark.parametrize("ours", [False, True])
def test_one_changed_bit_in_the_weights_is_noticed(ours):
    imr_fast.save(imr_fast.load(DT32), "model") if ours else shutil.copy(DT32, "model")
    data = bytearray(Path("model").read_bytes())
    data[100_000] ^= 1
    Path("model").write_bytes(data)
    with pytest.raises(InputError, match="damaged"):
        imr_fast.load("model")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "upgrade"),
        ({"config": {"width": 10**9}}, "width"),
        ({"config": {"x": 1}}, "damaged"),
    ],
)
def test_headers_are_checked(change, message):
    imr_fast.save(lively_dt(4), "model")
    with safetensors.safe_open("model", "pt") as file:
        header = json.loads(file.metadata()["imr_fast"]) | change
    del header["header_crc32"]  # as in release 1's files
    safetensors.torch.save_file(
        safetensors.torch.load_file("model"), "other", {"imr_fast": json.dumps(header)}
    )
    with pytest.raises(InputError, match=message):
        imr_fast.load("other")


def test_trm_needs_its_settings():
    shutil.copy(UPSTREAM / "trm" / "step_100", "step_100")
    with pytest.raises(InputError, match=r"all_config\.yaml"):
        imr_fast.load("step_100")


def test_hub_addresses(monkeypatch):
    asked = []

    def download(repo, file, repo_type):
        asked.append((repo, file, repo_type))
        return UPSTREAM / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: [])
    assert imr_fast.load("hf://owner/repo/trm/step_100").config.stored_start
    assert asked == [
        ("owner/repo", f"trm/{name}", "model") for name in ("step_100", "all_config.yaml")
    ]
    with pytest.raises(InputError, match="hf://owner/repo/file"):
        imr_fast.load("hf://owner")


@pytest.mark.parametrize("groups", [1, 2])
def test_the_heads_adam_state_is_found(groups):
    content = torch.load(DT32)
    states = content["optimizer"]["state"]
    expected = states[3]["exp_avg"]
    if groups == 1:
        content["optimizer"] = {
            "state": {i + 5: states[i] for i in (1, 2, 3)},
            "param_groups": [{}],
        }
    torch.save(content, "dt.pth")
    assert torch.equal(adam_moments("dt.pth")["head.2.weight/exp_avg"], expected)


@pytest.mark.parametrize("file", ["eqr-trainer.pth", "eqr-omegaconf.pth", "ours"])
def test_fuzzed_files_load_or_are_refused(file):
    rng, refused = random.Random(0), 0

    def mutated(data, span):
        data = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(span)] = rng.randrange(256)
        return bytes(data)

    imr_fast.save(small_eqr(), "ours")
    for _ in range(100):
        if file == "ours":
            Path("fuzzed").write_bytes(mutated(Path("ours").read_bytes(), 1400))
        else:  # repacked, so that the archive's checksums do not catch the change first
            with zipfile.ZipFile(UPSTREAM / file) as old, zipfile.ZipFile("fuzzed", "w") as new:
                for name in old.namelist():
                    data = old.read(name)
                    new.writestr(
                        name, mutated(data, min(len(data), 6000)) if name.endswith(".pkl") else data
                    )
        refused += 1
        with contextlib.suppress(InputError):
            imr_fast.load("fuzzed")
            refused -= 1
    assert refused > 30
