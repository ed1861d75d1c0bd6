"""The benchmarks' plain models must do the same work as ours."""

import pytest
import torch

from benchmarks.plain import PlainDT, PlainEqR
from tests.helpers import batch_for, error, lively_dt, small_eqr


@pytest.mark.parametrize("kind", ["dt", "mixer", "attention"])
def test_same_logits_and_gradients(kind):
    model = lively_dt(8) if kind == "dt" else small_eqr(kind)
    x, options = batch_for(model), {"depth": 2, "grad_steps": 2}
    if kind != "dt":
        options |= {"state": tuple(torch.randn(2, 3, 13, 20)), "grad_steps": 1}
    plain = (PlainDT if kind == "dt" else PlainEqR)(model, torch.float32)(x, **options)
    ours = model(x, backend="reference", **options).mean_logits
    weights = [weight for name, weight in model.named_parameters() if "halt" not in name]
    found, truth = (torch.autograd.grad(logits.square().sum(), weights) for logits in (plain, ours))
    assert max(error(plain, ours), *map(error, found, truth)) < 1e-4
