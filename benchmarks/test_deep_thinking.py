"""Deep Thinking at width 128, with the head and the mean."""

from functools import partial

import pytest
import torch

import imr_fast
from benchmarks.plain import PlainDT
from imr_fast.tasks.sources import load_data

PLAIN = {
    "plain eager": {},
    "plain channels-last": {"channels_last": True},
    "plain compiled": {"channels_last": True, "compiled": True},
}


def runner(path):
    torch.manual_seed(0)
    torch.compiler.reset()
    model = imr_fast.DeepThinking(128).eval()
    if path in PLAIN:
        return PlainDT(model, torch.float32, **PLAIN[path])
    return lambda x, depth, grad_steps=None: (
        model(x, depth=depth, grad_steps=grad_steps, backend=path).mean_logits
    )


def mazes(size, count):
    return load_data(f"ood-mazes:{size}", "test", count).parts[0].batch(slice(None))[0]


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
