import copy

import pytest
import torch

import imr_fast
from tests.helpers import batch_for, error, gradients, lively_dt, small_eqr

MODELS = {
    "mixer": small_eqr,
    "attention": lambda: small_eqr("attention", width=42, heads=3, prefix=0),
    "dt": lambda: lively_dt(10),
}


@pytest.mark.filterwarnings("ignore:falling back")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 2e-2), (torch.bfloat16, 0.15)]
)
def test_precisions_agree_with_float64(name, dtype, tolerance):
    model = MODELS[name]()
    x, options = batch_for(model), {"depth": 2, "grad_steps": 1, "seeds": torch.arange(3)}
    truth = copy.deepcopy(model).compute_in(torch.float64)(x, **options)
    out = model.compute_in(dtype)(x, **options)
    assert (truth.mean_logits.dtype, out.mean_logits.dtype) == (torch.float64, torch.float32)
    assert out.state[0].dtype == dtype
    assert error(out.mean_logits, truth.mean_logits) < tolerance
    assert {grad.dtype for grad in gradients(model, out).values()} == {torch.float32}


@pytest.mark.filterwarnings("ignore:falling back")
@pytest.mark.parametrize("name", MODELS)
def test_autocast_sets_the_arithmetic(name):
    model = MODELS[name]()
    x, options = batch_for(model), {"depth": 3, "grad_steps": 1, "seeds": torch.arange(3)}
    with torch.autocast("cpu", torch.bfloat16):
        out = model(x, **options)
    found = gradients(model, out)
    expected = model.compute_in(torch.bfloat16)(x, **options)
    assert torch.equal(out.mean_logits, expected.mean_logits)
    torch.testing.assert_close(found, gradients(model, expected))


def test_noise_is_on_only_in_train_mode():
    model = small_eqr()
    x = batch_for(model)
    state = model(x, depth=1).state

    def repeatable(**options):
        first, second = (model(x, depth=1, state=state, **options).last_logits for _ in range(2))
        return torch.equal(first, second)

    assert repeatable() and not repeatable(noise=0.01)
    model.train()
    assert not repeatable() and repeatable(noise=0) and repeatable(seeds=torch.arange(3))


def test_a_generator_repeats_the_start_and_leaves_the_global_stream():
    model = small_eqr()
    x = batch_for(model)
    before = torch.get_rng_state()
    a, b, c = (model(x, depth=1, generator=torch.Generator().manual_seed(s)) for s in (1, 1, 2))
    assert torch.equal(a.last_logits, b.last_logits) and not torch.equal(
        a.last_logits, c.last_logits
    )
    assert torch.equal(before, torch.get_rng_state())


def test_initial_weights():
    model = imr_fast.EqR("maze")
    down = model.layers[0].down * 512**0.5
    assert down.std().item() == pytest.approx(1, abs=0.01)
    assert down.abs().max().item() == pytest.approx(2.2737, abs=0.005)
    assert not model.prefix.any() and not model.halt_weight.any() and (model.halt_bias == -5).all()


@pytest.mark.parametrize("name", MODELS)
def test_arguments_and_earlier_outputs_are_never_overwritten(name):
    model = MODELS[name]()
    x = batch_for(model)
    first = model(x, depth=2, seeds=torch.arange(3))
    kept = copy.deepcopy((x, first.state, first.mean_logits, first.last_logits))
    second = model(x, depth=3, state=first.state)
    torch.testing.assert_close(
        (x, first.state, first.mean_logits, first.last_logits), kept, rtol=0, atol=0
    )
    whole = model(x, depth=5, burn_in=2, seeds=torch.arange(3))
    assert torch.equal(second.mean_logits, whole.mean_logits)


@pytest.mark.parametrize("name", MODELS)
def test_a_write_through_data_is_seen(name):
    model = MODELS[name]()
    x, options = batch_for(model), {"depth": 1, "seeds": torch.arange(3)}
    model(x, **options)
    for weight in model.parameters():
        weight.data.mul_(0.5)
    assert (
        error(model(x, **options).last_logits, model(x, backend="reference", **options).last_logits)
        < 1e-4
    )


ONES = torch.ones(2, 11, dtype=torch.long)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (ONES[:, :5], {}, r"shape \(batch, 11\), not \(2, 5\)"),
        (ONES[0], {}, "shape"),
        (ONES[:0], {}, "shape"),
        (ONES.tolist(), {}, "must be a tensor"),
        (ONES.float(), {}, "integer tokens"),
        (ONES * 6, {}, r"x\[0, 0\] is token 6"),
        (-ONES, {}, "token -1"),
        (ONES, {"depth": 0}, "depth must be from 1"),
        (ONES, {"depth": 10**12}, "depth must be from 1"),
        (ONES, {"depth": 2.5}, "whole number"),
        (ONES, {"depth": 4, "burn_in": 4}, "burn_in"),
        (ONES, {"depth": 4, "burn_in": -1}, "burn_in"),
        (ONES, {"depth": 4, "grad_steps": 5}, "grad_steps"),
        (ONES, {"noise": float("nan")}, "noise"),
        (ONES, {"backend": "fast"}, "backend must be one of"),
        (ONES, {"state": torch.zeros(2, 13, 20)}, r"\(high, low\)"),
        (ONES, {"state": (torch.zeros(2, 13, 20), torch.zeros(1, 13, 20))}, "the low state"),
        (ONES, {"seeds": torch.arange(3)}, "seeds"),
    ],
)
def test_bad_input_to_eqr(x, options, message):
    with pytest.raises(ValueError, match=message):
        small_eqr()(x, **options)


def test_bad_input_to_dt():
    model = imr_fast.DeepThinking(8)
    with pytest.raises(ValueError, match=r"shape \(batch, 3, height, width\)"):
        model(torch.zeros(1, 5, 5, 3))
    with pytest.raises(ValueError, match="state must have shape"):
        model(torch.zeros(1, 3, 5, 5), state=torch.zeros(1, 8, 5, 4))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"width": 0}, "width"),
        ({"heads": 5}, "divide"),
        ({"width": 24}, "even"),
        ({"depth": 3}, "no size"),
    ],
)
def test_bad_sizes(sizes, message):
    with pytest.raises(ValueError, match=message):
        imr_fast.EqR("maze", **sizes)


@pytest.mark.parametrize("backend", ["reference", "native"])
@pytest.mark.parametrize("name", MODELS)
def test_a_non_finite_state_is_reported_and_stays_in_its_example(name, backend):
    model = MODELS[name]()
    x = batch_for(model)
    state = model(x, depth=1).state
    clean = model(x, depth=3, state=state, backend=backend)
    (state if name == "dt" else state[1])[0, 1, 1] = torch.inf
    with pytest.warns(RuntimeWarning, match="1 of 3 examples turned non-finite"):
        out = model(x, depth=3, state=state, backend=backend)
    assert out.finite.tolist() == [False, True, True]
    assert torch.equal(out.mean_logits[1:], clean.mean_logits[1:])


@pytest.mark.parametrize("mixing", ["mixer", "attention"])
def test_the_layers_forward_is_the_shared_network(mixing):
    model = small_eqr(mixing, layers=2, low_updates=1, damping=1.0)
    x = batch_for(model)
    high, low = torch.randn(2, *model.embed(x).shape)
    network = torch.nn.Sequential(*model.layers)
    new_low = network(low + (high + model.embed(x)))
    found = model(x, depth=1, state=(high, low), backend="reference").state
    torch.testing.assert_close(found, (network(high + new_low), new_low))
