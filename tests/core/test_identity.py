import copy
import dataclasses
import types

import pytest
import torch
from torch import nn

import imr_fast
from imr_fast.core.identity import code_identity, model_identity
from imr_fast.core.model import Provenance, head_parameters, set_provenance, untie_head
from tests.helpers import lively_dt, python, small_eqr, with_other_head

OFFSET = 0.0


@dataclasses.dataclass
class Options:
    gains: tuple = (1, 2)
    kinds: frozenset = frozenset({"a", "b", "c"})


class Step(nn.Module):
    def __init__(self, gain, activation, options, eps):
        super().__init__()
        self.gain, self.activation, self.options = gain, activation, options
        self.layer, self.norm = nn.Linear(2, 2), nn.LayerNorm(2, eps)
        self.cache = None

    def forward(self, state, x):
        self.cache = torch.ones_like(x)
        return self.norm(self.gain * self.activation(self.layer(state)) + x + OFFSET)


def own(gain=1, activation=torch.tanh, options=None, eps=0.1, scale=1.0, shift=0.0, **others):
    torch.manual_seed(0)
    step, shifts = Step(gain, activation, options or Options(), eps), torch.full((2,), shift)
    parts = {"encode": lambda x: scale * x + shifts, "start": torch.zeros_like}
    return imr_fast.ImR(step, nn.Linear(2, 2), **parts, **others)


@pytest.mark.parametrize(
    "change",
    [
        {"gain": -1},
        {"activation": torch.relu},
        {"activation": nn.ReLU()},
        {"options": Options(gains=(1, 3))},
        {"eps": 0.2},
        {"scale": 2.0},
        {"shift": 1.0},
    ],
)
def test_every_plain_value_counts(change):
    assert model_identity(own(**change)) != model_identity(own()) == model_identity(own())


@pytest.mark.parametrize("build", [own, small_eqr, lambda: lively_dt(4)])
def test_what_counts_and_what_does_not(build):
    model = build()
    identity, trajectory = model_identity(model), model_identity(model, head=False)
    imr_fast.save(model, "saved")
    same = [imr_fast.load("saved", model=build()), copy.deepcopy(model).double().train()]
    assert {model_identity(other) for other in same} == {identity}

    tuned, remembering = with_other_head(model), copy.deepcopy(model)
    set_provenance(remembering, Provenance(task="sudoku"))
    for other in (tuned, remembering):
        assert model_identity(other) != identity and model_identity(other, head=False) == trajectory

    architecture = model_identity(model, weights=False)
    next(model.parameters()).data.add_(1)
    assert model_identity(model, head=False) != trajectory
    assert model_identity(model, weights=False) == architecture


def test_neither_running_nor_compiling_nor_a_default_depth_counts():
    model = own(depth=5, lean=False)
    torch.compile(model)
    model(torch.ones(3, 2))
    assert model_identity(model) == model_identity(own())


def test_neither_a_count_of_calls_nor_a_hook_counts():
    calls = 0

    def step(state, x):
        nonlocal calls
        calls += 1
        return state + x

    model = imr_fast.ImR(step, nn.Linear(2, 2), start=torch.zeros_like)
    before = model_identity(model), code_identity(model)
    model.head.register_forward_hook(lambda *_: None)
    model(torch.ones(3, 2))
    assert (model_identity(model), code_identity(model)) == before


def test_code_and_its_globals_have_an_identity_of_their_own(monkeypatch):
    steps = (lambda s, x: s + x), (lambda s, x: s + x), (lambda s, x: s - x)
    first, same, other = (code_identity(imr_fast.ImR(step, torch.clone)) for step in steps)
    assert first == same != other
    before = code_identity(own())
    monkeypatch.setitem(globals(), "OFFSET", 1.0)
    assert code_identity(own()) != before

    holders = [types.SimpleNamespace(content=step) for step in steps]
    assert code_identity(holders[0]) == code_identity(holders[1]) != code_identity(holders[2])

    def metric(limits):
        return lambda logits, target: logits > limits

    assert code_identity(metric(torch.ones(1))) != code_identity(metric(torch.zeros(1)))


def test_another_process_finds_the_same():
    both = "model_identity(own()), code_identity(own())"
    printed = python("-c", f"from tests.core.test_identity import *; print({both})")
    assert printed.split() == [model_identity(own()), code_identity(own())]


@pytest.mark.parametrize("how", ["weight", "memory", "closure"])
def test_a_tied_head_gets_its_own_copy(how):
    embedding, linear = nn.Embedding(3, 2), nn.Linear(2, 3, bias=False)
    linear.weight = embedding.weight
    if how == "memory":
        linear.weight = nn.Parameter(embedding.weight.data)
    head = linear if how != "closure" else lambda s: s @ embedding.weight.T
    model = imr_fast.ImR(torch.add, head, encode=embedding, start=torch.zeros_like)
    x, trajectory = torch.arange(3), model_identity(model, head=False)
    before = model(x)
    untie_head(model)
    assert torch.equal(model(x).mean_logits, before.mean_logits)
    (weight,) = head_parameters(model, tied=False)
    weight.data.zero_()
    assert torch.equal(model(x).state, before.state) and not model(x).mean_logits.any()
    assert weight in set(model.parameters()) and model_identity(model, head=False) == trajectory
