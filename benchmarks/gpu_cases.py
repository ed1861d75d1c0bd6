"""What the GPU benchmarks run: our paths, their plain rivals, and the targets for an H100."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

import imr_fast
from benchmarks.plain import PlainDT, PlainEqR
from imr_fast.tasks.sources import load_data

CELLS = {"maze": 900, "sudoku": 81}
# What compiled autograd kept for one example at K = 4 on an H100. Eager gets twice the room.
TRAINING_BYTES = {"maze": 109e6, "sudoku": 164e6}
# Of the card's memory. A baseline needs it twice: its graph keeps a pool of its own.
TRAINING_SHARE = 0.4
# Compiled comes first, so that eager's smaller blocks of memory fit into those that it leaves.
PLAIN_EQR = {"compiled": {"compiled": True}, "eager": {}}
PLAIN_DT = {
    "compiled": {"channels_last": True, "compiled": True},
    "channels-last": {"channels_last": True},
    "eager": {},
}


@dataclass
class Case:
    dtype: torch.dtype
    updates: int  # in one call of a path
    ours: dict[str, Callable]  # by backend
    plain: dict[str, Callable]
    targets: dict[str, float] = field(default_factory=dict)  # by backend
    most_gb: float | None = None
    pieces: dict[str, int] = field(default_factory=dict)  # micro-batches, by plain path
    rivals: dict[str, Callable] = field(default_factory=dict)  # baselines that no graph can hold
    most_ms: float | None = None


def dtype_on(device, half):
    return torch.float32 if device.name == "cpu" else half


def _backward(logits):
    logits.square().mean().backward()


def _eqr(device, task, batch):
    dry, dtype = device.name == "cpu", dtype_on(device, torch.bfloat16)
    sizes = {"width": 16, "heads": 2, "layers": 1, "low_updates": 1} if dry else {}
    model = imr_fast.EqR(task, **sizes).compute_in(dtype).to(device.name).eval()
    batch, cells = (4, 81) if dry else (batch, CELLS[task])
    x = torch.randint(1, model.config.tokens, (batch, cells), device=device.name)
    shape = (2, batch, cells + model.config.prefix, model.config.width)
    return model, x, tuple(torch.randn(shape, dtype=dtype, device=device.name))


def eqr_evaluation(task, batch, depth, target, device):
    model, x, state = _eqr(device, task, batch)
    depth = 2 if device.name == "cpu" else depth
    plain = {
        name: partial(PlainEqR(model, model.dtype, **options), x, state, depth)
        for name, options in PLAIN_EQR.items()
    }
    ours = {"auto": partial(model, x, state=state, depth=depth, backend="auto")}
    return Case(model.dtype, depth, ours, plain, {"auto": target})


def micro_batches(batch, bytes_each, memory):
    """The fewest pieces, a power of two, in which plain autograd fits."""
    pieces = 1
    while 2 * pieces <= batch and batch / pieces * bytes_each > TRAINING_SHARE * memory:
        pieces *= 2
    return pieces


def bytes_to_compile(name, memory):
    """Estimate how much of a card's `memory` the case takes while it compiles, beside others."""
    task, _, kind = name.partition("-")
    if kind == "training-768":
        pieces = micro_batches(768, TRAINING_BYTES[task], memory)
        return 768 / pieces * TRAINING_BYTES[task] + 3e9
    if name == "dt-eval-99":
        return 12e9
    return 5e9 if name.endswith("768") or name == "job-sudoku" else 2e9


def eqr_training(task, target, device):
    model, x, state = _eqr(device, task, 768)
    depth, grad_steps = (2, 1) if device.name == "cpu" else (36, 4)
    options = {"depth": depth, "grad_steps": grad_steps, "noise": 0.01}

    def ours():
        _backward(model(x, state=state, backend="auto", **options).mean_logits)

    def in_pieces(plain, pieces):
        for tokens, *start in zip(*(part.chunk(pieces) for part in (x, *state)), strict=True):
            _backward(plain(tokens, start, **options))

    case = Case(model.dtype, depth, {"auto": ours}, {}, {"auto": target}, most_gb=12)
    for name, kind in PLAIN_EQR.items():
        bytes_each = TRAINING_BYTES[task] * (1 if name == "compiled" else 2)
        case.pieces[name] = micro_batches(len(x), bytes_each, device.memory)
        plain = PlainEqR(copy.deepcopy(model), model.dtype, **kind)
        case.plain[name] = partial(in_pieces, plain, case.pieces[name])
    return case


def _dt(device, size, count, half):
    width, count = (8, 1) if device.name == "cpu" else (128, count)
    model = imr_fast.DeepThinking(width).compute_in(dtype_on(device, half)).to(device.name).eval()
    x = load_data(f"ood-mazes:{size}", "test", count).parts[0].batch(slice(None))[0]
    return model, x.to(device.name)


def dt_evaluation(size, depth, device):
    model, x = _dt(device, size, 100, torch.float16)
    depth = 2 if device.name == "cpu" else depth
    backends = ("native", "auto") if device.name == "cpu" else ("native", "cudnn", "auto")
    ours = {backend: partial(model, x, depth=depth, backend=backend) for backend in backends}
    plain = {
        name: partial(PlainDT(model, model.dtype, **options), x, depth)
        for name, options in PLAIN_DT.items()
    }
    return Case(model.dtype, depth, ours, plain, {"native": 1.6})


def dt_training(device):
    model, x = _dt(device, 9, 50, torch.bfloat16)
    depth = 2 if device.name == "cpu" else 30

    def ours(backend):
        _backward(model(x, depth=depth, grad_steps=depth, backend=backend).mean_logits)

    def theirs(plain):
        _backward(plain(x, depth, depth))

    plain = {
        name: partial(theirs, PlainDT(copy.deepcopy(model), model.dtype, **options))
        for name, options in PLAIN_DT.items()
    }
    return Case(model.dtype, depth, {b: partial(ours, b) for b in ("native", "auto")}, plain)


# Each takes the device.
CASES = {
    "maze-eval-768": partial(eqr_evaluation, "maze", 768, depth=8, target=3.0),
    "sudoku-eval-768": partial(eqr_evaluation, "sudoku", 768, depth=8, target=2.2),
    "dt-eval-9": partial(dt_evaluation, 9, depth=40),
    "dt-eval-99": partial(dt_evaluation, 99, depth=10),
    "maze-eval-8": partial(eqr_evaluation, "maze", 8, depth=64, target=1.5),
    "sudoku-eval-8": partial(eqr_evaluation, "sudoku", 8, depth=64, target=1.3),
    "maze-training-768": partial(eqr_training, "maze", target=2.2),
    "sudoku-training-768": partial(eqr_training, "sudoku", target=2.3),
    "dt-training-50": dt_training,
}
