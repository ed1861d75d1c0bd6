"""What the streamed analyses add to a bare rollout. A target of 0.91× is 10% more time."""

from functools import partial

import pytest
import torch

import imr_fast
from imr_fast.tasks.sources import load_data

# The model, its data, the examples and the depth. The last 64 steps are watched for their
# residual, so a deeper evaluation pays less than these.
MODELS = {
    "DT": (lambda: imr_fast.DeepThinking(128), "ood-mazes:9", 14, 256),
    "EqR maze": (lambda: imr_fast.EqR("maze"), "maze-unique", 4, 48),
    "EqR sudoku": (lambda: imr_fast.EqR("sudoku"), "sudoku", 4, 32),
}


@pytest.mark.parametrize("name", MODELS)
def test_overhead(race, name):
    build, source, count, depth = MODELS[name]
    torch.manual_seed(0)
    model, data = build().eval(), load_data(source, "test", count)
    x = data.parts[0].batch(slice(None))[0]
    race(
        f"Analyses, {name}, depth {depth}, CPU",
        "run_evaluation",
        lambda: imr_fast.run_evaluation(model, data, depth=depth),
        count * depth,
        1 / 1.1,
        rivals={"plain rollout": lambda: model(x, depth=depth)},
    )


@pytest.mark.parametrize("count", [2, 200])
def test_a_small_model(race, count):
    model, data = imr_fast.load("sudoku-small"), load_data("sudoku", "test", count)
    x = data.parts[0].batch(slice(None))[0]
    race(
        f"Analyses, sudoku-small, batch {count}, depth 1,000, CPU",
        "run_evaluation",
        lambda: imr_fast.run_evaluation(model, data, depth=1000),
        count * 1000,
        1 / 1.15,
        rounds=15 if count == 2 else 1,
        rivals={"plain rollout": lambda: model(x, depth=1000)},
    )


@pytest.mark.parametrize(
    ("name", "source"), [("sudoku-small", "sudoku"), ("dt-maze-small", "ood-mazes:9")]
)
def test_early_stopping_where_nothing_stops(race, name, source):
    """No example stops within its burn-in, but all that the rule needs is computed."""
    model, data = imr_fast.load(name), load_data(source, "test", 8)
    evaluate = partial(imr_fast.run_evaluation, model, data, depth=300, burn_in=299)
    race(
        f"Early stopping where nothing stops, {name}, CPU",
        "early_stop",
        partial(evaluate, early_stop=True),
        8 * 300,
        1 / 1.05,
        rivals={"plain evaluation": evaluate},
    )
