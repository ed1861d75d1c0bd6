"""Heads that read the encoded input, and padding that counts nowhere."""

import pytest
import torch
from torch import nn

import imr_fast
from imr_fast.engine.rollout import Output, plain_inner_loop
from imr_fast.engine.trajectory import Trajectory
from tests.helpers import assert_same, gradients

PADDED = torch.tensor([[1, 2, 3, 0], [2, 1, -1, -1]])


class Gate(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding  # tied to the encoder

    def forward(self, state, encoded):
        return (state * encoded).tanh() @ self.embedding.weight.T


@pytest.mark.parametrize("lean", [True, False])
@pytest.mark.parametrize("grad_steps", [0, 2, 6])
def test_a_head_that_takes_the_encoded_input_trains_the_encoder(grad_steps, lean):
    embedding, mix = nn.Embedding(4, 3), nn.Linear(3, 3)
    parts = {"encode": embedding, "start": torch.zeros_like}
    module = imr_fast.ImR(lambda s, e: (mix(s) + e).tanh(), Gate(embedding), **parts).double()
    x = PADDED.clamp(min=0)
    out = module(x, depth=6, grad_steps=grad_steps, lean=lean)
    found = gradients(module, Output(out.mean_logits, None, None, None, "", None))

    e = embedding(x)
    f, g = (lambda s: module.step(s, e)), (lambda s: module.head(s, e))
    mean, _ = plain_inner_loop(f, g, torch.zeros_like(e), 6, grad_steps)
    torch.testing.assert_close(out.mean_logits, mean)
    assert_same(found, gradients(module, Output(mean, None, None, None, "", None)), 1e-12)


def test_a_halting_head_and_an_observable_may_take_it_and_a_default_does_not_ask_for_it():
    module = imr_fast.ImR(
        torch.add,
        lambda s, scale=1: scale * s,
        encode=lambda x: 2 * x,
        start=torch.zeros_like,
        halt=lambda s, e: (s / e)[:, 0],
    )
    out = module(torch.ones(1, 1), depth=3, observe={"steps": lambda s, e: s / e, "s": torch.clone})
    assert (out.mean_logits, out.halt_logit, out.means["steps"], out.means["s"]) == (4, 2, 2, 4)


def padded_model(gain_of_padding):
    """Its positions contract, and its padding is multiplied by the gain."""
    table, mix = torch.randn(4, 3), torch.randn(3, 3) / 3

    def step(state, x):
        inner = (state @ mix + table[x.clamp(min=0)]).tanh()
        return torch.where(x[..., None] >= 0, inner, gain_of_padding * state)

    def start(x):
        return torch.ones(*x.shape, 3)

    return imr_fast.ImR(step, torch.clone, start=start, mask=lambda x: x >= 0).eval()


@pytest.mark.parametrize("count", [1, 3, 6])
def test_a_padded_sequence_has_the_exponents_that_it_has_alone(count):
    model, options = padded_model(2.0), {"depth": 12, "count": count, "noise": 0.1}
    together = imr_fast.lyapunov(model, PADDED, seeds=torch.tensor([1, 2]), **options)
    alone = imr_fast.lyapunov(model, PADDED[1:, :2], seeds=torch.tensor([2]), **options)
    torch.testing.assert_close(together[1:], alone)
    assert together.max() < 0


def test_padding_is_neither_watched_nor_checked():
    model = padded_model(1e30)
    assert model(PADDED, depth=5).finite.all()
    trajectory = Trajectory(model, PADDED)
    trajectory.advance(5)
    watched = trajectory.dynamics.watched(trajectory.state)
    assert torch.equal(watched != 0, (PADDED >= 0)[..., None].expand_as(watched))


def test_a_mask_must_be_boolean():
    module = imr_fast.ImR(torch.add, torch.clone, mask=lambda x: x)
    with pytest.raises(ValueError, match="mask must return a bool tensor"):
        module(PADDED, PADDED)
