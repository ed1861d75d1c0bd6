"""The pieces of an update, against cases small enough to check by eye."""

import math
import sys

import numpy as np
import pytest
import torch

import imr_fast
from imr_fast import distributed
from imr_fast.core.answers import Answers
from imr_fast.core.task import stablemax_scores
from imr_fast.data.dataset import DataSet, Part
from imr_fast.evaluation.fitting import Fit
from imr_fast.tasks.mazes.task import Pixels
from imr_fast.tasks.sudoku.grids import is_solution
from imr_fast.training.methods import halts
from imr_fast.training.optimizers import rate_factor
from imr_fast.training.resolve import resolve
from imr_fast.training.sampler import Sampler
from imr_fast.training.setup import set_up
from imr_fast.training.supplied import Supplied
from imr_fast.training.trainer import Trainer
from imr_fast.training.validation import validation_window
from tests.helpers import TINY, assert_same, gloo_threads, python

DT = {"preset": "dt-imr", "data": "dt-mazes:size=5", "width": 4, "depth": 3, "grad_steps": 3}


def trainer(**changes):
    settings = resolve({**TINY, "precision": "float64", "backend": "reference", **changes})
    return Trainer(settings, set_up(settings, Supplied(), torch.device("cpu")))


def test_adam_atan2():
    weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    optimizer, steps = imr_fast.AdamATan2([weight], lr=0.1, betas=(0.9, 0.95), weight_decay=0), []
    for _ in range(200):
        before, weight.grad = weight.item(), torch.full_like(weight, 3e-9)
        optimizer.step()
        steps.append((before - weight.item()) / 0.1)
    assert [steps[0], steps[9], steps[-1]] == pytest.approx([0.997, 0.886, 0.785], abs=5e-4)
    weight.data.fill_(1), weight.grad.zero_()
    imr_fast.AdamATan2([weight], lr=0.1, weight_decay=2).step()
    assert weight.item() == pytest.approx(0.8)


def test_warm_up_the_prefix_and_the_ema():
    assert [rate_factor(resolve({"preset": "maze-imr"}), t) for t in (1, 1000, 2000, 10**5)] == [
        1 / 2000,
        0.5,
        1,
        1,
    ]
    run = trainer(optimizer="adam-atan2", warmup=4, prefix_lr=0.4, weight_decay=1.0, ema=0.75)
    run.model.prefix.data.fill_(2)
    head = run.model.head.detach().clone()
    run.update()
    torch.testing.assert_close(run.model.prefix, 2 * (1 - 0.1) - 0.1 * run.model.prefix.grad.sign())
    trained, prefix = run.model.head.detach().clone(), run.model.prefix.detach().clone()
    with run.averaged():
        torch.testing.assert_close(run.model.head, 0.75 * head + 0.25 * trained)
        assert torch.equal(run.model.prefix, prefix)
    assert torch.equal(run.model.head, trained) and not torch.equal(head, trained)


def test_stablemax_and_how_cells_are_weighted():
    logits = torch.tensor([2.0, 0.0, -1.0, 1.0], requires_grad=True)
    log_p = stablemax_scores(logits).log_softmax(-1)
    assert log_p.exp().tolist() == pytest.approx([3 / 6.5, 1 / 6.5, 0.5 / 6.5, 2 / 6.5])
    assert torch.autograd.gradcheck(stablemax_scores, logits.double(), atol=1e-4)

    target = torch.tensor([[0, -1], [0, 1]])  # each example counts alike
    task = imr_fast.Task()
    task._stablemax = True
    loss = Answers(task, target, target).loss(logits.expand(2, 2, 4)).sum()
    assert loss.item() == pytest.approx(-math.log(3 / 6.5) * 1.5 - math.log(1 / 6.5) * 0.5)
    image = torch.tensor([0.0, 1.0, 1.0]).expand(1, 3, 1, 3)  # and each open pixel
    loss = Answers(Pixels(), image, torch.zeros(1, 1, 3).long()).loss(torch.zeros(1, 2, 1, 3))
    assert loss.item() == pytest.approx(2 * math.log(2))


def test_the_halting_rule():
    def share(wants, outer_step, **changes):
        settings = resolve({"preset": "maze-imr", "batch": 40_000, **changes})
        return halts(
            np.full(40_000, wants), np.full(40_000, outer_step), np.arange(40_000), settings, 1
        ).mean()

    assert (share(False, 15), share(False, 16), share(True, 16)) == (0, 1, 1)
    assert (share(True, 1, exploration=0), share(True, 1, exploration=1)) == (1, 0)
    assert share(True, 1) == pytest.approx(0.9, abs=0.006)
    assert share(True, 2, exploration=1) == pytest.approx(
        1 / 15, abs=0.006
    )  # the minimum is 2 to 16
    assert share(True, 15, exploration=1) == pytest.approx(14 / 15, abs=0.006)
    assert share(False, 1, replace_probability=0.22) == pytest.approx(0.22, abs=0.01)


def test_slots_carry_their_states_until_they_are_refilled(monkeypatch):
    run = trainer(batch=3)
    monkeypatch.setattr(
        "imr_fast.training.methods.halts", lambda *_: np.array([False, True, False])
    )
    before = run.slots.trajectory.x.clone()
    figures = run.update()
    assert (run.slots.trajectory.x == before).all(1).tolist() == [True, False, True]
    assert run.slots.outer_steps.tolist() == [1, 0, 1] and (
        figures["ended"],
        figures["outer_steps"],
    ) == (1, 1)
    start = run.slots.trajectory.reseed(run.slots.seeds(2)).loop.state
    for new, carried in zip(start, run.slots.trajectory.state, strict=True):
        assert (new == carried).flatten(1).all(1).tolist() == [
            True,
            False,
            True,
        ] and not new.requires_grad


@pytest.mark.parametrize(("bias", "outer_steps"), [(9.0, [0, 0, 0, 0]), (-9.0, [1, 2, 0, 1])])
def test_the_halting_head_ends_an_example(bias, outer_steps):
    run = trainer(exploration=0)
    run.model.halt_bias.data[0] = bias
    assert [(run.update(), run.slots.outer_steps[0])[1] for _ in range(4)] == outer_steps


def test_the_loss_of_deep_supervision():
    run = trainer(loss="softmax", readout="last")
    x, target = run.slots.trajectory.x.clone(), run.slots.target.clone()
    out = run.model(
        x, depth=3, burn_in=2, grad_steps=2, seeds=run.slots.seeds(1), backend="reference"
    )
    halting = torch.nn.functional.softplus(out.halt_logit).mean()  # nothing is solved yet
    (torch.nn.functional.cross_entropy(out.last_logits.mT, target) + 0.5 * halting).backward()
    truth = {name: weight.grad for name, weight in run.model.named_parameters()}
    run.accumulate()
    assert_same({name: weight.grad for name, weight in run.model.named_parameters()}, truth, 1e-12)


@pytest.mark.parametrize(
    ("preset", "readout", "training", "validation"),
    [
        ("maze-imr", "mean", (1, 36), (541, 576)),
        ("maze-imr", "last", (36, 36), (576, 576)),
        ("dt-finetune", "mean", (85, 384), (1, 384)),
        ("dt-finetune", "last", (384, 384), (384, 384)),
    ],
)
def test_the_averaging_windows(preset, readout, training, validation):
    settings = resolve({"preset": preset, "readout": readout, "init": "model"})
    clock = imr_fast.ImR(lambda s, x: s + 1, lambda s: s)
    windows = settings.averaging(settings.depth, settings.burn_in), validation_window(settings)
    for options, (first, last) in zip(windows, (training, validation), strict=True):
        out = clock(None, torch.zeros(1), **options)
        assert (out.mean_logits, out.last_logits) == ((first + last) / 2, last)


def test_progressive_training_draws_n_and_k(monkeypatch):
    run, terms = trainer(**DT | {"preset": "dt-progressive"}), set()
    monkeypatch.setattr(
        "imr_fast.training.methods._one_pass", lambda update, drawn: terms.update(drawn)
    )
    for _ in range(100):
        run.update()
    assert terms == {(0.99, 3, 0, 3)} | {
        (0.01, n + k, n, k) for n in range(3) for k in range(1, 4 - n)
    }


def test_an_epoch_takes_one_member_of_each_group():
    rows = np.arange(9)[:, None]
    data = DataSet("groups", None, 9, [Part(rows, rows, groups=np.array([0, 3, 6, 9]))])
    drawn = (
        Sampler(Fit(data, imr_fast.Task(), [], 9, True), resolve({}))
        .draw(list(range(90)))[0]
        .view(30, 3)
    )
    assert ((drawn // 3).sort().values == torch.arange(3)).all()
    assert len(drawn.unique()) == 9 and len((drawn // 3).unique(dim=0)) > 3


def test_augmented_sudoku_stays_solved():
    settings = resolve({**TINY, "data": "sudoku:size=6", "train_examples": 1})
    x, target = Sampler(set_up(settings, Supplied(), torch.device("cpu")).train, settings).draw(
        list(range(20))
    )
    assert len(x.unique(dim=0)) == 20
    assert all(is_solution(a.numpy() - 1, b.numpy() - 1) for a, b in zip(x, target, strict=True))


CASES = [{"replace_probability": 0.4}, DT, DT | {"preset": "dt-progressive"}]


def third_gradient(case, **changes):
    run = trainer(**case, batch=5, **changes)
    for _ in range(3):
        run.update()
    return {
        name: weight.grad
        for name, weight in run.model.named_parameters()
        if weight.grad is not None
    }


@pytest.mark.parametrize("case", CASES)
def test_micro_batches_give_the_full_batchs_gradient(case):
    assert_same(third_gradient(case, micro_batch=2), third_gradient(case), 1e-9)


def test_two_processes_give_the_full_batchs_gradient():
    python(__file__, "gradients.pt", processes=2)
    for case, found in zip(CASES, torch.load("gradients.pt"), strict=True):
        assert_same(found, third_gradient(case), 1e-9)


if __name__ == "__main__":
    with distributed.joined(torch.device("cpu")):
        assert distributed.world_size() == 2
        results = [third_gradient(case) for case in CASES]
        distributed.on_first(lambda: torch.save(results, sys.argv[1]))
    assert not gloo_threads()
