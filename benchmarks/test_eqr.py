"""EqR at the paper's sizes, with the prefix."""

from functools import partial

import pytest
import torch

import imr_fast
from benchmarks.plain import PlainEqR

PLAIN = {"plain eager": {}, "plain compiled": {"compiled": True}}
CELLS = {"maze": 900, "sudoku": 81}


def runner(task, path, batch):
    torch.manual_seed(0)
    torch.compiler.reset()
    model = imr_fast.EqR(task).eval()
    x = torch.randint(1, model.config.tokens, (batch, CELLS[task]))
    shape = (2, batch, CELLS[task] + 16, model.config.width)
    state = tuple(torch.randn(shape))
    if path in PLAIN:
        plain = PlainEqR(model, torch.float32, **PLAIN[path])
        return lambda **options: plain(x, state, **options)
    return lambda **options: model(x, state=state, backend=path, **options).mean_logits


@pytest.mark.parametrize(("task", "target"), [("maze", 1.7), ("sudoku", 1.2)])
def test_evaluation(race, task, target):
    runs = {path: partial(runner(task, path, 8), depth=3) for path in (*PLAIN, "native")}
    case = f"EqR {task} evaluation, batch 8, float32, CPU"
    race(case, "native", runs.pop("native"), 8 * 3, target, rivals=runs)
