"""Systems whose answers are known. The state is (u, v, clock); class 1 is predicted where u > 0."""

import math

import pytest
import torch

import imr_fast


def system(step, start=(1.0, 0.0, 0.0)):
    def head(state):
        return torch.stack([torch.zeros_like(state[:, :1]), state[:, :1]], -1)

    return imr_fast.ImR(step, head, start=lambda x: torch.tensor(start).double().repeat(len(x), 1))


def rotation(turns, centre=0.2):
    """Circles (centre, 0) at radius 0.8, so that the last state's class keeps changing."""
    cos, sin = math.cos(math.tau * turns), math.sin(math.tau * turns)
    matrix = torch.tensor([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]], dtype=torch.float64)
    middle = torch.tensor([centre, 0, 0], dtype=torch.float64)
    return system(lambda s, x: (s - middle) @ matrix + middle)


def timed(u, rate=1.0, offset=0.0):
    """u is a function of the depth, which the clock keeps as depth * rate."""

    def step(state, x):
        clock = state[:, 2] + rate
        return torch.stack([u((clock / rate).round()).double(), state[:, 1], clock], 1)

    return system(step, (1.0, offset, 0.0))


def evaluate(model, depth, examples=1, **options):
    data = torch.zeros(examples, 1, dtype=torch.long), torch.ones(examples, 1, dtype=torch.long)
    return imr_fast.run_evaluation(model, data, depth=depth, **options)


RIGHT, WRONG, UNSTABLE = "stable_correct", "stable_incorrect", "unstable"
# The model, its mean u, its period, whether it is fixed, both classes, whether it may stop early.
SYSTEMS = {
    "fixed point": (system(lambda s, x: 0.5 * s + 0.25), 0.5, 1, True, RIGHT, RIGHT, True),
    "period 2": (rotation(1 / 2), 0.2, 2, False, RIGHT, UNSTABLE, True),
    "period 7": (rotation(2 / 7, -0.2), -0.2, 7, False, WRONG, UNSTABLE, True),
    "irrational rotation": (rotation(2**0.5), 0.2, None, False, RIGHT, UNSTABLE, True),
    "slow drift": (
        timed(lambda t: 1 - t / 400, 1e-3, 100),
        1 - 1030 / 800,
        None,
        True,
        WRONG,
        WRONG,
        False,
    ),
    "rests, then changes": (
        timed(lambda t: torch.where(t > 400, -3, 1), 1e-2, 50),
        (400 - 3 * 629) / 1029,
        None,
        True,
        WRONG,
        WRONG,
        False,
    ),
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_mean_period_and_class_with_and_without_early_stopping(name):
    model, mean, period, fixed, mean_class, last_class, may_stop = SYSTEMS[name]
    depth = 1029
    assert model(torch.zeros(1), depth=depth).mean_logits[0, 0, 1].item() == pytest.approx(
        mean, abs=2e-3
    )
    full, early = (evaluate(model, depth, early_stop=on) for on in (False, True))
    for row in (full.rows[0], early.rows[0]):
        assert (row.period, row.fixed) == (period, fixed)
        assert (row.mean_stability, row.last_stability) == (mean_class, last_class)
    assert early["accuracy"]["mean"] == full["accuracy"]["mean"]
    if period:
        assert early["accuracy"]["last"] == full["accuracy"]["last"]
    assert (full["updates"], full["extrapolated"]) == (depth, None)
    assert early["updates"] + early["updates_saved"] == depth
    assert early["updates"] < 300 if may_stop else early["updates"] > 400
    assert not may_stop or early["extrapolated"]["after_depth"] == early["updates"]


def test_a_mean_that_changes_long_after_the_state_has_settled():
    model = system(lambda s, x: 0.5 * s + 0.5, (-700.5, 1.0, 1.0))  # the sum of u is depth - 701.5
    full, early = (evaluate(model, 1000, early_stop=on) for on in (False, True))
    assert early["updates"] <= 250 and early["accuracy"] == full["accuracy"]
    assert early.rows[0].mean_settled_at == full.rows[0].mean_settled_at == 702


@pytest.mark.parametrize(("window", "options"), [(64, {}), (101, {"stability_window": 101})])
def test_the_first_and_last_depth_of_the_stability_window(window, options):
    def last_class(wrong_at):
        model = timed(lambda t: torch.where(t == wrong_at, -1, 1))
        return evaluate(model, 200, **options).rows[0].last_stability

    assert [last_class(t) for t in (200 - window, 201 - window, 200, 201)] == [
        RIGHT,
        UNSTABLE,
        UNSTABLE,
        RIGHT,
    ]


def test_the_first_and_last_depth_of_the_residual_window():
    def row(jump_at):
        return evaluate(timed(lambda t: torch.where(t >= jump_at, 2, 1), 1e-9), 200).rows[0]

    assert [row(t).fixed for t in (136, 137, 200, 201)] == [True, False, False, True]
    assert row(150).residual == pytest.approx(0.5)


def test_entry_i_of_a_curve_is_depth_i_plus_1():
    report = evaluate(timed(lambda t: t - 2.75), 6)
    assert report["accuracy"] == {"last": [0, 0, 1, 1, 1, 1], "mean": [0, 0, 0, 0, 1, 1]}
    assert (report.rows[0].last_settled_at, report.rows[0].mean_settled_at) == (3, 5)
    assert report["stability_window"] == 6
    assert report["stability"]["mean"] == {RIGHT: 0, WRONG: 0, UNSTABLE: 1}


@pytest.mark.parametrize("u", [lambda t: 1 / (t - 30).abs(), lambda t: torch.exp(t * 20)])
def test_a_non_finite_state_is_never_an_answer(u):
    with pytest.warns(RuntimeWarning, match="2 of 2 examples turned non-finite"):
        report = evaluate(timed(u), 120, examples=2, early_stop=True)
    assert report["extrapolated"] is None
    assert report["non_finite"] == 2 and report["accuracy"]["last"][0] == 1
    assert not any(report["accuracy"]["mean"][40:] + report["accuracy"]["last"][40:])
    assert not any(report["stability"]["mean"].values())


def test_the_selections_among_restarts():
    """Two restarts settle at -1. A third swings between 9 and 11."""

    def step(state, x):
        return torch.where(state > 0, 20 - state, state)

    model = system(step)
    model.start = lambda x: torch.tensor([-1.0, -1.0, 9.0])[: len(x), None]
    report = evaluate(model, 20, restarts=3)
    assert report["restart_accuracy"] == {"vote": 0, "convergence": 0, "pooled": 1, "any": 1}
    model.start = lambda x: torch.tensor([-50.0, 8.0, 9.0])[: len(x), None]
    assert evaluate(model, 20, restarts=3)["restart_accuracy"] == {
        "vote": 1,
        "convergence": 0,
        "pooled": 0,
        "any": 1,
    }
    assert report["updates"] == 60


def test_a_complex_state_is_measured_as_its_two_real_parts():
    """It circles as `rotation(2 / 7)` does. The constant beside it must not pass for the state."""
    turn = torch.tensor(1j * math.tau * 2 / 7, dtype=torch.complex128).exp()
    model = imr_fast.ImR(
        lambda state, x: ((state[0] - 0.2) * turn + 0.2, state[1]),
        lambda state: torch.stack([torch.zeros_like(state[0].real), state[0].real], -1),
        start=lambda x: (torch.ones(len(x), 1, dtype=turn.dtype), torch.ones(len(x), 1)),
    )
    (row,) = evaluate(model, 700, out="out").rows
    (twin,) = evaluate(rotation(2 / 7), 700).rows
    assert (row.period, row.fixed, row.mean_correct) == (7, False, True)
    assert row.residual == pytest.approx(twin.residual)
    (stopped,) = evaluate(model, 700, early_stop=True).rows
    assert stopped.stopped_at < 700 and stopped.mean_correct


@pytest.mark.parametrize(
    ("dtype", "period"), [(torch.int64, 5), (torch.uint8, 5), (torch.bool, 2), (torch.int32, 1)]
)
def test_a_discrete_state(dtype, period):
    """The head looks it up in a table, so it must see no value that the step does not give."""
    table = torch.tensor([[0.0, 3.0], *[[0.1, 0.0]] * (period - 1)])
    model = imr_fast.ImR(
        lambda state, x: ((state.long() + 1) % period).to(dtype),
        lambda state: table[state.long()],
        start=lambda x: torch.zeros(len(x), 1, dtype=dtype),
    )
    (row,) = evaluate(model, 600, out="out").rows
    assert (row.period, row.fixed, row.mean_correct) == (period, period == 1, True)
    (stopped,) = evaluate(model, 600, early_stop=True).rows
    assert stopped.stopped_at < 600 and stopped.mean_correct
