"""Deep Thinking at width 128, with the head and the mean."""

from functools import partial

import pytest
import torch

import imr_fast
from benchmarks.plain import PlainDT
from imr_fast.data.sources import load_data

PLAIN = {
    "plain eager": {},
    "plain channels-last": {"channels_last": True},
    "plain compiled": {"channels_last": True, "compiled": True},
}


def runner(path, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch.compiler.reset()
    model = imr_fast.DeepThinking(128).compute_in(dtype).to(device).eval()
    if path in PLAIN:
        return PlainDT(model, dtype, **PLAIN[path])
    return lambda x, depth, grad_steps=None: (
        model(x, depth=depth, grad_steps=grad_steps, backend=path).mean_logits
    )


def mazes(size, count, device="cpu"):
    return load_data(f"ood-mazes:{size}", "test", count).parts[0].batch(slice(None))[0].to(device)


@pytest.mark.parametrize(("size", "count"), [(9, 16), (59, 1)])
def test_evaluation(race, size, count):
    x, depth = mazes(size, count), 30
    runs = {path: partial(runner(path), x, depth) for path in (*PLAIN, "native")}
    case = f"DT evaluation, {count} of {x.shape[-1]}×{x.shape[-1]}, float32, CPU"
    race(case, "native", runs.pop("native"), count * depth, 2.7, rivals=runs)


def training_pass(run, x):
    run(x, 30, 30).square().mean().backward()


def test_training(race):
    x = mazes(9, 8)
    runs = {path: partial(training_pass, runner(path), x) for path in (*PLAIN, "native")}
    case = "DT training, 8 of 24×24, L = K = 30, float32, CPU"
    race(case, "native", runs.pop("native"), 8 * 30, 1.2, rounds=3, rivals=runs)


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["plain channels-last", "plain compiled", "cudnn", "native"])
def test_ood_mazes_on_gpu(race, path):
    """Every update costs the same, so 20 of them give the ratio for depth 5,000."""
    parts = [mazes(size, 100, "cuda") for size in range(9, 100, 10)]
    run = runner(path, torch.bfloat16, "cuda")
    with torch._dynamo.config.patch(recompile_limit=32):
        race(
            "DT evaluation, all of ood-mazes, bfloat16, GPU",
            path,
            lambda: [run(x, 20) for x in parts],
            1000 * 20,
            None if path in PLAIN else 1.5,
            rounds=2,
        )


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["plain channels-last", "plain compiled", "native"])
def test_training_on_gpu(race, path):
    x, run = mazes(9, 50, "cuda"), runner(path, torch.bfloat16, "cuda")
    case = "DT training, 50 of 24×24, L = K = 30, bfloat16, GPU"
    race(case, path, partial(training_pass, run, x), 50 * 30)
