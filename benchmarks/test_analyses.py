"""What the streamed analyses add to a bare rollout. A target of 0.91× is 10% more time."""

import pytest
import torch

import imr_fast
from imr_fast.data.sources import load_data

# The model, its data, the examples and the depth. At such depths every step, or every other one,
# is watched for its residual; in a deep evaluation only the last 64 are.
MODELS = {
    "DT": (lambda: imr_fast.DeepThinking(128), "ood-mazes:9", 14, 128),
    "EqR maze": (lambda: imr_fast.EqR("maze"), "maze-unique", 8, 64),
    "EqR sudoku": (lambda: imr_fast.EqR("sudoku"), "sudoku", 8, 32),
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
