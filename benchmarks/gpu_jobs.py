"""Whole jobs, from the user's call to its result, against the work that is in them."""

import copy
from functools import partial
from pathlib import Path

import torch
from torch import nn

import imr_fast
from benchmarks import gpu_cases
from benchmarks.gpu_cases import PLAIN_DT, Case, dtype_on
from benchmarks.plain import PlainDT
from imr_fast.tasks.sources import load_data
from imr_fast.training.prepare import prepare
from imr_fast.training.run import plan_run
from imr_fast.training.trainer import Trainer

WITHIN_A_TENTH = 1 / 1.1


def _trainer(device, **changes):
    few = {"train_examples": 4 if device.name == "cpu" else 200, "validation_examples": 1}
    setup = prepare(plan_run(few | {"evaluate": False} | changes), torch.device(device.name))
    return Trainer(setup, Path("unused"))  # `advance` writes nothing


def dt_update(device):
    """With the loss, Adam and new examples. The baseline is spared the examples."""
    dry = device.name == "cpu"
    sizes, updates = ({"width": 8, "depth": 2, "batch": 1}, 1) if dry else ({}, 10)
    ours = _trainer(device, preset="dt-progressive", progressive_weight=0, readout="mean", **sizes)
    (x, target), depth = ours.slots.examples(), ours.settings.depth

    def theirs(options):
        model = copy.deepcopy(ours.model)
        plain = PlainDT(model, model.dtype, **options)
        adam = torch.optim.Adam(model.parameters(), 1e-7, fused=True, capturable=not dry)

        def run():
            for _ in range(updates):
                adam.zero_grad()
                nn.functional.cross_entropy(plain(x, depth, depth), target).backward()
                adam.step()

        return run

    plain = {name: theirs(options) for name, options in PLAIN_DT.items()}
    paths = {"auto": partial(ours.advance, updates)}
    return Case(ours.model.dtype, updates, paths, plain, {"auto": 1.1})


def quickstart_update(device):
    sizes, updates = ({"batch": 1}, 1) if device.name == "cpu" else ({}, 10)
    ours, eager = (_trainer(device, cuda_graph=on, **sizes) for on in (True, False))
    case = Case(ours.model.dtype, updates, {"auto": partial(ours.advance, updates)}, {})
    case.rivals, case.most_ms = {"no graph": partial(eager.advance, updates)}, 2 * updates
    return case


def _model(name, device):
    dry = device.name == "cpu"
    paper = partial(imr_fast.EqR, width=16, layers=1) if dry else imr_fast.EqR
    model = paper() if name == "paper" else imr_fast.load(name)
    dtype = dtype_on(device, torch.float16)  # as the commands' default
    return model.compute_in(dtype).to(device.name).eval()


def evaluation(name, source, batch, depth, device):
    model, (batch, depth) = _model(name, device), (1, 2) if device.name == "cpu" else (batch, depth)
    data = load_data(source, "test", min(batch, 100))  # generating more would take longer than all
    data = data.with_parts(data.parts[0].select(torch.arange(batch).numpy() % len(data)))
    x = data.parts[0].batch(slice(None))[0].to(device.name)
    ours = {"auto": partial(imr_fast.run_evaluation, model, data, depth=depth, batch=batch)}
    case = Case(model.dtype, depth, ours, {}, {"auto": WITHIN_A_TENTH})
    case.rivals = {"bare rollout": partial(model, x, depth=depth)}
    return case


def early_stopping(device):
    model, (limit, depth) = _model("dt-maze-small", device), (None, 5000)
    if device.name == "cpu":
        limit, depth = 1, 2
    data = load_data("ood-mazes:9,19", "test", limit)
    whole = partial(imr_fast.run_evaluation, model, data, depth=depth)
    case = Case(model.dtype, depth, {"auto": partial(whole, early_stop=True)}, {}, {"auto": 8.0})
    case.rivals = {"no early stopping": whole}
    return case


def module(device):
    batch, depth = (1, 2) if device.name == "cpu" else (32, 500)
    layer = nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True).to(device.name)
    head, x = nn.Linear(128, 10).to(device.name), torch.randn(batch, 16, 128, device=device.name)
    ours = imr_fast.ImR(
        lambda s, x: layer(s + x), head, start=torch.zeros_like, grad_steps=None, cuda_graph=True
    )

    @torch.no_grad()
    def plain():
        state, total = torch.zeros_like(x), 0
        for _ in range(depth):
            state = layer(state + x)
            total = total + head(state)
        return total / depth

    paths = {"auto": partial(ours, x, depth=depth)}
    return Case(x.dtype, depth, paths, {"eager": plain}, {"auto": WITHIN_A_TENTH})


JOBS = {
    "job-quickstart": quickstart_update,
    "job-module": module,
    "job-early-stop": early_stopping,
    "job-sudoku-small": partial(evaluation, "sudoku-small", "sudoku", 768, 800),
    "job-sudoku": partial(evaluation, "paper", "sudoku", 768, 100),
    "job-dt-small": partial(evaluation, "dt-maze-small", "ood-mazes:19", 100, 5000),
    "job-dt-update": dt_update,
}
# The most telling come first, for a run that is cut short.
FIRST = (
    *("sudoku-eval-768", "maze-eval-768", "dt-eval-99", "job-sudoku", "job-quickstart"),
    *("sudoku-training-768", "job-dt-small", "job-dt-update"),
)
CASES = dict.fromkeys(FIRST) | gpu_cases.CASES | JOBS
