import copy
import gc
import weakref
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import imr_fast
from examples import transformer_layer
from imr_fast.engine.rollout import Output, plain_inner_loop
from tests.helpers import assert_same, batch_for, error, gradients, lively_dt, small_eqr


class Step(nn.Module):
    """Has all that recomputation must restore: dropout, and buffers that change and matter."""

    def __init__(self):
        super().__init__()
        linear = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))
        self.net = nn.Sequential(linear, nn.BatchNorm1d(5, affine=False), nn.Dropout(0.2))

    def forward(self, state, x):
        a, b = state
        return 0.5 * a + 0.1 * self.net(a + b + x).tanh(), 0.5 * b + 0.1 * a.sin()


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Dropout(0.2), nn.Linear(7, 3))

    def forward(self, state):
        return self.net(state[0] * state[1])


def problem(dtype=torch.float64):
    x, a, b = torch.randn(3, 4, 5, dtype=dtype)
    return imr_fast.ImR(Step(), Head()).to(dtype), x, (a, b)


def algorithm_1(module, x, state, depth, grad_steps, burn_in):
    """The paper's inner loop, with plain autograd."""
    logits = []
    for j in range(1, depth + 1):
        with torch.set_grad_enabled(j > depth - grad_steps):
            state = module.step(state, x)
        if j > burn_in:
            logits.append(module.head(state))
    return Output(torch.stack(logits).mean(0), logits[-1], None, state, "", None)


def test_the_averaging_window_by_eye():
    counter = imr_fast.ImR(lambda s, x: s + x, lambda s: s, depth=4)
    out = counter(1, torch.zeros(1))
    assert (out.mean_logits, out.last_logits, out.state) == (2.5, 4, 4)  # (1 + 2 + 3 + 4) / 4
    assert counter(1, torch.zeros(1), burn_in=2).mean_logits == 3.5
    assert counter(1, torch.zeros(1), depth=384, burn_in=84).mean_logits == (85 + 384) / 2
    assert counter(1, out.state, depth=1).mean_logits == 5


def test_the_sum_is_wider_than_bfloat16():
    ones = torch.ones(2, dtype=torch.bfloat16)
    out = imr_fast.ImR(lambda s, x: s, lambda s: s)(None, ones, depth=1024)
    assert out.mean_logits.tolist() == [1, 1]
    assert len({tensor.data_ptr() for tensor in (ones, out.state, out.last_logits)}) == 3


@pytest.mark.parametrize("lean", [True, False])
@pytest.mark.parametrize(
    ("depth", "grad_steps", "burn_in"),
    [
        (6, 2, 0),
        (6, 0, 0),
        (6, 0, 5),
        (6, 6, 0),
        (6, 2, 2),
        (6, 3, 4),
        (1, 0, 0),
        (60, 53, 3),
        (55, 55, 20),
    ],
)
def test_equals_algorithm_1_with_dropout_and_buffers(depth, grad_steps, burn_in, lean):
    module, x, state = problem()
    plain = copy.deepcopy(module)
    torch.manual_seed(1)
    expected = algorithm_1(plain, x, state, depth, grad_steps, burn_in)
    truth, random_state = gradients(plain, expected), torch.get_rng_state()
    torch.manual_seed(1)
    out = module(x, state, depth=depth, grad_steps=grad_steps, burn_in=burn_in, lean=lean)

    assert error(out.mean_logits, expected.mean_logits) < 1e-12
    assert error(out.last_logits, expected.last_logits) < 1e-12
    torch.testing.assert_close(gradients(module, out), truth, rtol=1e-9, atol=1e-13)
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not any(part.requires_grad for part in out.state)


@pytest.mark.parametrize("grad_steps", [0, 2, 6])
def test_equals_the_plain_inner_loop(grad_steps):
    module, x, state = problem()
    module.eval()
    mean, last = plain_inner_loop(lambda s: module.step(s, x), module.head, state, 6, grad_steps)
    truth = gradients(module, Output(mean, None, None, last, "", None))
    out = module(x, state, depth=6, grad_steps=grad_steps)
    torch.testing.assert_close((out.mean_logits, out.state), (mean, last))
    assert_same(gradients(module, replace(out, last_logits=None)), truth, 1e-12)


def test_closures_get_gradients_and_their_buffers_update_once():
    module, x, state = problem()
    plain, step, head = copy.deepcopy(module), module.step, module.head
    scale = torch.ones((), dtype=torch.float64, requires_grad=True)
    derived = scale.exp() / torch.e
    closed = imr_fast.ImR(
        lambda s, x: step(s, x), lambda s: head(s) * derived, depth=6, grad_steps=2
    )
    torch.manual_seed(1)
    truth = gradients(plain, algorithm_1(plain, x, state, 6, 2, 0))
    torch.manual_seed(1)
    torch.testing.assert_close(gradients(module, closed(x, state)), truth, rtol=1e-9, atol=1e-13)
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert scale.grad != 0


@pytest.mark.parametrize("grad_steps", [None, 0, 2, 4])
def test_a_step_that_works_in_place(grad_steps):
    weight = torch.tensor(2.0, requires_grad=True)
    module = imr_fast.ImR(lambda s, x: s.add_(x), lambda s: weight * s, depth=4)
    state = torch.zeros(1)
    out = module(1, state, grad_steps=grad_steps)
    assert (out.mean_logits, state) == (5, 0)
    if grad_steps is not None:
        assert torch.autograd.grad(out.mean_logits, weight)[0] == 2.5


@pytest.mark.parametrize("build", [small_eqr, lambda: small_eqr("attention"), lambda: lively_dt(6)])
@pytest.mark.parametrize(("depth", "grad_steps"), [(5, 2), (4, 0), (52, 50)])
def test_lean_gradients_equal_plain_autograds(build, depth, grad_steps):
    model = build().compute_in(torch.float64)
    x = batch_for(model, 2, (4, 5))
    options = {"depth": depth, "grad_steps": grad_steps, "noise": 0.05, "backend": "reference"}
    found, truth = (
        gradients(model, model(x, **options, lean=lean, generator=torch.Generator().manual_seed(1)))
        for lean in (True, False)
    )
    assert_same(found, truth, 1e-9)
    if grad_steps == 0:
        assert all(name.startswith(("head", "halt")) for name in found)


@pytest.mark.parametrize(("grad_steps", "most"), [(None, 3), (0, 4), (4, 9), (400, 45)])
def test_few_states_are_alive_at_once(grad_steps, most, request):
    gc.disable()  # a GPU's memory must not wait for the collector
    request.addfinalizer(gc.enable)
    layer, head, alive, counts = nn.Linear(3, 3), nn.Linear(3, 3), weakref.WeakSet(), []

    def step(state, x):
        state = layer(state).tanh()
        alive.add(state.untyped_storage())
        counts.append(len(alive))
        return state

    out = imr_fast.ImR(step, head)(None, torch.ones(1, 3), depth=400, grad_steps=grad_steps)
    assert out.mean_logits.requires_grad == (grad_steps is not None)
    if grad_steps is not None:
        out.mean_logits.sum().backward()
    assert max(counts) <= most


def test_the_input_and_the_starting_state_get_gradients():
    x, state = (torch.ones(1, requires_grad=True) for _ in range(2))
    module = imr_fast.ImR(lambda s, x: 2 * s + x, lambda s: s, depth=2, grad_steps=2)
    assert torch.autograd.grad(module(x, state).last_logits, (x, state)) == (3, 4)
    assert torch.autograd.grad(module(x, state, detach=False).state, x) == (3,)


def test_changing_the_head_before_the_backward_pass_is_an_error():
    module, x, state = problem()
    out = module(x, state, depth=6, grad_steps=0)
    with torch.no_grad():
        module.head.net[0].bias.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.mean_logits.sum().backward()


def test_autocast_leaves_no_weight_without_its_gradient():
    module, x, state = problem(torch.float32)
    found = []
    for lean in (True, False):
        torch.manual_seed(1)
        twin = copy.deepcopy(module)
        with torch.autocast("cpu", torch.bfloat16):
            out = twin(x, state, depth=5, grad_steps=2, lean=lean)
        assert out.mean_logits.dtype == torch.float32
        found.append(gradients(twin, out))
    assert found[0].keys() == dict(module.named_parameters()).keys()
    torch.testing.assert_close(*found, rtol=0.05, atol=0.01)


def test_state_dict_and_pytree():
    module, x, state = problem()
    other = problem()[0].eval()
    other.load_state_dict(module.state_dict())
    out = other(x, state)
    assert torch.equal(out.mean_logits, module.eval()(x, state).mean_logits)
    assert len(tree_leaves(out)) == 5
    mapped = tree_map(torch.Tensor.float, out)
    assert (mapped.state[1].dtype, mapped.backend, mapped.halt_logit) == (
        torch.float32,
        "reference",
        None,
    )
    assert isinstance(module, imr_fast.Reasoner)


def test_mistakes_with_imr():
    state = torch.zeros(1)
    with pytest.raises(ValueError, match="starting state"):
        imr_fast.ImR(max, abs)(state)
    with pytest.raises(ValueError, match="step must return a state like"):
        imr_fast.ImR(lambda s, x: (s, s), abs)(None, state)
    with pytest.raises(ValueError, match="head must return one tensor"):
        imr_fast.ImR(lambda s, x: s, lambda s: (s, s))(None, state)
    with pytest.raises(ValueError, match="grad_steps"):
        imr_fast.ImR(max, abs, depth=3, grad_steps=5)
    with pytest.raises(RuntimeError, match="no kernels for this model"):
        imr_fast.ImR(max, abs)(state, state, backend="native")
    with pytest.raises(ValueError, match="not a Reasoner"):
        imr_fast.rollout(nn.Linear(1, 1), state)


def test_the_example_learns():
    assert transformer_layer.main() > 0.6
