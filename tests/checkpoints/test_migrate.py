"""What releases 1 and 2 stored."""

import json

import pytest
import torch
from torch import nn

import imr_fast
from imr_fast import migrate
from imr_fast.core.model import newly_owned_keys, provenance_of
from tests.helpers import DT32, FIXTURES

RELEASE_1 = FIXTURES / "format-1"


def test_a_model_is_recognised_by_the_hash_that_release_1_gave_it():
    for source, stored in (
        (RELEASE_1, RELEASE_1 / "eval" / "report.json"),
        (DT32, FIXTURES / "progress-format-1.json"),
    ):
        model = imr_fast.load(source, config={"group_norm": False} if source == DT32 else None)
        assert migrate.earlier_model_hash(model) == json.loads(stored.read_text())["model_sha256"]


def closing_over_a_tensor():
    layer = nn.Linear(4, 4)
    features = torch.linspace(-1, 1, 16).view(4, 4)

    def step(s, x):
        return torch.tanh(layer(s) + x @ features)

    return imr_fast.ImR(step, nn.Linear(4, 3), start=torch.zeros_like, depth=3, grad_steps=2)


def test_release_2s_file_of_a_module_that_now_owns_more():
    path = FIXTURES / "checkpoints" / "own-module-release-2.safetensors"
    with pytest.warns(UserWarning, match="did not store step_features"):
        model = imr_fast.load(path, model=closing_over_a_tensor())
    # Release 2 gave these logits, and this hash in the run's report.
    logits = model(torch.ones(1, 4)).mean_logits[0].tolist()
    assert logits == pytest.approx([-0.078473, -0.490357, 0.089896], abs=1e-5)
    assert migrate.earlier_model_hash(model, newly_owned_keys(model)).startswith("a3d07000bf5c6618")
    assert provenance_of(model).readout == "last"
    assert "step_features" in provenance_of(model).assumptions[0]


@pytest.mark.parametrize(
    ("kind", "backend", "settings", "expected"),
    [
        ("eqr", "triton", {}, {"dtype": "bfloat16", "burn_in": 5}),
        ("eqr", "native", {"readout": "last"}, {"dtype": "float32", "readout": "last"}),
        ("eqr", "triton", {"precision": "float32"}, {"dtype": "float32"}),
        ("dt", "native", {"device": "cuda:1"}, {"dtype": "bfloat16"}),
        ("dt", "reference", {"preset": "dt-finetune"}, {"dtype": None, "burn_in": 0}),
        ("dt", "cudnn", {"method": "finetune"}, {"dtype": None}),
        ("module", "triton", {}, {"dtype": None}),
    ],
)
def test_an_older_runs_settings_tell_its_provenance(kind, backend, settings, expected):
    usual = {"precision": "auto", "device": "auto", "burn_in": 5, "block_lr_scale": 0.1}
    run = {"backend": backend, "settings": usual | settings}
    header = migrate.upgrade_checkpoint({"format": 1, "kind": kind, "run": run})
    assert expected.items() <= header["provenance"].items()
    assert header["run"]["settings"]["block_lr_scale"] == (1 if kind == "eqr" else 0.1)
