"""Huginn and the retrofitted Llamas: their equations, and reading their files."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch

import imr_fast
from imr_fast.core.noise import Noise
from imr_fast.errors import InputError
from tests.language.small import FIXTURES, TRAINED_TO_LOOP, copy_of, language_model


def upstream(kind):
    with np.load(FIXTURES / kind / "expected.npz") as file:
        return [torch.from_numpy(file[name]) for name in ("x", "start", "logits")]


def rewrite_weights(folder, change):
    path = folder / "model.safetensors"
    weights = change(safetensors.torch.load(path.read_bytes()))
    safetensors.torch.save_file(weights, path)


@pytest.mark.parametrize("kind", TRAINED_TO_LOOP)
def test_the_logits_and_their_mean_are_upstreams(kind):
    x, start, logits = upstream(kind)
    model = language_model(kind)
    for depth in range(1, 6):
        out = model(x, state=start, depth=depth)
        torch.testing.assert_close(out.last_logits, logits[depth - 1], rtol=0, atol=1e-5)
        torch.testing.assert_close(out.mean_logits, logits[:depth].mean(0), rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", TRAINED_TO_LOOP)
def test_sixteen_bits_stay_near_and_round_no_weight_of_a_loaded_model(kind):
    x, start, logits = upstream(kind)
    stored = imr_fast.load(FIXTURES / kind, dtype=torch.bfloat16)
    assert stored.wte.weight.dtype == torch.bfloat16
    cast = language_model(kind).compute_in(torch.bfloat16)
    for model in (stored, cast):
        assert model.dtype == torch.bfloat16
        error = (model(x, state=start, depth=2).last_logits - logits[1]).abs().max()
        assert 1e-4 < error < 0.05 * logits.abs().max()
    exact = cast.compute_in(torch.float32)(x, state=start, depth=2).last_logits
    torch.testing.assert_close(exact, logits[1], rtol=0, atol=1e-5)


def test_the_start_is_a_normal_that_is_cut_at_three_deviations():
    model = language_model("huginn")
    x = torch.zeros(64, 64, dtype=torch.int64)
    start = model.bind(x, Noise(0.0), "reference").start(None)
    start = start / (0.11180339887498948 * 5.656854249492381)
    assert 2.98 < start.abs().max() <= 3
    assert start.std().item() == pytest.approx(0.9866, abs=0.005)


def test_the_usual_depth_is_that_of_the_config():
    x, start, _ = upstream("huginn")
    model = language_model("huginn")
    assert torch.equal(model(x, state=start).state, model(x, state=start, depth=6).state)


def test_a_tied_head_changes_without_the_embedding_or_the_file():
    folder = copy_of("huginn")
    model = imr_fast.load(folder)
    embedding = model.wte.weight.clone()
    assert torch.equal(model.lm_head.weight, embedding)
    with torch.no_grad():
        model.lm_head.weight.add_(1)
    assert torch.equal(model.wte.weight, embedding)
    assert torch.equal(imr_fast.load(folder).lm_head.weight, embedding)


def test_the_folders_own_code_is_never_run():
    folder = copy_of("huginn")
    for name in ("raven_config_minimal.py", "raven_modeling_minimal.py"):
        (folder / name).write_text("open('ran', 'w')")
    imr_fast.load(folder)
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["some-lab/huginn-0125", "hf://some-lab/Llama-3.2-loop"])
def test_a_name_on_the_hub_fetches_no_code(name, monkeypatch):
    asked = []

    def snapshot_download(repo, allow_patterns):
        asked.extend(allow_patterns)
        assert repo == name.removeprefix("hf://")
        return FIXTURES / "huginn"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert imr_fast.load(name).title == "Huginn"
    assert all(pattern.endswith((".json", ".safetensors")) for pattern in asked)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"auto_map": {"AutoModel": "raven_modeling_minimal_olmo.Raven"}}, "retrofitted OLMo"),
        ({"injection_type": "add"}, "injection_type 'add'"),
        ({"nonlin_name": "GELU"}, "nonlin_name 'GELU'"),
        ({"initial_state_mode": "zeros"}, "initial_state_mode 'zeros'"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "rope_scaling .*'yarn'"),
        ({"rope_theta": None}, "config.json has no rope_theta"),
        ({"n_layers_in_coda": 3}, r"transformer.coda.2.\S+ is missing"),
        ({"n_layers_in_coda": 1}, "has a weight transformer.coda.1"),
        ({"intermediate_size": 64}, r"mlp.fc.weight has shape \(112, 32\)"),
        ({"n_embd": "wide"}, "n_embd must be a whole number"),
    ],
)
def test_another_layout_is_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        imr_fast.load(copy_of("retrofitted-llama", **changes))


def test_an_olmo_retrofit_is_told_by_its_weights_too():
    folder = copy_of("retrofitted-llama")
    norm = {"transformer.core_block.0.attn.q_norm.weight": torch.ones(32)}
    rewrite_weights(folder, lambda weights: weights | norm)
    with pytest.raises(InputError, match="OLMo"):
        imr_fast.load(folder)


def test_an_untied_head_that_is_missing_is_not_taken_from_the_embedding():
    folder = copy_of("retrofitted-llama")
    rewrite_weights(folder, lambda found: {k: v for k, v in found.items() if "lm_head" not in k})
    with pytest.raises(InputError, match=r"lm_head\.weight is missing"):
        imr_fast.load(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "has no file model-00002"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged or incomplete"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "lfs pull"),
    ],
)
def test_an_incomplete_download_is_named(damage, message):
    folder = copy_of("huginn")
    damage(folder / "model-00002-of-00003.safetensors")
    with pytest.raises(InputError, match=message):
        imr_fast.load(folder)


def test_shards_outside_the_folder_are_not_read():
    folder = copy_of("huginn")
    shutil.copy(FIXTURES / "retrofitted-llama" / "model.safetensors", "other.safetensors")
    index = {"weight_map": {"lm_head.weight": "../other.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match=r"has no file \.\./other"):
        imr_fast.load(folder)
