"""Checkpoints open by their weights, whatever is wrapped around them."""

import argparse
import collections
import json
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from torch import nn

import imr_fast
from imr_fast.core.model import provenance_of
from imr_fast.errors import InputError
from tests.helpers import DT32, FIXTURES, error, lively_dt

CASES = FIXTURES / "checkpoints"
RUN = CASES / "ema-file-beside" / "run"
ARCH = yaml.safe_load((RUN / "all_config.yaml").read_text())["arch"]
RAW, EMA = (
    {key.removeprefix("_orig_mod.model.inner."): w for key, w in torch.load(RUN / name).items()}
    for name in ("step_10", "step_10_ema")
)
pytestmark = pytest.mark.filterwarnings("ignore:.*taking the checkpoint")


def under(prefix, weights):
    return {prefix + key: weight for key, weight in weights.items()}


def check(source, case="ema-file-beside", *, logits, **options):
    expected = np.load(CASES / case / "expected.npz")
    model = imr_fast.load(source, **options)
    found = model(torch.from_numpy(expected["x"]), depth=int(expected["depth"])).last_logits
    assert error(found, torch.from_numpy(expected[f"logits_{logits}"])) < 1e-4
    return model


@pytest.mark.parametrize(
    ("case", "name", "averaged"),
    [
        ("ema-file-beside", "run", "ema"),
        ("ema-file-beside", "run/step_10", "ema"),
        ("nano-trm-ckpt", "last.ckpt", "ema"),
        ("nano-trm-ckpt", "", "ema"),
        ("trainer-dict", "run", "raw"),
    ],
)
def test_other_trainers_files_give_their_own_logits(case, name, averaged):
    model = check(CASES / case / name, case, logits=averaged)
    check(CASES / case / name, case, logits="raw", ema=False)
    guesses = [guess for guess in provenance_of(model).assumptions if "taking the" not in guess]
    assert all("step_10_ema" in guess for guess in guesses)


def test_an_ema_file_that_is_named_takes_its_buffers_from_beside_it():
    check(RUN / "step_10_ema", logits="ema")
    check(RUN / "step_10_ema", logits="ema", ema=False)


class Helper:
    def __init__(self, shadow):
        self.mu, self.shadow = 0.999, shadow


class AttributeDict(dict):
    pass


WRAPPERS = {
    "ema_state": {"model": RAW, "ema_state": EMA},
    "ema_state_dict": {"model_state_dict": under("module.", RAW), "ema_state_dict": EMA},
    "timm": {"state_dict": RAW, "state_dict_ema": RAW | EMA, "epoch": 3},
    "a callback": {
        "state_dict": under("net._orig_mod.", RAW),
        "callbacks": {"ModelEMA{'decay': 0.9}": {"weights": under("net.", EMA)}},
    },
    "a submodule": {"state_dict": under("model.", RAW) | under("model_ema.module.", RAW | EMA)},
    "within the root": RAW | under("ema.", EMA) | {"ema.n_averaged": torch.tensor(3)},
    "ema_pytorch": {
        "model": RAW,
        "ema": under("online_model.", RAW) | under("ema_model.", RAW | EMA),
    },
    "Lightning's WeightAveraging": {"state_dict": RAW | EMA, "current_model_state": RAW},
    "a pickled helper": {"model": RAW, "ema_helper": Helper(EMA)},
    "a list": {"model": RAW, "ema": {"decay": 0.9, "shadow_params": list(EMA.values())}},
    "a ParameterList": RAW | {f"ema.shadow.{i}": weight for i, weight in enumerate(EMA.values())},
    "LitEma": RAW | {f"model_ema.{key.replace('.', '')}": weight for key, weight in EMA.items()},
    "mmengine": {"message_hub": {}, "state_dict": RAW | EMA, "ema_state_dict": RAW},
    "the raw copy first": {"state_dict": RAW, "EMA": {"original_weights": RAW, "weights": EMA}},
    "swapped in": {"state_dict": RAW | EMA, "ema": {"backup": RAW, "shadow": EMA}},
    "a stale backup": {"state_dict": RAW, "ema": {"backup": RAW | EMA, "shadow": EMA}},
    "only the raw are marked": {"model": RAW | EMA, "raw_model": RAW},
    "other words": {"model": RAW, "moving_average": EMA},
    "no separator": {"model": RAW, "EMAmodel": EMA},
    "moments by name": {"weights": RAW, "emaWeights": EMA, "optimizer": {"exp_avg": EMA}},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", WRAPPERS)
def test_an_ema_is_found_wherever_a_trainer_keeps_it(name, monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, argparse.Namespace(Helper=Helper))
    torch.save(WRAPPERS[name], "model.pt")
    shutil.copy(RUN / "all_config.yaml", "config.yaml")
    check("model.pt", logits="ema")
    check("model.pt", logits="raw", ema=False)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("raw", "averaged"),
    [
        ("model.pt", "ema.pt"),
        ("step_10.pt", "ema_10.pt"),
        ("last.ckpt", "last-EMA.ckpt"),
        ("model.safetensors", "model_ema.safetensors"),
        ("pytorch_model.bin", "pytorch_model.ema.bin"),
        ("last.ckpt", "ema_weights.pt"),
        ("step_10", "step_10-EMA"),
        ("step_10", "ema/step_10"),
        ("model.pt", "model.pt.ema"),
        ("model.pt", "model_swa.pt"),
        ("model_raw.pt", "ema_state_dict.pt"),
        ("checkpoint.pth.tar", "checkpoint_ema.pth.tar"),
        ("model010000.pt", "ema_0.9999_010000.pt"),
    ],
)
def test_an_ema_file_is_found_under_any_of_its_usual_names(raw, averaged):
    save = safetensors.torch.save_file if raw.endswith("safetensors") else torch.save
    Path("ema").mkdir()
    save(RAW, raw)
    save(EMA, averaged)
    shutil.copy(RUN / "all_config.yaml", ".")
    assert averaged in " ".join(provenance_of(check(".", logits="ema")).assumptions)
    check(".", logits="raw", ema=False)


def test_another_steps_ema_is_not_taken():
    shutil.copytree(RUN, "run")
    torch.save(RAW, "run/step_100")
    check("run", logits="raw")


def test_an_ema_in_the_next_folder_is_found():
    for folder, weights in (("model", RAW), ("model_ema", EMA)):
        Path(folder).mkdir()
        torch.save(weights, f"{folder}/weights.bin")
    shutil.copy(RUN / "all_config.yaml", "model")
    with pytest.warns(UserWarning, match="model_ema"):
        check("model", logits="ema")


def test_a_folders_other_files_do_not_hide_its_model():
    shutil.copy(RUN / "all_config.yaml", ".")
    safetensors.torch.save_file(RAW, "model.safetensors")
    for name in ("optimizer.pt", "training_args.bin"):
        torch.save({"lr": 1}, name)
    check(".", logits="raw")


def test_an_ema_beside_a_file_on_the_hub_is_fetched(monkeypatch):
    def download(repo, file, repo_type):
        return shutil.copy(RUN.parent / file, ".")

    files = [f"run/{path.name}" for path in RUN.iterdir()]
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda repo, repo_type: files)
    with pytest.warns(UserWarning, match="step_10_ema"):
        check("hf://owner/repo/run/step_10", logits="ema")


@pytest.mark.parametrize(
    "averaged",
    [
        {"model_ema": {key[::-1]: weight for key, weight in EMA.items()}},
        {"ema": {"shadow_params": list(EMA.values())[1:]}},
        {"ema": nn.Linear(2, 2)},
        {},
    ],
)
def test_an_ema_that_cannot_be_read_is_named(averaged):
    torch.save({"model": RAW, "config": {"arch": ARCH}} | averaged, "step_10")
    if not averaged:
        torch.save(EMA, "ema_final.pt")
    with pytest.warns(UserWarning, match="averaged weights in .*ema.* cannot be used"):
        model = check("step_10", logits="raw")
    assert "cannot be used" in provenance_of(model).assumptions[0]
    with warnings.catch_warnings(action="error"):
        check("step_10", logits="raw", ema=False)


def test_an_incomplete_ema_is_refused():
    partial = {key: weight for key, weight in EMA.items() if key != "lm_head.weight"}
    torch.save({"model": RAW, "ema_state": partial, "config": {"arch": ARCH}}, "m")
    with pytest.raises(InputError, match=r"lm_head.weight is missing from 'ema_state'.*ema=False"):
        imr_fast.load("m")


def test_two_models_in_a_file_are_not_guessed_at():
    config = {"config": {"arch": ARCH}}
    torch.save({"teacher": RAW | EMA, "student": RAW} | config, "m")
    with pytest.raises(InputError, match=r"several models \('teacher', 'student'\)"):
        imr_fast.load("m")
    torch.save({"best_so_far": RAW | EMA, "model": RAW} | config, "m")
    with pytest.warns(UserWarning, match="best_so_far"):
        check("m", logits="raw")


@pytest.mark.parametrize(
    "settings",
    [
        {"hyper_parameters": AttributeDict(config=argparse.Namespace(arch=ARCH))},
        {"cfg": {"model": ARCH}},
        {"args": collections.defaultdict(list, ARCH)},
    ],
)
def test_the_settings_are_found_wherever_a_trainer_keeps_them(settings, monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, argparse.Namespace(AttributeDict=AttributeDict))
    torch.save({"state_dict": RAW} | settings, "m")
    with warnings.catch_warnings(action="error"):
        check("m", logits="raw")


def test_a_trm_in_the_hubs_layout_is_no_language_model():
    safetensors.torch.save_file(RAW, "model.safetensors")
    Path("config.json").write_text(json.dumps({"model_type": "trm", "arch": ARCH}, indent="\t"))
    check(".", logits="raw")


def test_weights_beside_the_model_are_named_and_those_within_its_wrapper_are_refused():
    weights, config = under("model.inner.", RAW), {"config": {"arch": ARCH}}
    torch.save({"state_dict": weights | {"loss.weight": torch.ones(11)}} | config, "m")
    with pytest.warns(UserWarning, match="loss.weight lies outside"):
        check("m", logits="raw")
    torch.save({"state_dict": weights | {"model.gate": torch.ones(11)}} | config, "m")
    with pytest.raises(InputError, match=r"model\.gate does not belong"):
        imr_fast.load("m")


def nano_trm(weights=dict, **settings):
    content = torch.load(CASES / "nano-trm-ckpt" / "last.ckpt")
    settings = content["hyper_parameters"] | settings
    torch.save({"state_dict": weights(content["state_dict"]), "hyper_parameters": settings}, "m")
    return imr_fast.load("m")


@pytest.mark.parametrize("encoding", ["1d", "2d", None])
def test_nano_trms_attention(encoding):
    qkv, output = torch.randn(48, 16) / 2, torch.randn(16, 16) / 4

    def with_attention(weights):
        added = under(
            "lenet.layers.0.self_attn.", {"qkv_proj.weight": qkv, "o_proj.weight": output}
        )
        return {key: w for key, w in weights.items() if "mlp_t" not in key} | added

    layer = nano_trm(with_attention, use_mlp_t=False, pos_emb_type=encoding).layers[0]
    layer.down.detach().zero_()
    cells, frequencies = torch.arange(81)[:, None], 10_000 ** -(torch.arange(4) / 4)
    angles = {
        "1d": cells * frequencies,
        "2d": torch.cat([cells // 9 * frequencies[:2], cells % 9 * frequencies[:2]], 1),
        None: torch.zeros(81, 4),
    }[encoding]
    h = torch.randn(1, 81, 16)
    q, k, v = (h @ qkv.T).view(1, 81, 3, 2, 8).permute(2, 0, 3, 1, 4)
    q, k = (torch.complex(*part.chunk(2, -1)) * (1j * angles).exp() for part in (q, k))
    mixed = ((q @ k.conj().mT).real / 8**0.5).softmax(-1) @ v
    truth = nn.functional.rms_norm(h + mixed.transpose(1, 2).flatten(2) @ output.T, (16,))
    assert error(layer(h), truth) < 1e-4


def test_nano_trms_other_layers_are_refused_by_name():
    with pytest.raises(InputError, match="use_conv_swiglu"):
        nano_trm(use_conv_swiglu=True)


@pytest.mark.parametrize("key", ["state_dict", "model", "model_state_dict"])
def test_deep_thinking_in_another_wrapper(key):
    net = torch.load(DT32)["net"]
    halved = {name: weight / 2 for name, weight in net.items()}
    torch.save({key: under("backbone.", halved), "ema": net}, "m")
    found, truth = (imr_fast.load(m, config={"group_norm": False}) for m in ("m", DT32))
    torch.testing.assert_close(found.state_dict(), truth.state_dict(), rtol=0, atol=0)


def gru():
    return imr_fast.ImR(nn.GRUCell(4, 4), nn.Linear(4, 3))


def test_a_plain_state_dict_fills_your_model():
    path = CASES / "own-state-dict" / "model.pt"
    found = imr_fast.load(path, model=gru()).state_dict()
    torch.testing.assert_close(found, torch.load(path), rtol=0, atol=0)
    with pytest.raises(InputError, match=r"model=\.\.\."):
        imr_fast.load(path)
    with pytest.raises(InputError, match=r"step.weight_ih has shape"):
        imr_fast.load(path, model=imr_fast.ImR(nn.GRUCell(5, 4), nn.Linear(4, 3)))
    with pytest.raises(InputError, match=r"none of the model's weights.*step.0.weight"):
        imr_fast.load(path, model=imr_fast.ImR(nn.Sequential(nn.Linear(4, 4)), torch.sin))


def tied_with_a_buffer():
    step = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    module = imr_fast.ImR(step, nn.Linear(4, 4))
    module.head.weight = step[0].weight
    step[1].running_mean.normal_()
    return module


@pytest.mark.parametrize("make", [gru, tied_with_a_buffer, lambda: lively_dt(4)])
def test_your_models_weights_and_ema_within_a_trainers_dict(make):
    module = make()
    raw = {key: weight.clone() for key, weight in module.state_dict().items()}
    averaged = {key: weight.detach().add_(1) for key, weight in module.named_parameters()}
    torch.save({"state_dict": under("lit.module.", raw), "ema": {"shadow": averaged}}, "m")
    for ema, truth in ((True, module.state_dict()), (False, raw)):
        found = imr_fast.load("m", model=make(), ema=ema).state_dict()
        torch.testing.assert_close(dict(found), dict(truth), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:taking the list")
def test_an_emas_list_may_hold_frozen_parameters_too():
    module = gru()
    torch.save({"model": gru().state_dict(), "ema": list(module.parameters())}, "m")
    fresh = gru()
    fresh.head.requires_grad_(False)
    torch.testing.assert_close(imr_fast.load("m", model=fresh).state_dict(), module.state_dict())


def test_safetensors_keeps_one_name_of_a_tied_weight():
    module = tied_with_a_buffer()
    safetensors.torch.save_model(module, "m")
    found = imr_fast.load("m", model=tied_with_a_buffer())
    torch.testing.assert_close(found.state_dict(), module.state_dict(), rtol=0, atol=0)


def large_trm(rows):
    table = torch.randn(rows, 16)
    torch.save({"model": RAW | {"puzzle_emb.weights": table}, "config": {"arch": ARCH}}, "large")
    return table


def test_a_model_outlives_the_large_file_that_it_came_from():
    table = large_trm(2**16)
    model = imr_fast.load("large")
    data = bytearray(Path("large").read_bytes())
    data[len(data) // 2] ^= 1
    Path("large").write_bytes(data)
    with pytest.raises(InputError, match="damaged"):
        imr_fast.load("large")
    Path("large").write_bytes(b"")
    assert torch.equal(model.prefix, table)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("is_ours", [False, True])
def test_loading_holds_one_copy_of_a_large_table(is_ours):
    def kilobytes(name):
        return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])

    size = large_trm(2**21).nbytes
    model = imr_fast.load("large")
    if is_ours:
        imr_fast.save(model, "large")
    Path("/proc/self/clear_refs").write_text("5")  # this process's peak starts again
    before = kilobytes("VmRSS")
    imr_fast.load("large")
    assert 1024 * (kilobytes("VmHWM") - before) < 1.5 * size
