"""Noise, and a model's own draws, depend on the seed and the depth alone."""

import random

import numpy as np
import pytest
import torch

import imr_fast
from imr_fast.engine.trajectory import Trajectory

SEEDS = torch.tensor([5, 6, 7])
DRAWING = {
    "step": {"step": lambda s, x: s.add_(torch.randn_like(s))},
    "numpy": {"step": lambda s, x: s + torch.tensor(np.random.rand(*s.shape), dtype=s.dtype)},
    "python": {"step": lambda s, x: s + random.random()},
    "shared": {"step": lambda s, x: s + torch.randn(2)},
    "transposed": {"step": lambda s, x: s + torch.randn(2, len(s)).T},
    "interleaved": {"step": lambda s, x: s + torch.randn(2 * len(s)).view(2, -1).T},
    "poisson": {"step": lambda s, x: s + torch.poisson(torch.full_like(s, 1e4))},
    "compiled": {"step": torch.compile(lambda s, x: s + torch.randn_like(s), backend="eager")},
    "encode": {"encode": torch.rand_like},
    "head": {"head": lambda s: s + torch.rand_like(s)},
}


def module(**parts):
    parts = {"step": torch.add, "head": torch.clone, "start": torch.zeros_like} | parts
    return imr_fast.ImR(**parts, grad_steps=None).eval()


@pytest.mark.parametrize("name", DRAWING)
def test_a_parts_own_draws_follow_each_examples_seed(name):
    def logits(seeds):
        return module(**DRAWING[name])(torch.zeros(len(seeds), 2), depth=4, seeds=seeds).mean_logits

    before, together = torch.get_rng_state(), logits(SEEDS)
    assert torch.equal(together[1:], logits(SEEDS[1:])) and len(together[:, 0].unique()) == 3
    assert torch.equal(before, torch.get_rng_state())


def test_a_random_start_is_torchs_own_draw_for_each_seed():
    """Stored runs with such a start resume on their losses only while this holds."""
    model = module(step=lambda s, x: s, start=torch.randn_like)
    state = model(torch.zeros(3, 5), depth=1, seeds=SEEDS).state
    for row, seed in zip(state, SEEDS.tolist(), strict=True):
        assert torch.equal(row, torch.randn(5, generator=torch.Generator().manual_seed(seed)))


# Each with its mean and its standard deviation.
DISTRIBUTIONS = {
    "randn": (lambda s: torch.randn(s.shape), 0, 1),
    "flattened": (lambda s: torch.randn(s.numel()).view_as(s), 0, 1),
    "difference": (lambda s: torch.randn_like(s) - torch.randn_like(s), 0, 2**0.5),
    "normal": (lambda s: torch.normal(s + 1, 2), 1, 2),
    "rand": (torch.rand_like, 0.5, 12**-0.5),
    "uniform": (lambda s: s.uniform_(-1, 3), 1, 4 * 12**-0.5),
    "exponential": (lambda s: s.exponential_(2), 0.5, 0.5),
    "bernoulli": (lambda s: torch.bernoulli(s + 0.2), 0.2, 0.4),
    "dropout": (lambda s: torch.nn.functional.dropout(s + 1, 0.2), 1, 0.5),
    "a GPU's dropout": (lambda s: torch.native_dropout(s + 1, 0.2, True)[0], 1, 0.5),
    "multinomial": (
        lambda s: torch.tensor([4.0, 1]).expand(s.numel(), 2).multinomial(1).view_as(s).float(),
        0.2,
        0.4,
    ),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_step_that_draws_still_runs_on_the_whole_batch(name, mode):
    draw, mean, deviation = DISTRIBUTIONS[name]
    batches = []

    def step(state, x):
        batches.append(len(state))
        return draw(torch.zeros_like(state))

    def states(seeds):
        with mode():
            return module(step=step)(torch.zeros(len(seeds), 4000), depth=5, seeds=seeds).state

    together = states(SEEDS)
    assert batches[-5:] == [3] * 5
    assert abs(together.mean() - mean) < 0.05 and abs(together.std() - deviation) < 0.05
    torch.testing.assert_close(states(SEEDS[1:2]), together[1:2])
    assert not torch.equal(together[0], together[1])


def test_torch_func_sees_the_same_draws():
    model = module(step=lambda s, x: s + x * torch.randn_like(s))

    def logits(x):
        return model(x, depth=3, grad_steps=3, seeds=SEEDS).mean_logits

    x = torch.ones(3, 2)
    torch.testing.assert_close(torch.func.grad(lambda x: logits(x).sum())(x), logits(x))


def test_each_depth_has_draws_of_its_own():
    model = module(step=lambda s, x: torch.randn_like(s))
    watch = {"observe": {"state": torch.clone}, "record_every": 1}
    states = model(torch.zeros(3, 2), depth=50, seeds=SEEDS, **watch).series["state"]
    assert len(states.unique()) == 300 and abs(states.std() - 1) < 0.15


@pytest.mark.parametrize("lean", [True, False])
def test_seeded_draws_have_their_gradient(lean):
    gain = torch.ones((), requires_grad=True)
    model = module(step=lambda s, x: s + gain * torch.randn_like(s))
    mean = model(torch.zeros(3, 2), depth=3, grad_steps=3, seeds=SEEDS, lean=lean).mean_logits
    torch.testing.assert_close(torch.autograd.grad(mean.sum(), gain)[0], mean.sum().detach())


@pytest.mark.parametrize(("parts", "noise"), [({}, 0.1), (DRAWING["step"], 0.0)])
def test_dropping_rows_changes_no_draw(parts, noise):
    def started(steps):
        trajectory = Trajectory(module(**parts), torch.ones(3, 2), seeds=SEEDS, noise=noise)
        trajectory.advance(steps)
        return trajectory

    rest = started(3).select(np.array([2, 0]))
    rest.advance(4)
    assert rest.draws and torch.equal(rest.mean()[0], started(7).mean()[0][[2, 0]])


def test_a_complex_state_gets_noise():
    x = torch.zeros(2000, 1, dtype=torch.complex64)
    state = module(head=torch.abs)(x, depth=1, noise=0.5).state
    assert abs(state.real.std() - 0.5) < 0.03 and abs(state.imag.std() - 0.5) < 0.03


def test_a_complex_state_that_overflows_is_not_finite():
    model = module(step=lambda s, x: (s[0], s[1] * x), head=lambda s: s[0])
    x = torch.tensor([[1j], [1e30j]])
    with pytest.warns(RuntimeWarning, match="1 of 2"):
        out = model(x, (torch.ones(2, 1), x), depth=3)
    assert out.finite.tolist() == [True, False]


def test_a_complex_state_has_exponents():
    model = module(step=torch.mul, head=torch.abs, start=torch.ones_like)
    exponents = imr_fast.lyapunov(model, torch.tensor([[0.5j]]), depth=5, count=2)
    torch.testing.assert_close(exponents, torch.full((1, 2), 0.5).log())
