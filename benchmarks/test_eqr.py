"""EqR at the paper's sizes, with the prefix."""

from functools import partial

import pytest
import torch

import imr_fast
from benchmarks.plain import PlainEqR

PLAIN = {"plain eager": {}, "plain compiled": {"compiled": True}}
CELLS = {"maze": 900, "sudoku": 81}


def runner(task, path, batch, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    torch.compiler.reset()
    model = imr_fast.EqR(task).compute_in(dtype).to(device).eval()
    x = torch.randint(1, model.config.tokens, (batch, CELLS[task]), device=device)
    shape = (2, batch, CELLS[task] + 16, model.config.width)
    state = tuple(torch.randn(shape, dtype=dtype, device=device))
    if path in PLAIN:
        plain = PlainEqR(model, dtype, **PLAIN[path])
        return lambda **options: plain(x, state, **options)
    return lambda **options: model(x, state=state, backend=path, **options).mean_logits


@pytest.mark.parametrize(("task", "target"), [("maze", 1.7), ("sudoku", 1.2)])
def test_evaluation(race, task, target):
    runs = {path: partial(runner(task, path, 8), depth=3) for path in (*PLAIN, "native")}
    case = f"EqR {task} evaluation, batch 8, float32, CPU"
    race(case, "native", runs.pop("native"), 8 * 3, target, rivals=runs)


@pytest.mark.gpu
@pytest.mark.parametrize("path", [*PLAIN, "triton"])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("batch", [1, 768])
@pytest.mark.parametrize(("task", "target"), [("maze", 2.0), ("sudoku", 1.5)])
def test_on_gpu(race, task, target, batch, training, path):
    # Plain autograd needs over 100 GB for batch 768, so it takes micro-batches.
    pieces = 8 if training and path in PLAIN and batch > 1 else 1
    run = runner(task, path, batch // pieces, torch.bfloat16, "cuda")
    depth = 36 if training or batch > 1 else 256

    def train():
        for _ in range(pieces):
            run(depth=depth, grad_steps=4, noise=0.01).square().mean().backward()

    race(
        f"EqR {task} {'training' if training else 'evaluation'}, batch {batch}, bfloat16, GPU",
        path,
        train if training else lambda: run(depth=depth),
        batch * depth,
        None if path in PLAIN else target,
        rounds=2,
    )
