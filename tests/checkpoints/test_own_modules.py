import copy
import warnings

import pytest
import torch
from torch import nn

import imr_fast
from imr_fast.core.model import Provenance, provenance_of, set_provenance, untie_head
from tests import outside
from tests.helpers import DT32, lively_dt


def tied():
    module = outside.module()
    module.head.weight = module.encode.weight
    module.register_buffer("mask", torch.tensor([True, False]))
    module.register_buffer("nothing", torch.zeros(0))
    return module


def test_tied_weights_come_back_tied():
    module, fresh = tied(), tied()
    imr_fast.save(torch.compile(module), "model")
    assert imr_fast.load("model", model=fresh) is fresh and not fresh.training
    assert fresh.head.weight is fresh.encode.weight
    torch.testing.assert_close(fresh.state_dict(), module.state_dict(), rtol=0, atol=0)


def test_a_model_that_does_not_fit_stays_as_it_was():
    untied, wider = tied(), tied()
    untied.head.weight = nn.Parameter(torch.zeros_like(untied.head.weight))
    wider.head = nn.Linear(outside.WIDTH, 9)
    for saved, message in [
        (untied, "ties"),
        (wider, "has shape"),
        (outside.module(), "is missing"),
    ]:
        imr_fast.save(saved, "model")
        module = tied()
        before = copy.deepcopy(module.state_dict())
        with pytest.raises(ValueError, match=message):
            imr_fast.load("model", model=module)
        torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_a_head_that_was_tuned_apart_from_its_embedding_loads_into_a_tied_model():
    tuned = tied()
    untie_head(tuned)
    tuned.head.weight.detach().add_(1)
    set_provenance(tuned, Provenance(head_tuned=True))
    imr_fast.save(tuned, "model")
    found = imr_fast.load("model", model=tied())
    torch.testing.assert_close(found.state_dict(), tuned.state_dict(), rtol=0, atol=0)


def test_a_built_in_model_can_be_filled_too():
    filled = imr_fast.load(DT32, model=lively_dt(32))
    torch.testing.assert_close(filled.state_dict(), imr_fast.load(DT32).state_dict())


def test_a_module_that_was_built_with_other_plain_values_is_warned_of():
    def make(gain):
        layer = nn.Linear(4, 4)
        return imr_fast.ImR(lambda s, x: gain * layer(s + x), nn.Linear(4, 3))

    imr_fast.save(make(0.5), "m")
    with warnings.catch_warnings(action="error"):
        imr_fast.load("m", model=make(0.5))
        imr_fast.load("m", model=make(0.5).bfloat16())
    with pytest.warns(UserWarning, match="plain values"):
        model = imr_fast.load("m", model=make(0.25))
    assert "plain values" in provenance_of(model).assumptions[0]


def test_a_module_with_lazy_layers_loads_without_a_warning():
    def make():
        return imr_fast.ImR(torch.add, nn.LazyLinear(3), start=torch.zeros_like, depth=2)

    module, x = make(), torch.randn(2, 4)
    expected = module(x).mean_logits
    imr_fast.save(module, "model")
    with warnings.catch_warnings(action="error"):
        loaded = imr_fast.load("model", model=make())
    torch.testing.assert_close(loaded(x).mean_logits, expected)
