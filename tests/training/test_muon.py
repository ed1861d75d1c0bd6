import copy

import pytest
import torch

import imr_fast
from imr_fast.training.config import Settings
from imr_fast.training.optim import FlatOptimizer, muon_matrices
from tests.helpers import error, small_eqr
from tests.training.runs import TINY, assert_same_run


def test_against_torchs_muon_and_adamw():
    model = small_eqr(prefix=0)
    theirs, start = copy.deepcopy(model), copy.deepcopy(model)
    settings = Settings(optimizer="muon", lr=0.01, weight_decay=0.2, ema=None, muon_decay=0.3)
    flat, matrices = FlatOptimizer(model, settings), list(theirs.layers.parameters())
    others = [weight for weight in theirs.parameters() if weight not in set(matrices)]
    optimizers = [
        torch.optim.Muon(matrices, lr=0.02, momentum=0.9, weight_decay=0.3),
        torch.optim.AdamW(others, lr=0.01, betas=(0.9, 0.95), weight_decay=0.2),
    ]
    for _ in range(5):
        for weight in theirs.parameters():
            weight.grad = torch.randn_like(weight)
        pairs = zip(model.parameters(), theirs.parameters(), strict=True)
        flat.zero_grad()
        flat.backward(sum((ours * other.grad).sum() for ours, other in pairs))
        flat.step(torch.ones(1, dtype=torch.float64))
        for optimizer in optimizers:
            optimizer.step()
    for ours, other, first in zip(*(m.parameters() for m in (model, theirs, start)), strict=True):
        # torch orthogonalises in bfloat16.
        assert error(ours - first, other - first) < (0.03 if other in set(matrices) else 1e-4)


def test_which_weights_are_muon_matrices_the_block():
    model = imr_fast.DeepThinking(4)
    assert muon_matrices(model) == {model.recall.weight, *model.residual.parameters()}
    step = torch.nn.ModuleList([torch.nn.Embedding(3, 4), torch.nn.Linear(4, 4)])
    assert muon_matrices(imr_fast.ImR(step, torch.nn.Linear(4, 2))) == {step[1].weight}


def test_resuming_is_exact():
    imr_fast.run_training(TINY, optimizer="muon", out="whole")
    imr_fast.run_training(TINY, optimizer="muon", out="cut", steps=2)
    imr_fast.run_training(out="cut", resume=True, steps=4)
    assert_same_run("cut", "whole")


@pytest.mark.filterwarnings("error:training without a CUDA graph")
def test_it_runs_in_a_graph(graphed):
    settings = TINY | {
        "optimizer": "muon",
        "steps": 6,
        "backend": "reference",
        "device": graphed.device,
    }
    found = imr_fast.run_training(settings, precision="float32").model.state_dict()
    assert graphed.replays
    graphed.off()
    truth = imr_fast.run_training(settings, precision="float32").model.state_dict()
    torch.testing.assert_close(found, truth, atol=1e-3 * (graphed.device == "cuda"), rtol=0)


@pytest.mark.parametrize(
    "settings", [{"muon_lr": 0.1}, {"optimizer": "muon", "method": "finetune", "init": "base"}]
)
def test_idle_settings_are_named(caplog, settings):
    imr_fast.run_training(TINY, steps=0, out="base")
    assert "muon" not in caplog.text
    imr_fast.run_training(TINY | settings, steps=1)
    assert "muon" in caplog.text
