"""What the streamed analyses add to a bare rollout. A target of 0.91× is 10% more time."""

import pytest
import torch

import imr_fast
from imr_fast.data.sources import load_data

MODELS = {
    "DT": (lambda: imr_fast.DeepThinking(128), "ood-mazes:9", 8, 200),
    "EqR maze": (lambda: imr_fast.EqR("maze"), "maze-unique", 2, 80),
    "EqR sudoku": (lambda: imr_fast.EqR("sudoku"), "sudoku", 2, 64),
}


@pytest.mark.parametrize("path", ["plain rollout", "run_evaluation"])
@pytest.mark.parametrize("name", MODELS)
def test_overhead(race, name, path):
    build, source, count, depth = MODELS[name]
    torch.manual_seed(0)
    model, data = build().eval(), load_data(source, "test", count)
    x = data.parts[0].batch(slice(None))[0]
    case = f"Analyses, {name}, depth {depth}, CPU"
    if path == "plain rollout":
        race(case, path, lambda: model(x, depth=depth), count * depth, rounds=3)
    else:
        evaluate = imr_fast.run_evaluation
        race(
            case, path, lambda: evaluate(model, data, depth=depth), count * depth, 1 / 1.1, rounds=3
        )
