"""HRM, TRM and Deep Thinking's variants, against logits that upstream's own classes computed."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import yaml

import imr_fast
from imr_fast.checkpoints.load import adam_moments
from imr_fast.errors import BackendError
from imr_fast.models.eqr import HRM
from tests.helpers import DEVICE, FIXTURES, assert_same, error, gradients

CASES = FIXTURES / "checkpoints"
TOKENS = ("hrm", "trm-prefix-default", "trm-per-puzzle-embeddings", "eqr-repo-trm-baseline")
IMAGES = ("dt-no-recall", "dt-groupnorm")
INNER = "_orig_mod.model.inner."
pytestmark = pytest.mark.filterwarnings("ignore:.*taking the checkpoint")


def case(name, device="cpu"):
    """The model, its input, the depth and upstream's logits."""
    stored = np.load(CASES / name / "expected.npz")
    stored = {key: torch.from_numpy(values).to(device) for key, values in stored.items()}
    config = {"group_norm": name == "dt-groupnorm"} if name in IMAGES else None
    x = stored["x"] if name in IMAGES else (stored["x"], stored["puzzle_identifiers"])
    model = imr_fast.load(CASES / name, config=config, device=device)
    return model, x, 5 if name in IMAGES else 2, stored["logits"]


def run_like(name, weights=dict, /, **arch):
    """A copy of that case's folder, with other weights and settings. None removes a setting."""
    shutil.copytree(CASES / name, "run", dirs_exist_ok=True)
    torch.save(weights(torch.load(CASES / name / "step_1")), "run/step_1")
    arch = yaml.safe_load((CASES / name / "all_config.yaml").read_text())["arch"] | arch
    arch = {key: value for key, value in arch.items() if value is not None}
    Path("run/all_config.yaml").write_text(yaml.safe_dump({"arch": arch}))
    return "run/step_1"


@pytest.mark.parametrize("name", TOKENS + IMAGES)
def test_upstreams_logits_on_the_cpu(name):
    model, x, depth, logits = case(name)
    imr_fast.save(model, "ours")
    for backend in ("reference", "auto", *["native"] * (name in TOKENS)):
        for each in (model, imr_fast.load("ours")):
            found = each(x, depth=depth, backend=backend).last_logits
            torch.testing.assert_close(found, logits, rtol=0, atol=2e-4)


@pytest.mark.kernel
@pytest.mark.parametrize(
    "name", [TOKENS[0], *(pytest.param(name, marks=pytest.mark.slow) for name in TOKENS[1:])]
)
def test_upstreams_logits_on_triton(name):
    model, x, depth, logits = case(name, DEVICE)
    found = model(x, depth=depth, backend="triton").last_logits
    torch.testing.assert_close(found, logits, rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", TOKENS + IMAGES)
def test_lean_gradients_equal_plain_ones(name):
    model, x, _, _ = case(name)
    options = {"depth": 4, "grad_steps": 4, "noise": 0.1, "seeds": torch.arange(len(x))}
    lean, plain = (gradients(model, model(x, lean=each, **options)) for each in (True, False))
    assert len(plain) == len(list(model.parameters()))
    assert_same(lean, plain, 1e-5)


@pytest.mark.parametrize("mixing", ["attention", "mixer"])
@pytest.mark.parametrize("backend", ["native", pytest.param("triton", marks=pytest.mark.kernel)])
def test_hrm_with_networks_of_different_depths(mixing, backend):
    sizes = {"width": 16, "heads": 2, "cells": 5, "inner_multiple": 8, "mixing": mixing}
    device = DEVICE if backend == "triton" else "cpu"
    model = HRM(layers=1, high_layers=2, **sizes).eval().to(device)
    x = torch.randint(11, (2, 5), device=device)
    high, low = model.start[:, None, None].expand(2, 2, 6, 16)
    for _ in range(2):
        for _ in range(2):
            low = model.layers[0](low + high + model.embed(x))
        high = model.layers[2](model.layers[1](high + low))
    for grad_steps in (None, 1):
        out = model(x, depth=2, grad_steps=grad_steps, backend=backend)
        assert error(out.last_logits, F.linear(high, model.head)[:, 1:]) < 1e-5


def test_hrm_halts_where_halting_outscores_going_on():
    def with_bias(weights):
        fixed = {"q_head.bias": torch.tensor([-1.0, -3.0]), "q_head.weight": torch.zeros(2, 16)}
        return weights | {INNER + name: value for name, value in fixed.items()}

    x = case("hrm")[1]
    for name, arch, logit in (
        ("hrm", {}, 2),
        ("trm-prefix-default", {}, -1),
        ("trm-prefix-default", {"no_ACT_continue": False}, 2),
    ):
        model = imr_fast.load(run_like(name, with_bias, **arch))
        assert model(x, depth=1).halt_logit.tolist() == [logit] * 2


def test_learned_positions_and_a_prefix_of_several_rows():
    table, prefix = torch.randn(2 + 81, 16), torch.randn(3, 24)
    more = {f"{INNER}embed_pos.embedding_weight": table, f"{INNER}puzzle_emb.weights": prefix}
    arch = {"pos_encodings": "learned", "puzzle_emb_len": 0, "puzzle_emb_ndim": 24}
    model = imr_fast.load(run_like("trm-prefix-default", lambda weights: weights | more, **arch))
    x, identifiers = torch.randint(11, (2, 81)), torch.tensor([2, 1])
    rows = torch.cat([F.pad(prefix[identifiers], (0, 8)).view(2, 2, 16), model.embedding[x]], 1)
    torch.testing.assert_close(model.embed((x, identifiers)), 4 * 0.707106781 * (rows + table))
    assert model.config.rope_base is None


def test_a_runs_folder_gives_its_latest_step_also_as_safetensors(command):
    _, x, depth, logits = case("hrm")
    run_like("hrm", lambda weights: {name: 2 * w for name, w in weights.items()})
    Path("run/step_1").rename("run/step_9")
    Path("run/step_99_all_preds.0").write_text("predictions")
    safetensors.torch.save_file(torch.load(CASES / "hrm" / "step_1"), "run/step_10.safetensors")
    with pytest.warns(UserWarning, match="taking the checkpoint step_10.safetensors"):
        assert error(imr_fast.load("run")(x, depth=depth).last_logits, logits) < 1e-4
    said = command("evaluate", "run", "--data=sudoku", "--limit=2", "--depth=3", "--no-pictures")
    assert "step_10.safetensors: HRM, 27,026 parameters" in said and "at depth 32" in said


def test_a_folder_of_several_checkpoints_is_not_guessed_at():
    for name in ("a.pth", "b.pth"):
        shutil.copy(CASES / "dt-no-recall" / "model_best.pth", name)
    with pytest.raises(ValueError, match=r"several checkpoints \(a.pth, b.pth\)"):
        imr_fast.load(".")


@pytest.mark.parametrize(
    ("arch", "cause"),
    [
        ({"name": "recursive_reasoning.trm_singlez@TinyModel"}, "single-state"),
        ({"name": "recursive_reasoning.trm_hier6@TinyModel"}, "six low states"),
        ({"name": "recursive_reasoning.transformers_baseline@Model_ACTV2"}, "no inner recurrence"),
        ({"causal": True}, "arch.causal"),
        ({"pos_encodings": "alibi"}, "'alibi'"),
        ({"pos_encodings": "learned"}, "embed_pos"),
        ({"L_cycles": None}, "arch.L_cycles"),
        ({"L_layers": "two"}, "L_layers"),
    ],
)
def test_what_changes_the_arithmetic_is_refused_by_name(arch, cause):
    with pytest.raises(ValueError, match=cause):
        imr_fast.load(run_like("trm-prefix-default", **arch))


def test_a_forks_settings_are_named_and_upstreams_own_are_not():
    usual = {"loss": {"name": "losses@ACTLossHead"}, "mlp_t": False, "rms_norm_eps": "1e-3"}
    with warnings.catch_warnings(action="error"):
        assert imr_fast.load(run_like("trm-prefix-default", **usual)).config.eps == 1e-3
    with pytest.warns(UserWarning, match=r"arch\.use_gating"):
        imr_fast.load(run_like("trm-prefix-default", use_gating=True))


def test_trm_is_damped_only_by_an_override():
    with pytest.warns(UserWarning, match=r"does not read arch\.lambda_"):
        assert imr_fast.load(run_like("trm-prefix-default", lambda_=0.5)).config.damping == 1
    with warnings.catch_warnings(action="error"):
        assert imr_fast.load("run/step_1", config={"lambda_": 0.25}).config.damping == 0.25


def test_config_overrides_in_either_spelling():
    model, x, _, _ = case("hrm")
    imr_fast.save(model, "ours")
    Path("file.yaml").write_text("L_cycles: 3\n")
    wanted = imr_fast.load(run_like("hrm", L_cycles=3))(x, depth=2).last_logits
    assert error(model(x, depth=2).last_logits, wanted) > 1e-2
    for source in (CASES / "hrm", "ours"):
        for config in ({"L_cycles": 3}, {"low_updates": 3}, "L_cycles=3,eps=1e-5", "file.yaml"):
            found = imr_fast.load(source, config=config)(x, depth=2).last_logits
            assert torch.equal(found, wanted)
        for config, cause in (({"L_cycle": 3}, "mean 'L_cycles'"), ({"width": 32}, "shape")):
            with pytest.raises(ValueError, match=cause):
                imr_fast.load(source, config=config)


def test_an_override_may_not_be_given_twice():
    Path("file.yaml").write_text("L_cycles: 3\nL_cycles: 4\n")
    for config in ("file.yaml", "L_cycles=3,L_cycles=4"):
        with pytest.raises(ValueError, match="L_cycles is set twice"):
            imr_fast.load(CASES / "hrm", config=config)


def test_config_can_stand_in_for_the_file_beside():
    _, x, depth, logits = case("hrm")
    shutil.copy(CASES / "hrm" / "step_1", "alone")
    with pytest.raises(ValueError, match=r"all_config\.yaml"):
        imr_fast.load("alone")
    whole = CASES / "hrm" / "all_config.yaml"
    for config in (whole, yaml.safe_load(whole.read_text())["arch"], {"heads": 2, "L_cycles": 2}):
        model = imr_fast.load("alone", config=config)
        assert error(model(x, depth=depth).last_logits, logits) < 1e-4


def test_the_commands_take_config(command):
    small = "--data", "sudoku", "--limit", 2, "--depth", 3, "--no-pictures"
    said = command("evaluate", CASES / "hrm", *small, "--config", "H_cycles=3", "--config", "eps=0")
    assert "outer step is depth 3, and it evaluates at depth 48" in said
    tiny = ["--steps=1", "--batch=2", "--depth=2", "--burn-in=0", "--validation-depth=2"]
    tiny += ["--data=sudoku", "--train-examples=2", "--validation-examples=2", "--no-evaluate"]
    command("finetune", CASES / "hrm", "--config", "L_cycles=5", *tiny, "--out", "tuned")
    tuned, base = imr_fast.load("tuned"), case("hrm")[0]
    assert type(tuned) is HRM and tuned.config.low_updates == 5
    assert torch.equal(tuned.layers[1].down, base.layers[1].down)


def test_group_norm_comes_from_hydra_or_is_said_to_be_assumed():
    _, x, depth, logits = case("dt-groupnorm")
    shutil.copytree(CASES / "dt-groupnorm", "run")
    Path("run/config.yaml").write_text("- of another program")
    with pytest.warns(UserWarning, match="assuming .* no GroupNorm"):
        assert not imr_fast.load("run/model_best.pth").config.group_norm
    Path("run/.hydra").mkdir()
    hydra = Path("run/.hydra/config.yaml")
    hydra.write_text("problem:\n  model:\n    model: dt_net_recall_gn_2d\n    width: 8\n")
    with warnings.catch_warnings(action="error"):
        model = imr_fast.load("run/model_best.pth")
    assert error(model(x, depth=depth).last_logits, logits) < 1e-4
    with pytest.raises(BackendError, match="no kernels for this model"):
        model(x, depth=1, backend="native")
    hydra.write_text("problem:\n  model:\n    model: ff_net_recall_2d\n")
    with pytest.raises(ValueError, match="ff_net_recall_2d"):
        imr_fast.load("run")


@pytest.mark.parametrize("recall", [True, False])
def test_a_checkpoint_in_one_dimension(recall):
    block = "recur_block.2" if recall else "recur_block.0"
    shapes = {"projection.0": (8, 1)} | ({"recur_block.0": (8, 9)} if recall else {})
    shapes |= {f"{block}.{n}.conv{k}": (8, 8) for n in (0, 1) for k in (1, 2)}
    shapes |= {"head.0": (8, 8), "head.2": (4, 8), "head.4": (2, 4)}
    net = {f"{name}.weight": torch.randn(*shape, 3) / 4 for name, shape in shapes.items()}
    moments = [{"step": 3, "exp_avg": w, "exp_avg_sq": w**2} for w in net.values()]
    optimizer = {"state": dict(enumerate(moments)), "param_groups": [{}]}
    torch.save({"net": net, "optimizer": optimizer}, "bits.pth")

    def conv(name, h):
        return F.conv1d(h, net[f"{name}.weight"], padding=1)

    x = torch.randint(2, (3, 1, 12)) - 0.5
    h = conv("projection.0", x).relu()
    for _ in range(3):
        h = conv("recur_block.0", torch.cat([h, x], 1)).relu() if recall else h
        for n in (0, 1):
            inner = F.group_norm(conv(f"{block}.{n}.conv1", h), 4).relu()
            h = (h + F.group_norm(conv(f"{block}.{n}.conv2", inner), 4)).relu()
    logits = conv("head.4", conv("head.2", conv("head.0", h).relu()).relu())
    model = imr_fast.load("bits.pth", config={"group_norm": True})
    assert error(model(x, depth=3).last_logits, logits) < 1e-5
    assert torch.equal(adam_moments("bits.pth")["head.0.weight/exp_avg"], net["head.0.weight"])


def test_identifiers_are_needed_and_checked():
    model, (x, _), _, _ = case("trm-per-puzzle-embeddings")
    for given, cause in (
        (x, r"takes \(tokens, puzzle_identifiers\)"),
        ((x, torch.tensor([0, 3])), "identifiers 0 to 2"),
        ((x, torch.tensor([0])), r"shape \(2\)"),
        ((x, torch.tensor([0.0, 1.0])), "integer"),
    ):
        with pytest.raises(ValueError, match=cause):
            model(given, depth=1)
