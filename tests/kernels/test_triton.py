"""The Triton kernels' values, at sizes that do not divide their tiles."""

import copy

import pytest
import torch

import imr_fast
from imr_fast.kernels.eqr import fused
from imr_fast.kernels.eqr.reference import rotation_table
from imr_fast.kernels.noise import Noise
from imr_fast.kernels.trials import Workload, make_trial
from tests.helpers import DEVICE, assert_same, batch_for, error, gradients, small_eqr

pytest.importorskip("triton")
from imr_fast.kernels.triton import launch, running_sum, tiles

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("interpreter")]

SIZES = {  # positions, width, layers, heads, the two inner sizes, RoPE
    "mixer": (13, 44, 2, 0, 19, 70, 0),
    "wide mixer": (37, 150, 1, 0, 40, 130, 0),
    "long mixer": (131, 12, 1, 0, 40, 24, 0),
    "attention, head size 16": (70, 32, 1, 2, 32, 40, 1),
    "attention, head size 22": (67, 44, 1, 2, 44, 40, 1),
    "wide attention": (9, 138, 1, 2, 138, 24, 0),
}


def check_one_update(sizes, dtype, gradient, batch=2):
    workload = Workload("eqr", sizes, batch, dtype, torch.device(DEVICE), gradient)
    with torch.no_grad():
        truth = make_trial(workload, "reference", torch.float64).results(gradient)
        found, plain = (
            make_trial(workload, b, dtype).results(gradient) for b in ("triton", "reference")
        )
    for ours, theirs, true in zip(found, plain, truth, strict=True):
        assert error(ours, true) <= (3e-6 if dtype == torch.float32 else 2 * error(theirs, true))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", SIZES)
def test_forward_and_backward(name, dtype, nan_in_fresh_buffers):
    check_one_update(SIZES[name], dtype, gradient=True)


@pytest.mark.parametrize(
    ("tier", "dtype"), [("fp32", torch.float32), ("few", torch.bfloat16), ("tight", torch.bfloat16)]
)
@pytest.mark.parametrize("sizes", [(5, 134, 1, 0, 9, 20, 0), (35, 28, 1, 2, 28, 20, 1)])
def test_every_tiling(sizes, tier, dtype, monkeypatch):
    monkeypatch.setattr(tiles, "tier", lambda *_: tier)
    check_one_update(sizes, dtype, gradient=tier == "fp32", batch=1)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(97, 512, 2, 0, 512, 1536, 0), (916, 128, 1, 8, 128, 512, 1)])
@pytest.mark.parametrize("batch", [1, 100])
def test_the_papers_sizes(sizes, batch):
    check_one_update(sizes, torch.bfloat16, gradient=batch == 1, batch=batch)


@pytest.mark.parametrize("mixing", ["mixer", "attention"])
def test_many_steps_with_noise_burn_in_and_gradients(mixing):
    model = small_eqr(mixing).to(DEVICE)
    x = batch_for(model, 2).to(DEVICE)
    # On a GPU, more steps than run before the graph is captured.
    depth = 6 if DEVICE == "cuda" else 4
    options = {
        "depth": depth,
        "burn_in": 1,
        "grad_steps": 1,
        "noise": 0.1,
        "seeds": torch.arange(2),
    }
    out, kept = (model(x, backend="triton", lean=lean, **options) for lean in (True, False))
    plain = model(x, backend="reference", **options)
    assert out.backend == "triton" and error(out.mean_logits, plain.mean_logits) < 5e-4
    lean = gradients(model, out)
    assert_same(lean, gradients(model, kept), 1e-6)
    assert_same(lean, gradients(model, plain), 5e-3)


def test_the_running_sum_of_logits():
    total, term = (
        torch.full((3, 700), 256.0, device=DEVICE),
        torch.ones(700, 3, device=DEVICE).bfloat16().T,
    )
    running_sum.add_into(total, term)
    assert (total == 257).all()
    counter = imr_fast.ImR(lambda s, x: s + 1, lambda s: s, depth=4)
    out = counter(None, torch.zeros(2, device=DEVICE), backend="triton", grad_steps=None)
    assert (out.backend, out.mean_logits.tolist()) == ("triton", [2.5, 2.5])


def launches_of_steps(model, steps, monkeypatch):
    """Every launch, and every torch operator, of a loop's steps after its first."""
    x, calls = torch.ones(1, model.config.cells or 900, dtype=torch.long), []

    class Operators(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, arguments=(), options=None):
            assert operator.is_view, f"{operator} is a launch, an allocation or a host read"
            return operator(*arguments, **(options or {}))

    def record(kernel, programs, *arguments, **constants):
        plain = [a.data_ptr() if isinstance(a, torch.Tensor) else a for a in arguments]
        calls.append((kernel, programs, plain, constants))

    monkeypatch.setattr(launch, "launch", record)
    monkeypatch.setattr("imr_fast.kernels.backends.obstacle", lambda *_: None)
    with torch.no_grad():
        dynamics = model.bind(x, Noise(0.01), "triton")
        loop = dynamics.loop(dynamics.start(None))
        loop.advance(1)
        calls.clear()
        with Operators():
            loop.advance(steps)
    return calls


@pytest.mark.parametrize(
    ("preset", "sizes", "each"),
    [
        ("sudoku", {}, 3),
        ("maze", {}, 4),
        ("maze", {"width": 512}, 4),
        ("sudoku", {"cells": 900}, 3),
    ],
)
def test_launches_are_few_and_the_same_at_every_step(preset, sizes, each, monkeypatch):
    """So replaying one step's graph is the same as running the next, whose noise is fresh."""
    model = imr_fast.EqR(preset, **sizes)
    calls = launches_of_steps(model, 2, monkeypatch)
    step = each * model.config.layers * (model.config.low_updates + 1)
    assert len(calls) == 2 * step and calls[:step] == calls[step:]


def test_tf32_only_on_request():
    assert launch.precision(torch.float32) == "ieee"
    torch.set_float32_matmul_precision("high")
    try:
        assert launch.precision(torch.float32) == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_opcheck():
    def tensor(*shape):
        return torch.randn(shape, device=DEVICE, requires_grad=True)

    qkv, seeds = tensor(2, 5, 48), torch.arange(2, device=DEVICE)
    out, log_sums = (part.detach() for part in fused.attend(qkv, 1, 0.25))
    weights = [weight.detach() for weight in small_eqr().to(DEVICE).layers.parameters()]
    states = torch.randn(3, 2, 13, 20, device=DEVICE).unbind()
    cases = {
        "gate": (qkv,),
        "gate_backward": (qkv.detach(), tensor(2, 5, 24).detach()),
        "add_norm": (tensor(2, 7), tensor(7, 2).T, 7, 1e-5),
        "add_norm_backward": (out, out, out, 16, 1e-5),
        "rope": (qkv, rotation_table(5, 16, 100.0, qkv), False),
        "attend": (qkv, 1, 0.25),
        "attend_backward": (qkv.detach(), out, log_sums, out, 1, 0.25),
        "damp": (qkv, tensor(2, 5, 48), seeds, 3, 0.95, 0.1),
        "normal": (seeds, 3, 5, 6, "triton"),
        "eqr_advance": (*states, weights, None, seeds, 0, 1, 0.95, 1e-5, 0.1, 2, 1, "triton"),
    }
    for name, arguments in cases.items():
        results = torch.library.opcheck(getattr(torch.ops.imr_fast, name), arguments)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("mixing", ["mixer", "attention"])
def test_fullgraph_compile(mixing):
    torch.compiler.reset()
    model = small_eqr(mixing, low_updates=1).to(DEVICE).train()
    x, twin = batch_for(model, 2).to(DEVICE), copy.deepcopy(model)
    options = {"depth": 2, "grad_steps": 1, "backend": "triton", "seeds": torch.arange(2)}
    compiled = torch.compile(
        model, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager"
    )
    assert_same(gradients(model, compiled(x, **options)), gradients(twin, twin(x, **options)), 1e-4)
