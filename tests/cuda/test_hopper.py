"""The Hopper kernels' values: on such a GPU if any, and from the same source on the CPU."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import imr_fast
from imr_fast.core.loop import (
    LAST_CHANGED,
    LAST_WRONG,
    MEAN_CHANGED,
    MEAN_WRONG,
    NON_FINITE,
    Scores,
)
from imr_fast.core.noise import Noise
from imr_fast.errors import BackendError
from imr_fast.kernels import dt, native
from imr_fast.kernels.check import check_here
from imr_fast.kernels.dt import hopper
from imr_fast.kernels.dt.hopper import HopperKernels, Layout, pack
from imr_fast.kernels.dt.library import Kernels
from tests import conformance
from tests.cuda.emulation import Fault
from tests.helpers import FIXTURES, batch_for, error, lively_dt
from tests.kernels.catalogue import H100, case_for, choice_for, force

FP16, BF16 = torch.float16, torch.bfloat16
GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def on(*emulators):
    """A sanitizer's name, or "plain" for none, and always a real card as well."""
    return pytest.mark.parametrize("device", [*emulators, GPU], indirect=True)


@pytest.fixture
def device(request, emulate):
    if request.param != "gpu":
        return emulate(None if request.param == "plain" else request.param)
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    hopper.require(torch.device("cuda"))
    return "cuda"


class Problem:
    """Weights, images and a state, all exact in `dtype`, and three ways to run them."""

    def __init__(self, device, width, shape, dtype=FP16, tile=256):
        model = lively_dt(width)
        convs = (model.recall, *model.residual, *model.head)
        self.weights = [c.weight.detach().to(dtype).to(device).float() for c in convs]
        self.x = batch_for(model, shape[0], shape[1:]).to(device, dtype)
        self.state = torch.randn(shape[0], width, *shape[1:]).relu().to(device, dtype)
        self.target = (torch.rand(shape) < 0.5).to(device).long()
        self.open, self.tile = (self.x != 0).any(1), tile

    def ours(self, noise=None):
        return HopperKernels("native", self.weights, self.x, noise or Noise(0), tile=self.tile)

    def plain(self, noise=None):
        return Kernels("reference", self.weights, self.x, noise or Noise(0))

    def exact(self, noise=None):
        return Kernels("reference", self.weights, self.x.double(), noise or Noise(0))

    def assert_as_good_as_plain(self, results):
        """`results(kernels, state)` gives a dictionary of tensors."""
        ours, plain, exact = (
            results(kernels, self.state.to(kernels.x.dtype))
            for kernels in (self.ours(), self.plain(), self.exact())
        )
        errors = {name: (error(ours[name], z), error(plain[name], z)) for name, z in exact.items()}
        assert all(found <= 2 * allowed for found, allowed in errors.values()), errors


def two_steps(kernels, state):
    loop = kernels.loop(state)
    loop.advance(2)
    return {"state": loop.state, "total": loop.total, "last": loop.last}


def check_convolution(device, channels, shape, dtype=FP16, tile=256):
    """One convolution with everything that it can do at once."""
    x = torch.randn(shape[0], 3, *shape[1:]).to(device, dtype)
    h, add, gate = torch.randn(3, shape[0], channels, *shape[1:]).to(device, dtype)
    weight = (torch.randn(channels, channels + 3, 3, 3) / (9 * channels) ** 0.5).to(device, dtype)

    layout = Layout(x, tile)
    planes = [layout.to_planes(values, channels) for values in (h, add, gate)]
    packed = pack(weight[:, :channels], weight[:, channels:])
    out = layout.conv(
        planes[0], packed, relu=True, patches=layout.patches(), add=planes[1], gate=planes[2]
    )
    ours = layout.from_planes(out, channels)
    plain, exact = (
        (F.conv2d(torch.cat([h, x], 1).to(t), weight.to(t), padding=1) + add).relu() * (gate > 0)
        for t in (dtype, torch.float64)
    )
    assert error(ours, exact) <= 2 * error(plain, exact), "wrong values"
    assert torch.equal(out, layout.to_planes(ours, channels)), "a gutter was written"


@on("address", "thread")
@pytest.mark.parametrize(
    ("channels", "shape", "dtype", "tile"),
    [
        (32, (5, 13, 17), FP16, 256),  # five tiles for two blocks
        (64, (4, 9, 14), BF16, 128),
        (128, (3, 7, 22), BF16, 256),
        (256, (1, 1, 70), FP16, 128),  # two blocks of columns
        (32, (1, 15, 15), BF16, 256),  # it ends with its tile, so only the margins are left to read
    ],
)
def test_convolution(device, channels, shape, dtype, tile):
    check_convolution(device, channels, shape, dtype, tile)


@pytest.mark.parametrize("device", [GPU], indirect=True)
@pytest.mark.parametrize("tile", [128, 256])
@pytest.mark.parametrize("channels", [32, 64, 128, 256])
def test_more_tiles_than_a_real_card_has_blocks(device, channels, tile):
    check_convolution(device, channels, (200, 24, 24), BF16, tile)


@on("address")
@pytest.mark.parametrize(
    ("width", "shape", "dtype", "tile"),
    [
        (20, (3, 13, 21), BF16, 256),
        (32, (2, 6, 1), FP16, 128),
        (50, (2, 9, 8), FP16, 256),
        (64, (2, 5, 9), BF16, 128),
        (100, (2, 7, 6), BF16, 128),
        (128, (2, 9, 16), FP16, 256),
        (256, (2, 6, 7), BF16, 128),
    ],
)
def test_the_loop(device, width, shape, dtype, tile):
    Problem(device, width, shape, dtype, tile).assert_as_good_as_plain(two_steps)


@on("plain")
def test_the_loop_in_pieces_equals_the_loop_at_once_and_the_steps(device, monkeypatch):
    problem = Problem(device, 20, (2, 5, 9))
    kernels = problem.ours()
    whole = kernels.loop(problem.state)
    whole.advance(1, average=False)
    assert whole.total is None and torch.equal(whole.state, kernels.step(problem.state, 0))
    whole.advance(3)

    monkeypatch.setattr(native, "FLOPS_PER_CALL", 1)
    first = kernels.loop(problem.state)
    first.advance(0)
    assert first.total is None and torch.equal(first.state, problem.state)
    first.advance(1, average=False)
    first.advance(1)
    second = kernels.loop(first.state)
    second.resume(first.total, first.last)
    second.advance(2)
    assert second.total.shape == (2, 2, 5, 9) and second.total.dtype == torch.float32
    for name in ("state", "total", "last"):
        assert torch.equal(getattr(second, name), getattr(whole, name))


def predictions(problem, *logits):
    return [((z[..., 1, :, :] > z[..., 0, :, :]) & problem.open).long() for z in logits]


def expected_flags(problem, before, after):
    """From the (total, last) logits on either side of a step."""
    (mean, last), old = predictions(problem, *after), predictions(problem, *before)
    differ = {
        MEAN_WRONG: mean != problem.target,
        LAST_WRONG: last != problem.target,
        MEAN_CHANGED: mean != old[0],
        LAST_CHANGED: last != old[1],
    }
    return sum(flag * where.flatten(-2).any(-1).int() for flag, where in differ.items())


@on("plain")
def test_flags(device, monkeypatch):
    problem = Problem(device, 20, (40, 2, 2))  # so few pixels that each flag is often clear
    stepwise, at_once = (problem.ours().loop(problem.state) for _ in range(2))
    before, expected = [torch.zeros(40, 2, 2, 2, device=device)] * 2, []
    for _ in range(4):
        stepwise.advance(1)
        after = [stepwise.total.clone(), stepwise.last.clone()]
        expected.append(expected_flags(problem, before, after))
        before = after
    monkeypatch.setattr(at_once, "_parts", lambda steps: [range(1), range(1, steps)])
    found = at_once.score(4, problem.target, torch.tensor(0)).flags
    assert torch.equal(found, torch.stack(expected))
    assert all(0 < (found[1:] & flag).count_nonzero() < 120 for flag in (1, 2, 4, 8))


def other_heads(problem, count):
    return [[w[torch.randperm(len(w))].flip(2) for w in problem.weights[5:]] for _ in range(count)]


@pytest.mark.parametrize(
    ("device", "width", "count"),
    [
        pytest.param("thread", 20, 2, marks=pytest.mark.slow),
        ("address", 20, 6),  # more heads than the scratch of this width has planes
        pytest.param("gpu", 128, 3, marks=pytest.mark.gpu),
        pytest.param("gpu", 256, 6, marks=pytest.mark.gpu),
    ],
    indirect=["device"],
)
def test_several_heads_ride_one_trajectory(device, width, count):
    problem = Problem(device, width, (2, 5, 7), tile=128)
    heads = other_heads(problem, count - 1)

    def totals(kernels, state):
        if isinstance(kernels, HopperKernels):
            loop = kernels.loop(state)
            loop.add_heads(heads)
            loop.score(1, problem.target, torch.tensor(0))
            return {head: loop.sums(head)[0] for head in range(count)}
        state, found = kernels.step(state, 0), {}
        for index, head in enumerate([kernels.weights[5:], *heads]):
            kernels.weights[5:] = head
            found[index] = kernels.head(state)
        return found

    problem.assert_as_good_as_plain(totals)


@on("address")
@pytest.mark.slow
def test_wrong_pixels_and_losses_with_a_burn_in(device, monkeypatch):
    problem = Problem(device, 8, (2, 15, 19))  # two blocks score each image
    heads = other_heads(problem, 1)
    stepwise, loop = (problem.ours().loop(problem.state) for _ in range(2))
    for each in (stepwise, loop):
        each.add_heads(heads)
    lasts = []
    for _ in range(4):
        stepwise.advance(1)
        lasts.append(stepwise.lasts.clone())

    loop.advance(1)
    # The second example is as if new, so its sum must forget that first step.
    terms = torch.tensor([1, 0]) - torch.tensor([[0], [2]])
    monkeypatch.setattr(loop, "_parts", lambda steps: [range(1), range(1, steps)])
    scores = Scores(*(each.unflatten(1, (2, 2)) for each in loop.score(3, problem.target, terms)))

    before = [lasts[0], lasts[0]]
    for step, last in enumerate(lasts[1:]):
        count = (terms + step + 1).clamp(min=1).to(device)[..., None, None, None]
        total = sum(z * (step + 1 - at < count) for at, z in enumerate(lasts[: step + 2]))
        assert torch.equal(scores.flags[step], expected_flags(problem, before, [total, last]))
        before = [total, last]
        for readout, logits in enumerate((total.double() / count, last.double())):
            wrong = (predictions(problem, logits)[0] != problem.target).sum((2, 3))
            losses = [F.cross_entropy(z, problem.target, reduction="none") for z in logits]
            loss = (torch.stack(losses) * problem.open).sum((2, 3))
            assert torch.equal(scores.wrong[step, ..., readout], wrong.int())
            assert torch.allclose(scores.loss[step, ..., readout], loss, rtol=1e-5, atol=0)
    assert torch.equal(loop.totals, total) and torch.equal(loop.total, total[0])


@on("plain")
@pytest.mark.parametrize(("width", "dtype"), [(20, FP16), (64, BF16), (130, FP16)])
def test_gradients(device, width, dtype, monkeypatch):
    problem = Problem(device, width, (2, 5, 7), dtype, tile=128)
    probe = torch.randn(2, 2, 5, 7).to(device, dtype)
    leaves = [problem.x, problem.state, *problem.weights]
    for leaf in leaves:
        leaf.requires_grad_()

    # Other rounding flips a few ReLUs, which would drown the comparison. So all use our own.
    masks, conv = [], Layout.conv

    def recording(layout, *arguments, **options):
        out = conv(layout, *arguments, **options)
        masks.append(layout.from_planes(out, 8 * len(out)) > 0)
        return out

    def masked(kernels, index, h, add=None, relu=True, conv=Kernels.conv):
        h = conv(kernels, index, h, add, relu=False)
        return h * masks[index][:, : h.shape[1]] if relu else h

    monkeypatch.setattr(Layout, "conv", recording)
    monkeypatch.setattr(Kernels, "conv", masked)

    def results(kernels, state):
        state = kernels.step(state, 0)
        logits = kernels.head(state)
        grads = torch.autograd.grad(logits, leaves, probe.to(logits))
        return {"state": state, "logits": logits, **dict(enumerate(grads))}

    problem.assert_as_good_as_plain(results)


@on("plain")
def test_noise_is_added_between_the_steps(device):
    problem = Problem(device, 20, (2, 5, 7))
    seeds = torch.arange(2, device=device)
    ours, plain, exact = (
        two_steps(kernels, problem.state.to(kernels.x.dtype))["total"]
        for kernels in (
            way(Noise(0.5, seeds=seeds)) for way in (problem.ours, problem.plain, problem.exact)
        )
    )
    assert error(ours, exact) <= 2 * error(plain, exact)


@on("plain")
@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_a_nan_comes_through_and_stays_in_its_example(device, dtype):
    problem = Problem(device, 20, (3, 4, 4), dtype)
    problem.state[1, 7, 3, 3] = torch.nan
    loop = problem.ours().loop(problem.state)
    scores = loop.score(1, problem.target, torch.tensor(0))
    assert (scores.flags[0] & NON_FINITE).tolist() == [0, NON_FINITE, 0]
    for found in (loop.state, loop.total, scores.loss[0]):
        assert found.isnan().flatten(1).any(1).tolist() == [False, True, False]


@on("plain")
@pytest.mark.parametrize("sign", [1, -1])
def test_overflow_in_float16_becomes_nan(device, sign):
    problem = Problem(device, 4, (2, 3, 3))
    # After an overflow downwards, the ReLUs would turn an infinity into a tidy zero.
    problem.weights[0].fill_(sign)
    for weight in problem.weights[1:5]:
        weight.fill_(1 / 64)
    problem.state[0], problem.state[1] = 0, 60_000
    loop = problem.ours().loop(problem.state)
    found = loop.score(1, problem.target, torch.tensor(0)).flags
    assert (found[0] & NON_FINITE).tolist() == [0, NON_FINITE]
    assert loop.state[0].isfinite().all() and loop.state[1].isnan().all()


@on("plain")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("dt-odd", BF16),
        pytest.param("dt-odd", FP16, marks=pytest.mark.slow),
        pytest.param("dt-128", FP16, marks=pytest.mark.slow),
    ],
)
def test_conformance(device, name, dtype, monkeypatch):
    case = json.loads((FIXTURES / "cases" / "cases.json").read_text())[name]
    expected = np.load(FIXTURES / "cases" / f"{name}.npz")
    load = imr_fast.load
    monkeypatch.setattr(imr_fast, "load", lambda *a, **k: load(*a, **k).compute_in(dtype))

    def errors(backend):
        found = conformance.measure(case, backend, device)
        return {key: error(found[key], torch.from_numpy(expected[key])) for key in expected}

    force(monkeypatch, "native", dt_loop="wgmma", dt_step="wgmma")
    plain, ours = errors("reference"), errors("native")
    assert ours != plain and all(ours[key] <= 2 * plain[key] for key in plain), (ours, plain)


@on("plain")
@pytest.mark.parametrize("operation", ["dt_loop", "dt_step"])
def test_it_passes_the_check_at_first_use(device, operation):
    case = case_for(operation, dt.Sizes(32, (6, 5)), FP16, "few", H100)
    assert check_here(case, choice_for(case, "wgmma"), 4).problem is None


@pytest.mark.parametrize("device", [GPU], indirect=True)
def test_a_graph_replays_the_loop(device):
    problem = Problem(device, 128, (100, 24, 24))
    eager, captured = (problem.ours().loop(problem.state) for _ in range(2))
    eager.advance(7)
    captured.advance(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.advance(2)
    for _ in range(3):
        graph.replay()
    assert torch.equal(captured.total, eager.total) and torch.equal(captured.state, eager.state)


@pytest.mark.parametrize(
    ("sanitizer", "fault", "symptom"),
    [
        (None, ("operands.cuh", "next_chunk = rows", "next_chunk = rows - 8"), "wrong values"),
        (None, ("conv.cuh", "wait_for_products<0>();", ""), "never waited|operand changed"),
        (None, ("ring.cuh", "stage, kReadingWarps)", "stage, kReadingWarps + 1)"), "trapped"),
        (
            None,
            ("ring.cuh", "wait(full + turn.stage, turn.parity);", ""),
            "wrong|changed|waited|trap|arrivals",
        ),
    ],
)
def test_planted_faults_are_caught(emulate, sanitizer, fault, symptom):
    device = emulate(sanitizer, Fault(f"hopper/{fault[0]}", *fault[1:]))
    with pytest.raises((RuntimeError, AssertionError), match=symptom):
        check_convolution(device, 32, (5, 13, 17))


def test_what_the_kernels_do_not_take_is_refused(emulate):
    device = emulate()
    with pytest.raises(BackendError, match="widths up to 256"):
        Problem(device, 257, (1, 2, 2)).ours()
    with pytest.raises(BackendError, match=r"not torch\.float32"):
        Problem(device, 4, (1, 2, 2), torch.float32).ours()
    problem = Problem(device, 4, (2, 2, 2))
    with pytest.raises(ValueError, match="target must be"):
        problem.ours().loop(problem.state).score(1, problem.target[:1], torch.tensor(0))


def test_require_gives_the_cause(emulate, monkeypatch):
    def refuse(index):
        raise RuntimeError("no kernel image")

    device = torch.device(emulate())
    hopper.require(device)
    monkeypatch.setattr(native.cuda_build().hopper, "check_device", refuse)
    with pytest.raises(BackendError, match="need sm_90, do not load: no kernel image"):
        hopper.require(device)
    monkeypatch.delattr(native.cuda_build(), "hopper")
    with pytest.raises(BackendError, match="built without the Hopper kernels"):
        hopper.require(device)
