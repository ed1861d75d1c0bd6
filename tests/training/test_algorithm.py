"""The pieces of an update, against cases small enough to check by eye."""

import copy
import math
import sys

import numpy as np
import pytest
import torch

import imr_fast
from imr_fast import distributed
from imr_fast.core.noise import seeds_for
from imr_fast.core.task import LabelledBatch, stablemax_scores
from imr_fast.data.dataset import DataSet, Part
from imr_fast.evaluation.preflight import Compatible
from imr_fast.tasks.mazes.task import Pixels
from imr_fast.tasks.sudoku.task import are_solutions
from imr_fast.training.algorithms import outer_step_limits, progressive_depths, with_stablemax
from imr_fast.training.data import Sampler, Stream
from imr_fast.training.optim import FlatOptimizer, lr_factor
from imr_fast.training.presets import resolve
from imr_fast.training.validation import validation_window
from tests.helpers import assert_same, python
from tests.training.runs import TINY, setup_of, trainer_of

DT = {"preset": "dt-imr", "data": "dt-mazes:size=5", "width": 4, "depth": 3, "grad_steps": 3}


def trainer(**changes):
    return trainer_of({**TINY, "precision": "float64", "backend": "reference", **changes})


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
    assert [lr_factor(resolve({"preset": "maze-imr"}), t) for t in (1, 1000, 2000, 10**5)] == [
        1 / 2000,
        0.5,
        1,
        1,
    ]
    run = trainer(optimizer="adam-atan2", warmup=4, prefix_lr=0.4, weight_decay=1.0, ema=0.75)
    run.model.prefix.data.fill_(2)
    head = run.model.head.detach().clone()
    run.advance()
    torch.testing.assert_close(
        run.model.prefix, 2 * (1 - 0.1) - 0.1 * run.optimizer.gradients["prefix"].sign()
    )
    trained, prefix = run.model.head.detach().clone(), run.model.prefix.detach().clone()
    with run.optimizer.averaged():
        torch.testing.assert_close(run.model.head, 0.75 * head + 0.25 * trained)
        assert torch.equal(run.model.prefix, prefix)
    assert torch.equal(run.model.head, trained) and not torch.equal(head, trained)


def test_stablemax_and_how_cells_are_weighted():
    logits = torch.tensor([2.0, 0.0, -1.0, 1.0], requires_grad=True)
    log_p = stablemax_scores(logits).log_softmax(-1)
    assert log_p.exp().tolist() == pytest.approx([3 / 6.5, 1 / 6.5, 0.5 / 6.5, 2 / 6.5])
    assert torch.autograd.gradcheck(stablemax_scores, logits.double(), atol=1e-4)

    target = torch.tensor([[0, -1], [0, 1]])  # each example counts alike
    batch = LabelledBatch(with_stablemax(imr_fast.Task()), target, target)
    loss = batch.loss(logits.expand(2, 2, 4)).sum()
    assert loss.item() == pytest.approx(-math.log(3 / 6.5) * 1.5 - math.log(1 / 6.5) * 0.5)
    image = torch.tensor([0.0, 1.0, 1.0]).expand(1, 3, 1, 3)  # and each open pixel
    loss = LabelledBatch(Pixels(), image, torch.zeros(1, 1, 3).long()).loss(torch.zeros(1, 2, 1, 3))
    assert loss.item() == pytest.approx(2 * math.log(2))


def test_a_term_of_the_loss_on_the_last_state_has_its_gradient(monkeypatch):
    monkeypatch.setattr(
        "imr_fast.training.algorithms.compute_loss", lambda out, *_: out.state[0].pow(3).sum()
    )
    run = trainer()
    run.advance()
    gradients = run.optimizer.gradients
    assert not gradients["head"].any() and any(each.any() for each in gradients.values())


def test_the_state_penalty_shrinks_the_last_state():
    def size(penalty):
        run = trainer(**DT, batch=4, lr=0.01, warmup=0, state_penalty=penalty)
        while run.step < 8:
            run.advance()
        x, _ = run.slots.examples()
        return run.model(x, depth=3, backend="reference").state.square().mean()

    assert size(1e4) < 0.1 * size(0)


def test_the_halting_rule():
    def share(wants, outer_step, **changes):
        settings = resolve({"preset": "maze-imr", "batch": 40_000, **changes})
        least, most = outer_step_limits(settings, 1)
        return ((wants & (outer_step >= least)) | (outer_step >= most)).mean()

    assert (share(False, 15), share(False, 16), share(True, 16)) == (0, 1, 1)
    assert (share(True, 1, exploration=0), share(True, 1, exploration=1)) == (1, 0)
    assert share(True, 1) == pytest.approx(0.9, abs=0.006)
    assert share(True, 2, exploration=1) == pytest.approx(
        1 / 15, abs=0.006
    )  # the minimum is 2 to 16
    assert share(True, 15, exploration=1) == pytest.approx(14 / 15, abs=0.006)
    assert share(False, 1, replace_probability=0.22) == pytest.approx(0.22, abs=0.01)


def test_slots_carry_their_states_until_they_are_refilled(monkeypatch):
    run = trainer(batch=3, lr=0, prefix_lr=0, noise=0)
    limits = np.array([[9, 9, 9], [9, 0, 9]])
    monkeypatch.setattr("imr_fast.training.algorithms.outer_step_limits", lambda *_: limits)
    before = run.slots.examples()[0]
    run.advance()
    run.slots.prefetch(1)
    x, carried = run.slots.examples()[0], [part.clone() for part in run.slots.state]
    assert (x == before).all(1).tolist() == [True, False, True]
    assert run.slots.outer_steps.tolist() == [1, 0, 1]
    figures = dict(zip(run.figures.names, run.figures.sums.tolist(), strict=True))
    assert (figures["ended"], figures["outer_steps"]) == (1, 1)
    run.advance()
    options = {
        "depth": 3,
        "noise": 0,
        "backend": "reference",
        "seeds": seeds_for(0, Stream.ROLLOUT, 2, range(3)),
    }
    on, anew = (run.model(x, state=state, **options).state[0] for state in (carried, None))
    torch.testing.assert_close(run.slots.state[0], torch.stack([on[0], anew[1], on[2]]))


def test_a_slot_gets_its_own_places_of_the_sequence_however_far_ahead_they_are_drawn():
    run = trainer(batch=3, replace_probability=0.7)
    sampler, slots = Sampler(run.model, run.setup.train, run.settings), run.slots
    for count in (1, 16, 16, 3, 16, 16):
        slots.prefetch(2 * slots.stretch)
        places = (3 * slots.known_finished + np.arange(3)).tolist()
        torch.testing.assert_close(slots.examples(), sampler.draw(places))
        run.advance(count)
    assert slots.known_finished.min() > 2 * slots.stretch


@pytest.mark.parametrize(
    ("name", "kind"),
    [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW), ("adam-atan2", imr_fast.AdamATan2)],
)
def test_the_flat_optimizers_equal_torchs_and_skip_what_the_loss_does_not_reach(name, kind):
    settings = resolve({"optimizer": name, "lr": 0.1, "weight_decay": 0.3, "clip": 2.0, "ema": 0.5})
    model = torch.nn.ParameterList([torch.randn(3, 2), torch.randn(()), torch.randn(2) * 1j])
    twin = copy.deepcopy(model)
    optimizer, theirs = (
        FlatOptimizer(model, settings),
        kind(twin[:2], 0.1, (0.9, 0.95), weight_decay=0.3),
    )
    for step in range(6):
        losses = [sum(w.sin().sum() for w in each[: 1 + step % 2]) for each in (model, twin)]
        optimizer.zero_grad(), optimizer.backward(losses[0]), optimizer.step(torch.tensor([1.0]))
        theirs.zero_grad(), losses[1].backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 2.0), theirs.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    moments = {f"{i}/{k}": v for i in range(2) for k, v in theirs.state[twin[i]].items()}
    torch.testing.assert_close(optimizer.state_dict(), moments, check_dtype=False)

    before = copy.deepcopy([model.state_dict(), optimizer.state_dict(), optimizer.ema])
    for factor in (torch.nan, 1.0):
        (
            optimizer.zero_grad(),
            optimizer.backward(factor * model[0].sum()),
            optimizer.step(torch.ones(1)),
        )
    after = [model.state_dict(), optimizer.state_dict(), optimizer.ema]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert optimizer.failed_at == 7


def test_the_projection_rests_while_no_example_is_new():
    run = trainer(**DT, replace_probability=0.0, weight_decay=0.1)
    run.advance(4)
    moments = run.optimizer.state_dict()
    assert (moments["projection.weight/step"], moments["recall.weight/step"]) == (2, 4)


@pytest.mark.parametrize(("bias", "outer_steps"), [(9.0, [0, 0, 0, 0]), (-9.0, [1, 2, 0, 1])])
def test_the_halting_head_ends_an_example(bias, outer_steps):
    run = trainer(exploration=0)
    run.model.halt_bias.data[0] = bias
    assert [(run.advance(), int(run.slots.outer_steps[0]))[1] for _ in range(4)] == outer_steps


def test_the_loss_of_deep_supervision():
    run = trainer(loss="softmax", readout="last")
    x, target = run.slots.examples()
    seeds = seeds_for(0, Stream.ROLLOUT, 1, run.slots.ids)
    out = run.model(x, depth=3, burn_in=2, grad_steps=2, seeds=seeds, backend="reference")
    halting = torch.nn.functional.softplus(out.halt_logit).mean()  # nothing is solved yet
    (torch.nn.functional.cross_entropy(out.last_logits.mT, target) + 0.5 * halting).backward()
    truth = {name: weight.grad for name, weight in run.model.named_parameters()}
    run.advance()
    assert_same(run.optimizer.gradients, truth, 1e-12)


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
    depth = settings.depth
    windows = (depth, settings.burn_in_for(depth, settings.burn_in)), validation_window(settings)
    for (depth, burn_in), (first, last) in zip(windows, (training, validation), strict=True):
        out = clock(None, torch.zeros(1), depth=depth, burn_in=burn_in)
        assert (out.mean_logits, out.last_logits) == ((first + last) / 2, last)


def test_progressive_training_draws_n_and_k():
    drawn = {progressive_depths(resolve({"depth": 3}), step) for step in range(100)}
    assert drawn == {(n, k) for n in range(3) for k in range(1, 4 - n)}


@pytest.mark.parametrize("depths", [(0, 2), (3, 1), (6, 1)])
def test_the_progressive_loss_in_segments(monkeypatch, depths):
    monkeypatch.setattr("imr_fast.training.algorithms.progressive_depths", lambda *_: depths)
    changes = {"preset": "dt-progressive", "depth": 7, "progressive_weight": 0.3, "micro_batch": 4}
    run, (n, k) = trainer(**DT | changes), depths
    x, target = run.slots.examples()
    answers = LabelledBatch(Pixels(), x, target)
    for share, depth, grad_steps in ((0.7, 7, 7), (0.3, n + k, k)):
        logits = run.model(x, depth=depth, grad_steps=grad_steps, backend="reference").last_logits
        (share * answers.loss(logits).sum() / answers.weight.sum()).backward()
    truth = {name: weight.grad for name, weight in run.model.named_parameters()}
    run.advance()
    assert_same(run.optimizer.gradients, truth, 1e-12)


def test_an_epoch_takes_one_member_of_each_group():
    rows = np.arange(9)[:, None]
    data = DataSet("groups", None, 9, [Part(rows, rows, groups=np.array([0, 3, 6, 9]))])
    drawn = (
        Sampler(None, Compatible(data, imr_fast.Task(), [], 9, True), resolve({}))
        .draw(list(range(90)))[0]
        .view(30, 3)
    )
    assert ((drawn // 3).sort().values == torch.arange(3)).all()
    assert len(drawn.unique()) == 9 and len((drawn // 3).unique(dim=0)) > 3


def test_augmented_sudoku_stays_solved():
    settings = resolve({**TINY, "data": "sudoku:size=6", "train_examples": 1})
    x, target = Sampler(None, setup_of(settings.stored()).train, settings).draw(list(range(20)))
    assert len(x.unique(dim=0)) == 20
    assert are_solutions(x.numpy() - 1, target.numpy() - 1).all()


CASES = [{"replace_probability": 0.4}, DT, DT | {"preset": "dt-progressive"}]


def third_gradient(case, **changes):
    run = trainer(**case, batch=5, **changes)
    run.advance(3)
    return {name: value.clone() for name, value in run.optimizer.gradients.items() if value.any()}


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
