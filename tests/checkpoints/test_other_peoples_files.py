"""What torch, the Hub and EqR's own trainer really write."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml

import imr_fast
from imr_fast.checkpoints.import_eqr import upstream_name
from imr_fast.errors import InputError
from imr_fast.tasks.sources import load_data
from tests.helpers import DT32, FIXTURES, small_eqr

ARCH = {"num_heads": 2, "L_cycles": 2, "L_layers": 1, "mlp_t": False, "puzzle_emb_len": 2}


def upstream(model):
    names = {n: upstream_name(vars(model.config), n) for n in model.state_dict()}
    return {f"model.inner.{names[n]}": w for n, w in model.state_dict().items()}


def loaded(weights, **arch):
    torch.save({"model": weights, "ema": {"shadow": weights}, "config": {"arch": ARCH | arch}}, "m")
    return imr_fast.load("m")


def test_the_deviations_of_the_start_and_a_trainers_cached_rows():
    cached = {"puzzle_emb.local_weights": torch.zeros(9, 20), "puzzle_emb.local_ids": torch.ones(9)}
    weights = upstream(small_eqr("attention")) | cached
    imr_fast.save(loaded(weights, H_init_std=0.5, L_init_std=3, lambda_=0), "ours")
    high, low = imr_fast.load("ours")(torch.ones(50, 9).long(), depth=1).state
    assert (high.std(), low.std()) == pytest.approx((0.5, 3), rel=0.05)


@pytest.mark.parametrize("is_bare", [False, True])
def test_a_file_with_no_config(is_bare):
    model = small_eqr("attention", cells=None, width=32, heads=8, prefix=0, low_updates=4, layers=2)
    torch.save(upstream(model) if is_bare else {"model": upstream(model)}, "m")
    x, seeds = torch.ones(1, 9).long(), torch.arange(1)
    with pytest.warns(UserWarning, match="num_heads 8, L_cycles 4"):
        found = imr_fast.load("m")(x, depth=1, seeds=seeds)
    assert torch.equal(found.last_logits, model(x, depth=1, seeds=seeds).last_logits)
    Path("all_config.yaml").write_text(yaml.safe_dump({"arch": ARCH | {"L_layers": 2}}))
    assert imr_fast.load("m").config.heads == 2


@pytest.mark.parametrize("board", [(3, 3), (2, 5)])
def test_rope_in_two_dimensions(board):
    """Each half of a head is a vector of complex numbers, turned by its row or its column."""
    plain = small_eqr("attention", cells=None, width=16, prefix=0)
    sides = {} if board == (3, 3) else {"board_height": 2, "board_width": 5}
    model = loaded(upstream(plain), pos_encodings="rope2d", **sides)
    h, (qkv, output, gate_up, down) = (
        torch.randn(1, board[0] * board[1], 16),
        plain.layers[0].weights,
    )
    places = torch.cartesian_prod(*map(torch.arange, board))
    turns = torch.polar(torch.ones(1), places[:, :, None] / 10_000 ** (torch.arange(2) / 2))

    def turned(part):
        numbers = torch.complex(*part.unflatten(-1, (2, 2, 2)).unbind(-2)) * turns
        return torch.view_as_real(numbers).flatten(-3)

    q, k, v = F.linear(h, qkv).view(1, -1, 3, 2, 8).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(turned(q), turned(k), v).transpose(1, 2).flatten(2)
    truth = F.rms_norm(h + F.linear(mixed, output), (16,), eps=1e-5)
    gate, up = F.linear(truth, gate_up).chunk(2, -1)
    truth = F.rms_norm(truth + F.linear(F.silu(gate) * up, down), (16,), eps=1e-5)
    torch.testing.assert_close(model.layers[0](h), truth)
    options = {"x": torch.randint(6, h.shape[:2]), "depth": 2, "seeds": torch.arange(1)}
    native, reference = (model(backend=name, **options) for name in ("native", "reference"))
    torch.testing.assert_close(native.last_logits, reference.last_logits, rtol=1e-4, atol=1e-4)


def test_a_torch_file_without_checksums():
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.load(DT32), "m")
    finally:
        torch.serialization.set_crc32_options(True)
    torch.testing.assert_close(imr_fast.load("m").state_dict(), imr_fast.load(DT32).state_dict())


def test_a_changed_digit_in_the_config_is_noticed():
    imr_fast.save(small_eqr(), "m")
    Path("m").write_bytes(Path("m").read_bytes().replace(b"0.95", b"0.85", 1))
    with pytest.raises(InputError, match="checksum"):
        imr_fast.load("m")


@pytest.mark.parametrize(
    ("address", "options"),
    [
        ("datasets/o/r", {"repo_type": "dataset"}),
        ("o/r@v1.0", {"repo_type": "model", "revision": "v1.0"}),
        ("datasets/o/r@refs/pr/3", {"repo_type": "dataset", "revision": "refs/pr/3"}),
        ("spaces/o/r@a%2Fb", {"repo_type": "space", "revision": "a/b"}),
    ],
)
def test_hub_addresses_with_a_kind_and_a_revision(monkeypatch, address, options):
    def download(repo, file="", allow_patterns=None, **given):
        assert (repo, given) == ("o/r", options)
        return FIXTURES / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: [])
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert imr_fast.load(f"hf://{address}/checkpoints/trm/step_100").config.stored_start
    for name in ("expected-sudoku.csv", "test-hard-csv"):
        assert len(load_data(f"hf://{address}/files/{name}", "test")) == 3
