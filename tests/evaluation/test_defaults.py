"""With default settings, a report is about the model and the data that the user has in mind."""

import dataclasses
import json
import shutil
import tracemalloc
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import imr_fast
from imr_fast.core.model import provenance_of, set_provenance
from tests import outside
from tests.helpers import DT32, FIXTURES, TINY, small_eqr

QUICK = {"steps": 1, "batch": 4, "device": "cpu", "evaluate": False}


def echo(head=torch.clone, **options):
    """A model whose logits are its input."""
    return imr_fast.ImR(lambda s, x: x, head, start=torch.zeros_like, **options)


def interrupt(done, total):
    if done > total / 2:
        raise KeyboardInterrupt


def trained(model, data, **settings):
    imr_fast.run_training(model=model, data=data, out="run", **QUICK, **settings)
    return imr_fast.load("run", model=model)


def test_a_checkpoint_is_read_as_it_was_trained():
    data = outside.running_maxima(20)
    model = trained(outside.module(), data, depth=4, burn_in=2)
    report = imr_fast.run_evaluation(model, data, depth=6)
    assert (report["burn_in"], report["readout"], report["trained_readout"]) == (2, "mean", "mean")
    assert report["loss"] == imr_fast.run_evaluation(model, data, depth=6, burn_in=2)["loss"]
    assert imr_fast.run_evaluation(model, data, depth=6, burn_in=0)["burn_in"] == 0


def test_restarts_are_chosen_by_the_readout_that_was_trained():
    """The state is -9 at depth 1 and then 1, so only the last state is right."""

    def build():
        head = nn.Linear(1, 2)
        return imr_fast.ImR(lambda s, x: torch.where(s == 0, -9.0, 1.0), head, start=lambda x: x)

    data = torch.zeros(20, 1), torch.ones(20, dtype=torch.long)
    model = trained(build(), data, readout="last")
    model.head.weight.data, model.head.bias.data = torch.tensor([[0.0], [1.0]]), torch.zeros(2)
    options = {"depth": 3, "restarts": 2, "noise": 1e-3}
    last = imr_fast.run_evaluation(model, data, **options)
    assert last["readout"] == "last" and set(last["restart_accuracy"].values()) == {1}
    mean = imr_fast.run_evaluation(model, data, readout="mean", **options)
    assert mean["trained_readout"] == "last" and set(mean["restart_accuracy"].values()) == {0}


def test_a_model_of_an_own_task_is_not_scored_as_classes():
    x, y = outside.differences(20)
    data = x, (y > 0).float()
    model = trained(outside.Relaxation(), data, task=outside.Difference(), depth=2, grad_steps=2)
    with pytest.raises(ValueError, match=r"trained on the task .*Difference"):
        imr_fast.run_evaluation(model, data, depth=2)
    assert imr_fast.run_evaluation(model, data, depth=2, task=outside.Difference())["loss"]
    assert imr_fast.run_evaluation(model, data, depth=2, task="auto")["task"] == "classes"


def test_the_notes_say_what_the_model_was_trained_on_and_what_was_guessed():
    options = {"limit": 1, "depth": 2}
    report = imr_fast.run_evaluation(imr_fast.load("dt-maze-small"), "ood-mazes:9", **options)
    assert any("trained on the mean" in note and "baseline" in note for note in report["notes"])
    weights = torch.load(FIXTURES / "checkpoints/dt-groupnorm/model_best.pth")
    torch.save(weights, "alone.pth")
    with pytest.warns(UserWarning):
        model = imr_fast.load("alone.pth")
    report = imr_fast.run_evaluation(model, "ood-mazes:9", out="out", pictures=False, **options)
    assert "groupnorm" in " ".join(report["notes"]).lower().replace("_", "")
    assert "groupnorm" in Path("out/report.html").read_text().lower().replace("_", "")


def test_groups_are_read_by_position():
    pandas = pytest.importorskip("pandas")
    kinds = pandas.Series(["right", "right", "wrong", "wrong"], index=[2, 0, 3, 1])
    data = torch.tensor([[1.0, 0.0]] * 4), torch.tensor([0, 0, 1, 1])
    report = imr_fast.run_evaluation(echo(), data, depth=1, groups={"kind": kinds})
    assert {k: v["accuracy"]["mean"] for k, v in report["by_kind"].items()} == {
        "right": [1],
        "wrong": [0],
    }


class Gain(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, state, x):
        return self.gain * x


def tolerant(tolerance):
    task = outside.Difference()
    task.tolerance = tolerance
    return task


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        {"model": imr_fast.ImR(Gain(-1), torch.clone, start=torch.zeros_like)},
        {"task": tolerant(0.5)},
        {"groups": [0, 0, 0, 1, 1, 1]},
        {"metrics": {"m": lambda logits, target: logits.amin(1)}},
    ],
    ids=["model", "task", "groups", "metrics"],
)
def test_a_folder_never_joins_two_evaluations(change, is_finished):
    given = {
        "model": imr_fast.ImR(Gain(1), torch.clone, start=torch.zeros_like),
        "data": outside.differences(6),
        "task": tolerant(0.1),
        "groups": [0, 1] * 3,
        "metrics": {"m": lambda logits, target: logits.amax(1)},
    }
    options = {"depth": 2, "batch": 2, "out": "out", "pictures": False}
    if is_finished:
        imr_fast.run_evaluation(**given, **options)
    else:
        with pytest.raises(KeyboardInterrupt):
            imr_fast.run_evaluation(**given, progress=interrupt, **options)
    with pytest.raises(ValueError, match="belongs to an evaluation with another"):
        imr_fast.run_evaluation(**given | change, **options)
    assert imr_fast.run_evaluation(**given, **options)["examples"] == 6


@pytest.mark.parametrize("bad", [10, 3.5])
def test_a_bad_target_is_refused_wherever_it_lies(bad):
    x, target = torch.randn(3000, 10), torch.zeros(3000, dtype=type(bad))
    target[1234] = bad
    with pytest.raises(ValueError, match=rf"{bad}"):
        imr_fast.run_evaluation(echo(), (x, target), depth=1, out="out")
    assert not Path("out").exists()


@pytest.mark.parametrize("name", ["eqr", "dt", "own"])
def test_noise_depends_on_neither_the_window_nor_the_full_depth(name):
    model, data = {
        "eqr": (small_eqr(cells=16), TINY["data"]),
        "dt": (imr_fast.load(DT32), "ood-mazes:9"),
        "own": (outside.module(), outside.running_maxima(3)),
    }[name]
    first, *others = (
        imr_fast.run_evaluation(model, data, limit=3, noise=0.3, depth=depth, window=window)
        for depth, window in ((12, 50), (12, 5), (13, 4))
    )
    for other in others:
        assert other["loss"]["last"][:12] == pytest.approx(first["loss"]["last"], rel=1e-5)


def counter(halts_from):
    """The state counts the depth. The class changes with it, and the mean logit is about half."""
    return imr_fast.ImR(
        lambda s, x: s + torch.tensor([1.0, 0.0]),
        lambda s: torch.stack([s[:, 0].cos(), 0 * s[:, 0]], 1),
        halt=lambda s: s[:, 0] - s[:, 1] / 2,
        start=lambda x: F.pad(x, (1, 0)),
    ), (torch.tensor(halts_from)[:, None].float(), torch.zeros(len(halts_from), dtype=torch.long))


def test_halting_depends_on_neither_the_window_nor_the_full_depth():
    model, data = counter([3, 60, 101, 149, 400])
    reports = [
        imr_fast.run_evaluation(model, data, halt=True, depth=depth, window=window, batch=batch)
        for depth, window, batch in ((200, 50, 5), (201, 50, 2), (200, 7, 3), (230, 120, 1))
    ]
    for report in reports:
        assert [row.stopped_at for row in report.rows] == [50, 100, 150, 150, None]
        for name in ("mean_answer", "last_answer", "last_settled_at", "residual"):
            ours, theirs = ([getattr(r, name) for r in x.rows[:4]] for x in (report, reports[0]))
            assert ours == theirs
        assert report["accuracy"]["last"][:200] == reports[0]["accuracy"]["last"]


def test_noise_goes_on_unchanged_after_other_examples_have_halted():
    model, data = counter([3, 400, 60, 400])
    options = {"depth": 160, "noise": 0.01, "window": 20}
    full = imr_fast.run_evaluation(model, data, **options)
    halting = imr_fast.run_evaluation(model, data, halt=True, batch=3, **options)
    assert halting["stopped_examples"] == 2
    assert halting.rows[1::2] == full.rows[1::2]


def test_every_figure_that_stopping_changes_is_marked():
    model, data = counter([3, 60, 101])
    options = {"depth": 200, "restarts": 2, "noise": 1e-3, "groups": [0, 0, 1]}
    full, halting = (imr_fast.run_evaluation(model, data, halt=on, **options) for on in (0, 1))
    of_the_run = {"updates", "updates_saved", "stopped_examples", "extrapolated", "halt", "notes"}
    changed = {key for key in full if full[key] != halting[key]} - of_the_run - {"seconds"}
    marked = {*halting["extrapolated"]["figures"]}
    assert changed | {"non_fixed_rate", "stability_counts", "mean_minus_last"} <= marked


@pytest.mark.parametrize(("wins", "losses", "ties"), [(6, 2, 12), (0, 0, 5), (1, 0, 0)])
def test_the_mean_minus_the_last_state(wins, losses, ties):
    """The state is x at depth 1, and then -x / 9."""
    model = imr_fast.ImR(
        lambda s, x: torch.where(s == 0, x[:, :1], x[:, 1:]),
        lambda s: F.pad(s, (1, 0)),
        start=lambda x: 0 * x[:, :1],
    )
    x = torch.tensor([[9.0, -1.0]] * wins + [[-9.0, 1.0]] * losses + [[1.0, 1.0]] * ties)
    found = imr_fast.run_evaluation(model, (x, torch.ones(len(x)).long()), depth=2)
    found = found["mean_minus_last"]
    assert found["accuracy"] == pytest.approx((wins - losses) / len(x))
    assert -1 <= found["low"] < min(0, found["accuracy"]) <= found["accuracy"] <= found["high"] <= 1
    assert found["high"] > 0.2


def test_a_report_says_when_rounding_could_cross_the_residuals_threshold():
    def warns(dtype):
        model = small_eqr(cells=16).compute_in(dtype)
        report = imr_fast.run_evaluation(model, TINY["data"], limit=1, depth=2, backend="reference")
        return any("rounding" in note.lower() for note in report["notes"])

    assert warns(torch.bfloat16) and not warns(torch.float32)


def turned(angle):
    cos, sin = torch.tensor(angle).cos(), torch.tensor(angle).sin()
    return lambda s, x: s @ torch.tensor([[cos, sin], [-sin, cos]])


@pytest.mark.parametrize(
    ("step", "regime"),
    [
        (lambda s, x: s + x, "diverging"),
        (lambda s, x: 1.02 * s, "diverging"),
        (lambda s, x: 9 * s, "diverging"),
        (lambda s, x: s + s.sign() / (1 + s.abs()), "diverging"),
        (turned(0.03), "cycle"),
        (lambda s, x: s * torch.tensor([0.95, 0.995]) + x, "fixed point"),
        (lambda s, x: 0.99 * s + x, "fixed point"),
        (lambda s, x: 0.5 * s, "fixed point"),
    ],
    ids=["drift", "growth", "overflow", "root", "slow rotation", "two rates", "approach", "decay"],
)
@pytest.mark.filterwarnings("ignore:.*non-finite")
def test_the_regimes(step, regime):
    model = imr_fast.ImR(step, torch.clone, start=torch.clone)
    data = torch.randn(3, 2), torch.zeros(3, dtype=torch.long)
    report = imr_fast.run_evaluation(model, data, depth=120, lyapunov=True)
    assert [row.regime for row in report.rows] == [regime] * 3
    assert report["by_regime"][regime]["accuracy"] == report["accuracy"]


def test_all_of_the_state_counts_for_the_regime():
    model = imr_fast.ImR(
        lambda s, x: {
            "constant": s["constant"],
            "chaotic": 3.9 * s["chaotic"] * (1 - s["chaotic"]),
        },
        lambda s: s["chaotic"],
        start=lambda x: {"constant": 1e6 + x, "chaotic": x},
    )
    data = torch.tensor([[0.2, 0.3]]), torch.zeros(1, dtype=torch.long)
    (row,) = imr_fast.run_evaluation(model, data, depth=120, lyapunov=True).rows
    assert (row.regime, row.fixed) == ("chaos", True)


def test_chaos_counts_beside_a_large_constant_in_the_same_tensor():
    def step(s, x):
        return torch.stack([s[:, 0], 3.9 * s[:, 1] * (1 - s[:, 1])], 1)

    model = imr_fast.ImR(step, torch.clone, start=torch.clone)
    data = torch.tensor([[1e5, 0.3]]), torch.zeros(1, dtype=torch.long)
    assert imr_fast.run_evaluation(model, data, depth=120, lyapunov=True).rows[0].regime == "chaos"


def test_a_state_that_comes_to_rest_late_is_not_diverging():
    model = imr_fast.ImR(lambda s, x: (1.1 * s).tanh(), torch.clone, start=torch.clone)
    data = torch.full((1, 2), 0.002), torch.zeros(1, dtype=torch.long)
    (row,) = imr_fast.run_evaluation(model, data, depth=100, lyapunov=True).rows
    assert row.regime == "fixed point"


@pytest.mark.parametrize("window", [4, 13, 50])
def test_a_halted_restart_is_chosen_by_its_last_updates_whatever_the_window(window):
    model = imr_fast.ImR(
        lambda s, x: (3 * s.roll(1, 1) + x).sin(),
        torch.clone,
        halt=lambda s: s[:, 0],
        start=torch.randn_like,
    )
    data = torch.randn(60, 2), torch.zeros(60, dtype=torch.long)
    options = {"depth": 47, "halt": True, "halt_every": 15, "restarts": 3}
    found, truth = (
        imr_fast.run_evaluation(model, data, window=each, **options).rows for each in (window, 2)
    )
    assert len({row.stopped_at for row in truth}) > 2
    assert [row.convergence_correct for row in found] == [row.convergence_correct for row in truth]


def test_nothing_is_kept_for_each_example_at_each_depth():
    data = torch.randn(2000, 2), torch.zeros(2000, dtype=torch.long)

    def peak(depth):
        tracemalloc.start()
        imr_fast.run_evaluation(echo(), data, depth=depth, batch=2000)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(1)
    assert peak(500) - peak(200) < 2000 * 300  # under a byte for each


def test_a_batch_is_sized_from_its_logits_too():
    sizes = []

    def head(state):
        sizes.append(len(state))
        return state.expand(-1, 2**20)

    data = torch.ones(40, 1), torch.zeros(40, dtype=torch.long)
    imr_fast.run_evaluation(echo(head), data, depth=1)
    assert max(sizes) <= max(4, torch.get_num_threads() // 2)


@pytest.mark.parametrize("batch", [None, 8])
def test_a_full_card_ends_in_the_right_answer(batch):
    def step(state, x):
        if len(x) > room and state.any():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return state / 2 + x

    model, room = imr_fast.ImR(step, torch.clone, start=torch.zeros_like), 100
    data, options = (torch.randn(9, 3), torch.arange(9) % 3), {"depth": 5, "window": 2}
    truth, room = imr_fast.run_evaluation(model, data, **options), 2
    report = imr_fast.run_evaluation(model, data, batch=batch, **options)
    assert report.rows == truth.rows and report["accuracy"] == truth["accuracy"]
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        imr_fast.run_evaluation(model, data, **options)


@pytest.mark.parametrize("is_finished", [False, True])
def test_what_release_2_left_in_a_folder_goes_on(is_finished):
    name = "report.json" if is_finished else "progress-0.json"
    stored = (FIXTURES / "evaluation" / f"release-2-{name}").read_text()
    Path("out").mkdir()
    Path("out", name).write_text(stored)
    model, seen = imr_fast.load(DT32), []
    options = {"limit": 4, "depth": 6, "batch": 2, "pictures": False}
    other = imr_fast.load(DT32)
    other.recall.weight.data[0, 0] += 1
    with pytest.raises(ValueError, match="another model"):
        imr_fast.run_evaluation(other, "ood-mazes:9", out="out", **options)
    report = imr_fast.run_evaluation(
        model, "ood-mazes:9", out="out", progress=lambda *counts: seen.append(counts), **options
    )
    whole = imr_fast.run_evaluation(model, "ood-mazes:9", **options)
    assert len(seen) == (2 if is_finished else 1)
    assert report["by_start_degree"].keys() == whole["by_start_degree"].keys()
    assert [row.groups for row in report.rows] == [row.groups for row in whole.rows]
    assert report["loss"]["mean"] == pytest.approx(whole["loss"]["mean"], rel=1e-5)
    assert json.loads(Path("out/report.json").read_text())["examples"] == 4


def test_an_evaluation_that_release_2_began_keeps_its_burn_in():
    Path("out").mkdir()
    shutil.copy(FIXTURES / "evaluation" / "release-2-progress-0.json", "out/progress-0.json")
    model = imr_fast.load(DT32)
    set_provenance(model, dataclasses.replace(provenance_of(model), burn_in=2))
    options = {"limit": 4, "depth": 6, "out": "out", "pictures": False}
    with pytest.raises(ValueError, match="another burn_in"):
        imr_fast.run_evaluation(model, "ood-mazes:9", burn_in=2, **options)
    assert imr_fast.run_evaluation(model, "ood-mazes:9", **options)["burn_in"] == 0
