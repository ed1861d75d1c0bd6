import numpy as np
import pytest
import torch
from torch import nn

import imr_fast
from imr_fast.engine.trajectory import Trajectory
from tests import outside
from tests.helpers import assert_same, gradients

# The state counts up by x, so its mean over depths a to b is x (a + b) / 2.
CLOCK = imr_fast.ImR(lambda s, x: s + x, lambda s: s, start=torch.zeros_like)


def test_rows_keep_their_own_depth_and_burn_in():
    def started(x, steps):
        trajectory = Trajectory(CLOCK, torch.tensor(x), burn_in=2)
        trajectory.advance(steps)
        return trajectory

    both = Trajectory.join(
        [started([1.0, 10.0, 7.0], 5).select(np.array([2, 0])), started([100.0], 1)]
    )
    both.advance(1)
    assert both.depths.tolist() == [6, 6, 2] and both.mean()[0].tolist() == [31.5, 4.5, 200]
    both.advance(3)
    assert both.mean()[0].tolist() == [42, 6, 400] and both.last_logits().tolist() == [63, 9, 500]


@pytest.mark.parametrize("lean", [True, False])
@pytest.mark.parametrize("grad_steps", [0, 2, 5])
def test_encode_halt_and_a_dataclass_state_against_a_plain_loop(grad_steps, lean):
    parts = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 2), nn.Linear(3, 1)])
    (encoder, mix, out, halter), calls = parts.double(), []

    def step(s, e):
        return outside.Pair((mix(s.fast) + e).tanh(), s.slow + s.fast)

    module = imr_fast.ImR(
        step,
        lambda s: out(s.slow),
        encode=lambda x: calls.append(1) or encoder(x["a"] * x["b"][0]),
        start=lambda e: outside.Pair(e, torch.zeros_like(e)),
        halt=lambda s: halter(s.fast)[:, 0],
    )
    x = {"a": torch.randn(4, 3).double(), "b": (torch.randn(4, 3).double(),)}
    ours = module(x, depth=5, burn_in=1, grad_steps=grad_steps, lean=lean)
    found = gradients(parts, ours)
    assert len(calls) == 1 and isinstance(ours.state, outside.Pair)

    encoded, logits, halts = module.encode(x), [], []
    state = module.start(encoded)
    for depth in range(5):
        with torch.set_grad_enabled(depth >= 5 - grad_steps):
            state = step(state, encoded)
        logits.append(module.head(state))
        halts.append(module.halt(state))
    means = sum(logits[1:]) / 4, logits[-1], sum(halts[1:]) / 4
    truth = type(ours)(*means, state, "reference", ours.finite)
    torch.testing.assert_close((ours.mean_logits, ours.last_logits, ours.halt_logit), means)
    assert_same(found, gradients(parts, truth), 1e-12)


def test_a_closure_may_hold_any_pytree():
    earlier = CLOCK(torch.ones(1), depth=2)
    module = imr_fast.ImR(lambda s, x: s + earlier.state, lambda s: s, start=torch.zeros_like)
    assert module(torch.ones(1), depth=3).last_logits.item() == 6
