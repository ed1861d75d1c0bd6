"""Recomputation gives plain autograd's gradient, or an error from backward()."""

import contextlib
import copy
import random

import pytest
import torch
from torch import nn
from torch.func import functional_call

import imr_fast
from tests import outside
from tests.helpers import assert_same, batch_for, gradients, lively_dt, small_eqr


class Holder(nn.Module):
    """Calls another's Reasoner, which has no forward of its own."""

    def __init__(self):
        super().__init__()
        self.inner = outside.Relaxation()

    def forward(self, x, **options):
        return imr_fast.rollout(self.inner, x, **options)


def case(name):
    if name == "module":
        return outside.module(), outside.running_maxima(3)[0]
    if name == "reasoner":
        return Holder(), torch.rand(3, 2)
    model = small_eqr() if name == "eqr" else lively_dt(4)
    return model, batch_for(model)


NAMES = ["eqr", "dt", "module", "reasoner"]
SEEDS = torch.arange(3)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("grad_steps", [0, 2, 4])
def test_a_weight_that_changes_before_the_backward_pass(name, grad_steps):
    model, x = case(name)
    options = {"depth": 4, "grad_steps": grad_steps, "seeds": SEEDS}
    truth = gradients(model, model(x, **options))
    for weight in model.parameters():
        out, kept = model(x, **options), weight.detach().clone()
        weight.detach().mul_(1.0001)
        try:
            found = gradients(model, out)
        except RuntimeError as error:
            assert "inplace operation" in str(error)
        else:
            assert_same(found, truth, 0)
        weight.detach().copy_(kept)


@pytest.mark.parametrize("name", NAMES)
def test_seeds_that_change_before_the_backward_pass(name):
    (model, x), seeds = case(name), SEEDS.clone()
    options = {"depth": 4, "grad_steps": 2, "noise": 0.3, "seeds": seeds}
    truth, out = gradients(model, model(x, **options)), model(x, **options)
    seeds += 1
    assert_same(gradients(model, out), truth, 0)


def linear_module(change):
    mix, head = nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    module = imr_fast.ImR(lambda s, x: (mix(s) + change(x)).tanh(), head, start=torch.zeros_like)
    return module, nn.ModuleList([mix, head])


@pytest.mark.parametrize("grad_steps", [0, 2, 60])
@pytest.mark.parametrize("kind", ["input", "generator", "random", "attribute", "data"])
def test_a_second_pass_that_would_differ_raises(kind, grad_steps):
    generator, scale, x = torch.Generator(), [1.0], torch.randn(2, 3)
    changes = {
        "generator": lambda x: x + 0.1 * torch.randn(x.shape, generator=generator),
        "random": lambda x: x * random.random(),
    }
    module, weights = linear_module(changes.get(kind, lambda x: x * scale[0]))
    out = module(x, depth=60, grad_steps=grad_steps)
    if kind == "input":
        x += 1
    elif kind == "attribute":
        scale[0] = 1.01
    elif kind == "data":
        weights[0].bias.data += 0.01
    with pytest.raises(RuntimeError, match=r"inplace operation|pass lean=False"):
        out.mean_logits.sum().backward()


def test_training_checks_its_first_recomputation():
    model, generator = outside.module(), torch.Generator()
    model.step.register_forward_hook(lambda _, __, s: s + torch.rand(s.shape, generator=generator))
    with pytest.raises(RuntimeError, match="recomputed"):
        imr_fast.run_training(model=model, data=outside.running_maxima(9), lean=True, steps=1)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("way", ["leaves", "computed", "torch.func.grad"])
def test_functional_call(name, way):
    model, x = case(name)
    other, options = copy.deepcopy(model), {"depth": 5, "grad_steps": 2, "seeds": SEEDS}
    for weight in other.parameters():
        weight.detach().mul_(0.5)
    other(x, **options).mean_logits.sin().sum().backward()
    truth = {n: w.grad for n, w in other.named_parameters() if w.grad is not None}
    lent = {n: w.detach().clone().requires_grad_() for n, w in other.named_parameters()}

    def loss(weights):
        weights = {n: 1 * w for n, w in weights.items()} if way == "computed" else weights
        return functional_call(model, weights, (x,), options).mean_logits.sin().sum()

    if way == "torch.func.grad":
        found = torch.func.grad(loss)(lent)
    else:
        loss(lent).backward()
        found = {n: w.grad for n, w in lent.items()}
    assert_same({n: found[n] for n in truth}, truth, 1e-4)
    assert all(weight.grad is None for weight in model.parameters())


def test_a_random_start_follows_each_examples_seed():
    module = imr_fast.ImR(lambda s, x: s, torch.clone, start=torch.randn_like, depth=1)

    def starts(*seeds):
        return module(torch.zeros(len(seeds), 4), seeds=torch.tensor(seeds)).state

    before = torch.get_rng_state()
    assert torch.equal(starts(5, 6, 7)[1:], starts(6, 7)) and len(starts(5, 6).unique()) == 8
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.uint8, "gradient"])
def test_inputs_of_any_dtype_work_or_are_refused(name, dtype):
    model, x = case(name)
    model, x = getattr(model, "inner", model), x.round() if x.is_floating_point() else x
    y = model.predict(imr_fast.rollout(model, x, depth=1).mean_logits, x)
    truth = imr_fast.run_evaluation(model, (x, y), depth=2)
    odd = x.float().requires_grad_() if dtype == "gradient" else x.to(dtype)
    is_refused = odd.is_floating_point() != x.is_floating_point() and name != "dt"
    with (
        pytest.raises(ValueError, match="does not fit") if is_refused else contextlib.nullcontext()
    ):
        assert imr_fast.run_evaluation(model, (odd, y), depth=2).rows == truth.rows
