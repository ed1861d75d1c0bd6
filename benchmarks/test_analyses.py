"""What the streamed analyses add to a bare rollout. A target of 0.91× is 10% more time."""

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
