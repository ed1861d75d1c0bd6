"""Whole models on the Triton kernels."""

import copy

import pytest
import torch

import imr_fast
from imr_fast.core.noise import Noise
from imr_fast.kernels import select
from imr_fast.kernels.registry import Tiles
from tests.helpers import DEVICE, assert_same, batch_for, error, gradients, lively_dt, small_eqr
from tests.kernels.catalogue import force

pytest.importorskip("triton")
from imr_fast.kernels import triton_utils
from imr_fast.kernels.eqr.attention_backward import attend
from imr_fast.kernels.eqr.swiglu import pack

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("interpreter")]


def against_float64(model, x, dtype, **options):
    """Our errors and plain PyTorch's, in the state, the logits and each gradient."""

    def results(backend, dtype):
        out = model.compute_in(dtype)(x, backend=backend, **options)
        return [*out.state, out.mean_logits, *gradients(model, out).values()]

    with torch.no_grad():  # so that all precisions have the same weights
        for weight in model.parameters():
            weight.copy_(weight.to(dtype))
    ours, plain, truth = (
        results(*way)
        for way in (("triton", dtype), ("reference", dtype), ("reference", torch.float64))
    )
    return [(error(a, true), error(b, true)) for a, b, true in zip(ours, plain, truth, strict=True)]


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "sizes",
    [
        {"mixing": "mixer", "layers": 2, "width": 44},
        {"mixing": "mixer", "width": 136},
        {"mixing": "attention", "layers": 2, "width": 44},
        pytest.param({"mixing": "attention", "width": 144, "heads": 3}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_first_choices_in_16_bits(sizes, dtype, nan_in_fresh_buffers):
    model = small_eqr(**sizes).to(DEVICE)
    # The prefix's gradient comes from one row of each example, too few in a smaller batch to judge.
    batch = 6 if sizes["width"] == 44 else 3
    x, options = batch_for(model, batch).to(DEVICE), {"noise": 0.25, "seeds": torch.arange(batch)}
    for ours, plain in against_float64(model, x, dtype, depth=2, grad_steps=1, **options):
        assert ours <= 2 * plain + 1e-7


@pytest.mark.parametrize(
    ("mixing", "choices"),
    [
        ("mixer", {"mixing": "split", "swiglu": "reference"}),
        ("mixer", {"mixing": "reference", "swiglu": "split"}),
        ("attention", {"attention": "online", "post_attention": "reference"}),
        ("attention", {"attention": "reference", "post_attention": "split"}),
    ],
)
def test_any_operation_can_fall_back_alone(mixing, choices, monkeypatch):
    model = small_eqr(mixing, layers=2).to(DEVICE)
    x = batch_for(model, 2).to(DEVICE)
    options = {"depth": 4, "burn_in": 1, "noise": 0.1, "seeds": torch.arange(2)}
    force(monkeypatch, "triton", **choices)
    ours, plain = (model(x, backend=name, **options) for name in ("triton", "reference"))
    assert error(ours.mean_logits, plain.mean_logits) < 5e-4


def test_deep_thinking_is_scored_as_the_reference_scores_it():
    model = lively_dt(4).to(DEVICE)
    data = batch_for(model, 5), torch.zeros(5, 7, 10, dtype=torch.long)
    data[1][:2] = model.predict(model(data[0].to(DEVICE), depth=7).mean_logits.cpu(), data[0])[:2]
    ours, plain = (
        imr_fast.run_evaluation(model, data, depth=7, window=2, backend=name)
        for name in ("triton", "reference")
    )
    assert ours["backend"] == "triton" and ours["accuracy"]["mean"][-1] >= 0.4
    assert all(ours[key] == plain[key] for key in ("accuracy", "stability", "median_settled_at"))


@pytest.mark.parametrize("mixing", ["mixer", pytest.param("attention", marks=pytest.mark.slow)])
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


@pytest.mark.parametrize("backend", ["reference", "native", "triton"])
@pytest.mark.parametrize("make", [lambda: small_eqr(low_updates=1), lambda: lively_dt(4)])
def test_a_resumed_loop_draws_the_noise_of_its_depth(make, backend):
    device = DEVICE if backend == "triton" else "cpu"
    model = make().to(device)
    x = batch_for(model, 1).to(device)
    with torch.no_grad():
        dynamics = model.bind(x, Noise(0.25, seeds=torch.arange(1)), backend)
        whole = dynamics.loop(dynamics.start(None))
        whole.advance(1, average=False)
        resumed = dynamics.loop(whole.state)
        resumed.resume(None, None, 1)
        whole.advance(1)
        resumed.advance(1)
    assert error(resumed.total, whole.total) < 1e-5


def test_the_running_sum_of_logits():
    total, term = (
        torch.full((3, 700), 256.0, device=DEVICE),
        torch.ones(700, 3, device=DEVICE).bfloat16().T,
    )
    triton_utils.add_into(total, term)
    assert (total == 257).all()
    counter = imr_fast.ImR(lambda s, x: s + 1, lambda s: s, depth=4)
    out = counter(None, torch.zeros(2, device=DEVICE), backend="triton", grad_steps=None)
    assert (out.backend, out.mean_logits.tolist()) == ("triton", [2.5, 2.5])


def launches_of_steps(model, steps, monkeypatch):
    """Every launch, ours or cuBLAS's, of a loop's steps after its first."""
    x, calls = torch.ones(1, model.config.cells or 900, dtype=torch.long), []

    def plain(arguments):
        leaves = [getattr(a, "base", a) for a in torch.utils._pytree.tree_leaves(arguments)]
        return [a.data_ptr() if isinstance(a, torch.Tensor) else a for a in leaves]

    class Operators(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, arguments=(), options=None):
            if operator in (torch.ops.aten.addmm_.default, torch.ops.aten.mm.out):
                calls.append((operator, plain((arguments, options))))
                return options.get("out", arguments[0])
            assert operator.is_view, f"{operator} is a launch, an allocation or a host read"
            return operator(*arguments, **(options or {}))

    def record(kernel, programs, arguments, constants):
        calls.append((kernel, programs, plain(arguments), constants))

    monkeypatch.setattr(triton_utils, "start", record)
    monkeypatch.setattr(select, "obstacle", lambda *_: None)
    with torch.no_grad():
        dynamics = model.bind(x, Noise(0.01), "triton")
        loop = dynamics.loop(dynamics.start(None))
        with Operators():
            loop.advance(1, average=False)
            calls.clear()
            loop.advance(steps, average=False)
    return calls


@pytest.mark.parametrize(
    ("preset", "sizes", "dtype", "most"),
    [
        ("sudoku", {}, torch.bfloat16, 4),
        ("sudoku", {}, torch.float32, 5),
        ("sudoku", {"width": 128}, torch.float16, 2),
        ("sudoku", {"cells": 900}, torch.bfloat16, 5),
        ("maze", {}, torch.bfloat16, 2),
        ("maze", {}, torch.float32, 4),
        ("maze", {"width": 512}, torch.bfloat16, 7),
    ],
)
def test_launches_are_few_and_the_same_at_every_step(preset, sizes, dtype, most, monkeypatch):
    """So replaying one step's graph is the same as running the next, whose noise is fresh."""
    model = imr_fast.EqR(preset, **sizes).compute_in(dtype)
    calls = launches_of_steps(model, 2, monkeypatch)
    step = len(calls) // 2
    assert 0 < step <= most * model.config.layers * (model.config.low_updates + 1)
    assert calls[:step] == calls[step:]


def test_tf32_only_on_request():
    assert triton_utils.precision(torch.float32) == "ieee"
    torch.set_float32_matmul_precision("high")
    try:
        assert triton_utils.precision(torch.float32) == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_opcheck():
    def tensor(*shape):
        return torch.randn(shape, device=DEVICE, requires_grad=True)

    qkv, seeds = tensor(2, 5, 48), torch.arange(2, device=DEVICE)
    tiles = list(Tiles(lines=32, units=16, step=32, warps=4, stages=2))
    out, log_sums = (part.detach() for part in attend(qkv, 1, 0.25, tiles))
    x = tensor(2, 5, 20).half()
    packed = [
        weight.detach().requires_grad_() for weight in pack(tensor(16, 20), tensor(20, 8), 32)
    ]
    cast = [weight.detach().half() for weight in packed]
    normed = torch.ops.imr_fast.swiglu(x.detach(), *cast, *cast, False, 1e-5, tiles)
    weights = [weight.detach() for weight in small_eqr().to(DEVICE).layers.parameters()]
    states = torch.randn(3, 2, 13, 20, device=DEVICE).unbind()
    plan = select.choose(
        "eqr", "triton", states[0], (13, 20, 1, 0, *[w.shape[1] for w in weights[1::2]], 0)
    )
    assert plan.backend == "triton"
    cases = {
        "gate": (qkv,),
        "gate_backward": (qkv.detach(), tensor(2, 5, 24).detach()),
        "add_norm": (tensor(2, 7), tensor(7, 2).T, 7, 1e-5),
        "add_norm_backward": (out, out, out, 16, 1e-5),
        "rope": (qkv, tensor(2, 5, 8).detach(), False),
        "attend": (qkv, 1, 0.25, tiles),
        "attend_backward": (qkv.detach(), out, log_sums, out, 0.25, tiles),
        "swiglu": (x.detach().requires_grad_(), *packed, *cast, False, 1e-5, tiles),
        "swiglu_backward": (x.detach(), *normed, *cast, normed[0], False, tiles),
        "damp": (qkv, tensor(2, 5, 48), seeds, 3, 0.95, 0.1, True),
        "normal": (seeds, 3, 5, 6, "triton"),
        "eqr_advance": (*states, weights, None, seeds, 0, 1, 0.95, 1e-5, 0.1, 2, 1, str(plan)),
    }
    for name, arguments in cases.items():
        results = torch.library.opcheck(getattr(torch.ops.imr_fast, name), arguments)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("mixing", "dtype"),
    [("mixer", torch.float16), pytest.param("attention", torch.float32, marks=pytest.mark.slow)],
)
def test_fullgraph_compile(mixing, dtype):
    torch.compiler.reset()
    model = small_eqr(mixing, low_updates=1).compute_in(dtype).to(DEVICE).train()
    x, twin = batch_for(model, 2).to(DEVICE), copy.deepcopy(model)
    options = {"depth": 2, "grad_steps": 1, "backend": "triton", "seeds": torch.arange(2)}
    compiled = torch.compile(
        model, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager"
    )
    eager = gradients(twin, twin(x, **options))
    tolerance = 1e-4 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    assert_same(gradients(model, compiled(x, **options)), eager, tolerance)
