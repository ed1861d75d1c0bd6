"""The check at first use, with the CPU standing in for an H100."""

import warnings

import pytest
import torch

import imr_fast
from imr_fast.core.noise import Noise
from imr_fast.errors import BackendError
from imr_fast.kernels import backends, cards, dt, variants
from imr_fast.kernels.check import cache, child, first_use, timing, values
from tests.helpers import batch_for, lively_dt, small_eqr
from tests.kernels import planted
from tests.kernels.catalogue import H100
from tests.kernels.planted import AlsoRight, Right, plant


@pytest.fixture(autouse=True)
def card(monkeypatch):
    monkeypatch.setattr(cards, "card_of", lambda _: H100)
    monkeypatch.setattr(backends, "obstacle", lambda *_: None)
    for size, rows in {"few": 1, "some": 1, "many": 2_500}.items():
        monkeypatch.setitem(variants.TYPICAL_ROWS, size, rows)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Each variant's rounds, by its name; all others take 10 s. It counts the timings."""

    class Clock(dict):
        timings = 0

    rounds = Clock(reference=[100.0] * timing.ROUNDS)

    def measure(case, choices, batch):
        rounds.timings += 1
        return {c: rounds.get(c.variant.name, [10.0] * timing.ROUNDS) for c in choices}

    monkeypatch.setattr(timing, "measure", measure)
    return rounds


@pytest.fixture
def judged(monkeypatch):
    """The variants whose values were checked in this process."""
    names, judge = [], values.judge

    def recording(case, choice, batch):
        names.append(choice.variant.name)
        return judge(case, choice, batch)

    monkeypatch.setattr(values, "judge", recording)
    return names


def chosen(batch=3, backend="auto", gradient=False):
    """The variant's name, as a new process would find it."""
    first_use._known.clear()
    with torch.set_grad_enabled(gradient):
        plan = backends.choose("dt", backend, torch.ones(batch, 3, 5, 5), (4,))
    return plan.rpartition("=")[2].partition("/")[0]


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (planted.Wrong, "wrong results"),
        (planted.WrongInLargeBatches, "wrong results"),
        (planted.WrongGradient, "dt_step=WrongGradient gives wrong results"),
        (planted.HidesNan, "hides a NaN"),
        (planted.Failing, "out of shared memory"),
    ],
)
def test_a_bad_variant_gives_way_to_the_next(monkeypatch, kind, reason):
    plant(monkeypatch, kind, Right)
    with pytest.warns(backends.FallbackWarning, match=reason):
        assert chosen(gradient=True) == "Right"


def test_a_wrong_a_crashing_and_a_hanging_variant_cost_one_warning(monkeypatch):
    plant(monkeypatch, planted.Wrong, planted.Crashing, planted.Hanging, Right, ran_on=())
    judge = child.judge

    def impatient(case, choice, batch):
        return judge(case, choice, batch, 15 if choice.variant.name == "Hanging" else 300)

    monkeypatch.setattr(child, "judge", impatient)
    monkeypatch.setattr(first_use, "PATIENCE", 1000)
    model = lively_dt(4)
    x = batch_for(model)
    with torch.no_grad(), warnings.catch_warnings(record=True, action="always") as caught:
        outs = [model(x, depth=3) for _ in range(2)]
        truth = model(x, depth=3, backend="reference").mean_logits
    assert all(out.backend == "native" and torch.equal(out.mean_logits, truth) for out in outs)
    (message,) = [str(warning.message) for warning in caught]
    for cause in ("Wrong gives wrong results", "Crashing crashed", "Hanging did not finish"):
        assert cause in message


def test_a_named_backend_with_no_right_variant_raises(monkeypatch):
    plant(monkeypatch, planted.Wrong, planted.HidesNan)
    with pytest.raises(BackendError, match=r"wrong results.*hides a NaN"):
        chosen(backend="native")


def test_the_tiles_that_will_run_are_checked(monkeypatch):
    plant(monkeypatch, Right, AlsoRight, rows=planted.WRONG_WHEN_FEW)
    with warnings.catch_warnings(action="error"):
        assert chosen(batch=100) == "Right"
    with pytest.warns(backends.FallbackWarning, match="wrong results"):
        assert chosen(batch=3) == "AlsoRight"


def test_a_clear_winner_is_cached(monkeypatch, clock, judged, caplog):
    plant(monkeypatch, Right, AlsoRight)
    clock["AlsoRight"] = [5.0] * timing.ROUNDS
    with warnings.catch_warnings(action="error"):
        assert chosen(3) == "AlsoRight" and "checking kernels" in caplog.text
    judged.clear()
    caplog.clear()
    assert chosen(4) == "AlsoRight" and clock.timings == 1 and not caplog.text
    assert chosen(100) == "AlsoRight" and clock.timings == 2 and not judged


def test_a_faster_library_wins_without_a_warning(monkeypatch, clock):
    plant(monkeypatch, Right)
    clock["reference"] = [1.0] * timing.ROUNDS
    with warnings.catch_warnings(action="error"):
        assert chosen() == "reference"


@pytest.mark.parametrize(
    "rounds",
    [[9.8] * 7, [2, 9, 3, 8, 2, 7, 2]],
    ids=["close", "noisy"],
)
def test_a_doubtful_timing_keeps_the_order_and_is_not_cached(monkeypatch, clock, judged, rounds):
    plant(monkeypatch, Right, AlsoRight)
    clock["AlsoRight"] = rounds
    assert chosen() == "Right"
    judged.clear()
    clock["AlsoRight"] = [5.0] * timing.ROUNDS
    assert chosen() == "AlsoRight" and not judged


@pytest.mark.parametrize(
    ("owner", "flag", "value"),
    [
        (torch.backends.cudnn, "allow_tf32", True),
        (torch.backends.cudnn, "deterministic", True),
        (torch.backends.cudnn, "benchmark", True),
        (cards, "card_of", lambda _: cards.Card("another", 90)),
    ],
)
def test_the_cache_is_keyed_on_what_matters(monkeypatch, judged, owner, flag, value):
    plant(monkeypatch, Right)
    chosen()
    monkeypatch.setattr(owner, flag, value)
    chosen()
    assert judged.count("Right") == 2


@pytest.mark.parametrize("text", ["{", "[]", '{"format": 1, "case": "", "verdicts": 3}'])
def test_a_damaged_cache_is_made_again(monkeypatch, text):
    plant(monkeypatch, Right)
    chosen()
    for path in cache.folder().iterdir():
        path.write_text(text)
    assert not cache.records() and chosen() == "Right" and len(cache.records()) == 1


def test_one_failure_may_be_chance(monkeypatch, judged):
    plant(monkeypatch, planted.Failing)
    with pytest.warns(backends.FallbackWarning):
        assert [chosen() for _ in range(3)] == ["reference"] * 3
    assert judged.count("Failing") == 2


def test_the_check_leaves_the_caller_alone(monkeypatch):
    monkeypatch.undo()  # for the real timing
    monkeypatch.setenv("IMR_FAST_CACHE", "/dev/null/unwritable")
    monkeypatch.setattr(first_use, "_known", {})
    monkeypatch.setattr(cards, "card_of", lambda _: H100)
    monkeypatch.setitem(variants.TYPICAL_ROWS, "many", 1)
    plant(monkeypatch, Right)
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), warnings.catch_warnings(action="error"):
        chosen()
    assert torch.equal(before, torch.get_rng_state())
    assert all(len(contest.times) == 2 for contest in first_use._known.values())


def test_no_check_during_compilation(judged):
    torch.compiler.reset()
    model = small_eqr()
    with pytest.warns(backends.FallbackWarning, match="cannot be checked"):
        out = torch.compile(model, backend="eager", fullgraph=True)(batch_for(model), depth=2)
    assert out.backend == "reference" and not judged and not cache.records()


def test_a_resumed_run_keeps_its_kernels(monkeypatch, clock):
    plant(monkeypatch, Right, AlsoRight)
    plans, build = [], dt.build

    def recording(plan, *arguments):
        plans.extend([plan] * (torch.is_grad_enabled() and plan != "reference"))
        return build(plan, *arguments)

    monkeypatch.setattr(dt, "build", recording)
    options = {"preset": "dt-imr", "width": 4, "batch": 2, "device": "cpu", "out": "run"}
    options |= {"data": "dt-mazes", "train_examples": 4, "validation_examples": 1, "outer_steps": 1}
    options |= {"depth": 2, "grad_steps": 1, "evaluate": False, "precision": "float32"}
    imr_fast.run_training(steps=1, **options)

    clock["AlsoRight"] = [1.0] * timing.ROUNDS
    monkeypatch.setenv("IMR_FAST_CACHE", "another")
    first_use._known.clear()
    imr_fast.run_training(steps=2, resume=True, **options)
    assert len(plans) >= 2 and set(plans) == {"native dt_loop=Right dt_step=Right"}
    fresh = lively_dt(4).bind(torch.ones(2, 3, 24, 24), Noise(0.0), "auto")
    assert "dt_step=AlsoRight" in fresh._plan
