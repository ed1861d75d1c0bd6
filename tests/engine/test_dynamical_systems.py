"""Observables and Lyapunov exponents, on maps for which they are known."""

import math

import pytest
import torch
from torch.utils._pytree import tree_map

import imr_fast
from imr_fast.errors import InputError
from tests.helpers import assert_same, batch_for, gradients, lively_dt, small_eqr


def system(step):
    return imr_fast.ImR(step, lambda state: state, start=lambda x: x, grad_steps=None)


LOGISTIC = system(lambda s, x: 4 * s * (1 - s))
HENON = system(lambda s, x: torch.stack([1 - 1.4 * s[:, 0] ** 2 + s[:, 1], 0.3 * s[:, 0]], 1))


def linear(matrix):
    return system(lambda s, x: s @ torch.tensor(matrix, dtype=torch.float64).T)


def test_the_logistic_maps_moments():
    observe = {"x": lambda s: s[:, 0], "x²": torch.square, "left": lambda s: s < 0.25}
    out = LOGISTIC(torch.rand(8, 1).double(), depth=8000, observe=observe)
    assert out.series == {} and out.means["x²"].shape == (8, 1)
    for name, truth in {"x": 1 / 2, "x²": 3 / 8, "left": 1 / 3}.items():
        assert out.means[name].mean() == pytest.approx(truth, abs=0.005)


@pytest.mark.parametrize(("every", "depths"), [(1, range(1, 11)), (3, [3, 6, 9]), (11, [])])
def test_the_depths_that_are_averaged_and_recorded(every, depths):
    clock = system(lambda s, x: s.add_(1))
    out = clock(
        torch.zeros(2, 1), depth=10, burn_in=4, observe={"t": lambda s: s}, record_every=every
    )
    assert out.means["t"].tolist() == [[7.5]] * 2
    assert out.series["t"].shape == (len(depths), 2, 1)
    assert out.series["t"][:, 0, 0].tolist() == list(depths)
    assert tree_map(torch.Tensor.double, out).series["t"].dtype == torch.float64


def test_a_mean_in_16_bits_does_not_stall():
    out = system(lambda s, x: s)(torch.ones(1, 1).bfloat16(), depth=1024, observe={"s": torch.abs})
    assert out.means["s"].item() == 1


@pytest.mark.parametrize("build", [small_eqr, lambda: lively_dt(16)])
@pytest.mark.parametrize(("grad_steps", "lean"), [(0, True), (2, True), (2, False), (52, True)])
def test_observing_changes_nothing_and_counts_each_state_once(build, grad_steps, lean):
    model = build()
    x, depth = batch_for(model, 2, (4, 5)), max(5, grad_steps)
    options = {"depth": depth, "seeds": torch.arange(2), "noise": 0.01}
    observe = {
        "size": lambda state: state[0].abs().mean() if type(state) is tuple else state.mean()
    }
    training = {**options, "grad_steps": grad_steps, "lean": lean}
    out = model(x, **training, observe=observe, record_every=1)
    assert_same(gradients(model, out), gradients(model, model(x, **training)), 1e-5)
    states = [model(x, **options | {"depth": each}).state for each in (2, 5)]
    found = out.series["size"]
    torch.testing.assert_close(found[[1, 4]], torch.stack([*map(observe["size"], states)]))
    torch.testing.assert_close(out.means["size"], found.mean())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observe": torch.square}, "must map names to functions"),
        ({"record_every": 2}, "must map names to functions"),
        ({"observe": {"a": torch.square}, "record_every": 0}, "record_every"),
        ({"observe": {"a": lambda s: 1.0}}, "'a' must return a tensor"),
        ({"observe": {"a": lambda s: s[s > 0.5]}}, "'a' must keep its shape"),
    ],
)
def test_bad_observables(options, message):
    with pytest.raises(InputError, match=message):
        LOGISTIC(torch.rand(50, 1), depth=9, **options)


def test_the_henon_maps_exponents():
    found = imr_fast.lyapunov(
        HENON, 0.1 * torch.rand(32, 2).double(), depth=1100, burn_in=100, count=2
    )
    assert found.mean(0).tolist() == pytest.approx([0.419, -1.623], abs=0.01)
    assert found.sum(1).tolist() == pytest.approx([math.log(0.3)] * 32)


@pytest.mark.parametrize(
    ("matrix", "burn_in", "sizes"),
    [
        ([[0.5, 0, 0], [0, -1.25, 0], [0, 0, 0.9]], 0, [1.25, 0.9, 0.5]),
        ([[0.5, 0, 0], [0, -1.25, 0], [0, 0, 0.9]], 80, [1.25]),
        ([[0.3, 0, 0], [2, 0.9, 0], [1, -1, 0.6]], 80, [0.9, 0.6]),
        ([[0, -0.5], [0.5, 0]], 0, [0.5, 0.5]),
    ],
)
def test_a_linear_maps_exponents_are_exact(matrix, burn_in, sizes):
    x, options = torch.ones(2, len(matrix)).double(), {"burn_in": burn_in, "count": len(sizes)}
    with torch.inference_mode():
        found = imr_fast.lyapunov(linear(matrix), x.clone(), depth=burn_in + 20, **options)
    assert found.exp().tolist() == [pytest.approx(sizes, abs=1e-10)] * 2


def test_a_vector_that_dies_in_the_burn_in_starts_again():
    model = system(lambda s, x: 0.5 * s.relu() + 1)
    assert imr_fast.lyapunov(model, -torch.ones(1, 3), depth=4).item() == -math.inf
    found = imr_fast.lyapunov(model, -torch.ones(1, 3), depth=4, burn_in=1)
    assert found.item() == pytest.approx(math.log(0.5))


@pytest.mark.parametrize("mixing", ["mixer", "attention"])
def test_eqrs_exponents_add_up_to_the_growth_of_volume(mixing):
    """Unlike the largest alone, their sum is exact after any number of steps."""
    model = small_eqr(mixing, cells=2, prefix=1, width=4, damping=0.5).double()
    x, state = batch_for(model, 1), torch.randn(24, dtype=torch.float64)

    def pair(states):
        return states.view(-1, 2, 3, 4).unbind(1)

    def step(states):
        return torch.stack(model(x.expand(len(states), -1), depth=1, state=pair(states)).state, 1)

    found, growth = imr_fast.lyapunov(model, x, depth=4, burn_in=0, state=pair(state), count=24), 0
    for _ in range(4):
        offsets = 1e-6 * torch.eye(24, dtype=torch.float64)
        jacobian = (step(state + offsets) - step(state - offsets)).flatten(1) / 2e-6
        growth, state = growth + jacobian.slogdet()[1] / 4, step(state[None]).flatten()
    assert found.sum() == pytest.approx(float(growth), abs=1e-4)


def test_deep_thinking_agrees_with_two_nearby_trajectories():
    model = lively_dt(4).double()
    x, seeds = batch_for(model, 2, (4, 5)), torch.arange(2)
    start = model(x, depth=1, seeds=seeds).state
    found = imr_fast.lyapunov(model, x, depth=90, burn_in=60, state=start)

    def parts(state):
        return state if type(state) is tuple else (state,)

    def norm(state):
        return torch.cat([part.flatten(1) for part in parts(state)], 1).norm(dim=1)

    def scaled(state, factor):
        return tree_map(lambda part: part * factor.view(-1, *[1] * (part.dim() - 1)), state)

    state, offset, growth = start, tree_map(torch.randn_like, start), []
    for _ in range(90):
        size = 1e-7 * norm(state)
        near = tree_map(torch.add, state, scaled(offset, size / norm(offset)))
        state, near = (model(x, depth=1, state=each).state for each in (state, near))
        offset = tree_map(torch.sub, near, state)
        growth.append((norm(offset) / size).log())
    torch.testing.assert_close(found[:, 0], torch.stack(growth[60:]).mean(0), atol=0.02, rtol=0)


def test_an_exponent_does_not_depend_on_the_batch():
    model = small_eqr().double()
    x, seeds = batch_for(model), torch.arange(3)
    together = imr_fast.lyapunov(model, x, depth=5, count=2, seeds=seeds, noise=0.1)
    alone = imr_fast.lyapunov(model, x[2:], depth=5, count=2, seeds=seeds[2:], noise=0.1)
    torch.testing.assert_close(together[2:], alone)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    ("model", "x", "options", "message"),
    [
        (HENON, torch.zeros(1, 2), {"count": 3}, "a state of 2 values"),
        (HENON, torch.zeros(1, 2), {"burn_in": 4}, "burn_in"),
        (system(lambda s, x: s.detach() / 2), torch.ones(1, 2), {}, "differentiate twice"),
        (system(lambda s, x: s + 1), torch.ones(1, 2).long(), {}, "floating-point"),
        (torch.nn.Linear(1, 1), torch.ones(1, 1), {}, "not a Reasoner"),
    ],
)
def test_refusals(model, x, options, message):
    with pytest.raises(InputError, match=message):
        imr_fast.lyapunov(model, x, depth=4, **options)
