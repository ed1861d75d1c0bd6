"""A checkpoint remembers how it is to be read, and what loading had to guess."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors
import torch
from torch import nn

import imr_fast
from imr_fast.core import identity
from imr_fast.core.identity import model_identity
from imr_fast.core.model import Provenance, info_of, provenance_of, set_provenance
from imr_fast.errors import InputError
from imr_fast.files import stored_identity
from tests.helpers import DT32, FIXTURES, TINY, small_eqr

CASES = FIXTURES / "checkpoints"
HUGINN = FIXTURES / "language" / "huginn"


def linear():
    return imr_fast.ImR(nn.Linear(4, 4), nn.Linear(4, 3))


@pytest.mark.parametrize("make", [small_eqr, linear])
def test_saving_keeps_the_provenance(make):
    known = Provenance(
        readout="last",
        burn_in=3,
        task="mine:Task",
        dtype="bfloat16",
        identifiers_sha256="0" * 64,
        trained_on={"plain": torch.arange(3)},
        assumptions=("A guess.",),
    )
    model = make()
    set_provenance(model, known)
    imr_fast.save(model, "m")
    found = provenance_of(imr_fast.load("m", model=linear() if make is linear else None))
    assert found == known and found.trained_on["plain"].tolist() == [0, 1, 2]
    with safetensors.safe_open("m", "pt") as file:
        assert json.loads(file.metadata()["imr_fast"])["format"] == 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("sudoku-expert", ("last", 0, "sudoku", "float32")),
        ("sudoku-small", ("mean", 0, "sudoku", "float32")),
        ("dt-maze-small", ("mean", 0, "maze-image", "float32")),
        (FIXTURES / "format-1", ("mean", 0, None, "float32")),
        (CASES / "eqr-trainer.pth", ("last", None, None, "bfloat16")),
        (CASES / "trainer-dict" / "run", ("last", None, None, "float32")),
        (CASES / "nano-trm-ckpt", ("last", None, "sudoku-nano-trm", "float32")),
        (DT32, ("last", None, None, "float32")),
    ],
)
def test_bundled_older_and_upstream_files_say_how_they_were_trained(source, expected):
    found = provenance_of(imr_fast.load(source))
    assert (found.readout, found.burn_in, found.task, found.dtype) == expected


def test_the_guess_about_group_norm_stays_with_the_model():
    with pytest.warns(UserWarning, match="no GroupNorm"):
        imr_fast.save(imr_fast.load(DT32), "ours")
    (guess,) = provenance_of(imr_fast.load("ours")).assumptions
    assert "no GroupNorm" in guess
    assert not provenance_of(imr_fast.load(DT32, config={"group_norm": False})).assumptions


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_other_guess_is_kept_too():
    shutil.copytree(CASES / "trm-prefix-default", "run")
    config = Path("run/all_config.yaml")
    config.write_text(config.read_text().replace("arch:\n", "arch:\n  gated: 1\n  lambda_: 0.5\n"))
    said = " ".join(provenance_of(imr_fast.load("run")).assumptions)
    assert all(word in said for word in ("step_1", "arch.gated", "arch.lambda_"))
    config.unlink()
    model = imr_fast.load("run/step_1", config={"num_heads": 2, "L_cycles": 2})
    assert "puzzle_emb_len 16, pos_encodings rope" in provenance_of(model).assumptions[0]


def test_the_header_has_the_identity_of_what_load_returns():
    imr_fast.run_training(TINY | {"out": "run", "steps": 2, "ema": 0.5})
    averaged, raw = (model_identity(imr_fast.load("run", ema=ema)) for ema in (True, False))
    assert stored_identity(Path("run/best.safetensors")) == averaged != raw


def test_a_table_of_puzzles_grows_from_its_mean():
    model = imr_fast.load(CASES / "trm-per-puzzle-embeddings" / "step_1")
    set_provenance(model, Provenance(identifiers_sha256="of the old puzzles"))
    mean = model.prefix.mean(0)
    model.resize_puzzle_table(17)
    imr_fast.save(model, "grown")
    grown = imr_fast.load("grown")
    assert torch.equal(grown.prefix, mean.expand(17, -1))
    assert info_of(model).puzzle_embeddings == 17 and not provenance_of(grown).identifiers_sha256
    assert grown((torch.ones(1, 81).long(), torch.tensor([16])), depth=1).finite.all()


def test_a_language_models_checkpoint_is_its_head_and_names_its_base():
    shutil.copytree(HUGINN, "base")
    model = imr_fast.load("base")
    model.lm_head.weight.detach().mul_(2)
    imr_fast.save(model, "head")
    with safetensors.safe_open("head", "pt") as file:
        assert file.keys() == ["model/lm_head.weight"]
    for base in (None, imr_fast.load(HUGINN)):
        assert model_identity(imr_fast.load("head", model=base)) == model_identity(model)
    assert stored_identity(Path("head")) == model_identity(model)
    assert model_identity(model) != model_identity(imr_fast.load("base"))
    assert imr_fast.load("head", config={"depth": 3}).depth == 3

    other = imr_fast.load(HUGINN)
    next(other.parameters()).detach().add_(1)
    with pytest.raises(InputError, match="another base"):
        imr_fast.load("head", model=other)
    shutil.rmtree("base")
    with pytest.raises(InputError, match=r"base.*model="):
        imr_fast.load("head")


def test_tuning_a_head_reads_its_base_no_more_often_for_more_checkpoints(monkeypatch):
    hashed = []
    monkeypatch.setattr(identity, "as_real", lambda tensor: hashed.append(tensor) or tensor)
    embedding = next(imr_fast.load(HUGINN).parameters())
    tokens = torch.randint(8, (6, 5))
    counts = []
    for steps in (1, 3):
        hashed.clear()
        imr_fast.run_training(
            preset="finetune",
            init=HUGINN,
            data=(tokens[:, :-1], tokens[:, 1:]),
            task="text",
            steps=steps,
            batch=2,
            validate_every=1,
            checkpoint_every=1,
            evaluate=False,
        )
        counts.append(sum(torch.equal(tensor, embedding) for tensor in hashed))
    assert 0 < counts[0] == counts[1]
