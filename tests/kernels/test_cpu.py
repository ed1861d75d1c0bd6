"""The C++ kernels, in every build that this processor runs, against float64."""

import pytest
import torch
import torch.nn.functional as F

from imr_fast.core.noise import Noise
from imr_fast.kernels import dt, native
from imr_fast.kernels.check import Scratch
from imr_fast.kernels.common import DISTANCES, normal
from imr_fast.kernels.dt.native import CpuKernels
from imr_fast.kernels.dt.ops import DT_LOOP
from imr_fast.kernels.eqr import Sizes
from imr_fast.kernels.eqr.loops import UPDATE
from imr_fast.kernels.registry import Case
from tests.helpers import assert_same, batch_for, error, gradients, lively_dt, small_eqr
from tests.kernels.catalogue import choice_for

pytestmark = pytest.mark.usefixtures("nan_in_fresh_buffers", "build")


@pytest.fixture(params=[name for name, _ in native.extension().cpu_builds()])
def build(request, monkeypatch):
    monkeypatch.setenv("IMR_FAST_CPU", request.param)


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


class Distinct(Scratch):
    """A batch of `copies` examples that all differ."""

    def batch(self, *shape):
        return self._draw(self.copies, *shape)

    def seeds(self):
        return torch.arange(self.copies)


def check_one_update(operation, name, sizes, batch, tolerance):
    case = Case(operation, sizes, "few", torch.float32, torch.device("cpu"), None)

    def results(choice, dtype):
        with torch.no_grad():
            return operation.trial(choice, Distinct(case, dtype, batch)).results()

    truth = results(operation.reference, torch.float64)
    found = results(choice_for(case, name), torch.float32)
    assert max(map(error, found, truth)) < tolerance


@pytest.mark.parametrize(
    ("sizes", "batch"),
    [((128, 9, 14), 1), ((20, 14, 19), 7), ((1, 1, 1), 2), ((48, 3, 41), 4), ((80, 67, 70), 2)],
)
def test_dt_update(sizes, batch, threads):
    check_one_update(DT_LOOP, "winograd", dt.Sizes(sizes[0], sizes[1:]), batch, 5e-6)


@pytest.mark.parametrize(
    ("sizes", "batch"),
    [
        ((97, 512, 1, 0, 512, 1536, 0), 1),
        ((13, 44, 2, 0, 19, 300, 0), 4),
        ((150, 7, 1, 0, 270, 5, 0), 2),
        ((916, 128, 1, 8, 128, 512, 1), 1),
        ((137, 44, 2, 2, 44, 100, 1), 4),
        ((5, 21, 1, 3, 21, 33, 0), 2),
        ((1, 2, 1, 1, 2, 1, 1), 5),
    ],
)
def test_eqr_update(sizes, batch, threads):
    check_one_update(UPDATE, "native", Sizes(*sizes), batch, 3e-6)


def test_attention_survives_large_scores():
    model = small_eqr("attention", cells=200)
    with torch.no_grad():
        model.layers[0].mix_in.mul_(6)
    x, options = batch_for(model), {"depth": 1, "seeds": torch.arange(3)}
    found, plain = (model(x, backend=b, **options).last_logits for b in ("native", "reference"))
    truth = model.compute_in(torch.float64)(x, backend="reference", **options).last_logits
    assert error(found, truth) < 4 * error(plain, truth)


@pytest.mark.parametrize("make", [lambda: lively_dt(20), small_eqr])
def test_many_fused_steps_equal_repeated_plain_ones(make, monkeypatch):
    model = make()
    x = batch_for(model)
    options = {"depth": 5, "burn_in": 2, "noise": model.noise, "seeds": torch.arange(3)}
    out, plain = (model(x, backend=backend, **options) for backend in ("auto", "reference"))
    assert (out.backend, plain.backend) == ("native", "reference")
    assert error(out.mean_logits, plain.mean_logits) < 2e-4
    monkeypatch.setattr(native, "FLOPS_PER_CALL", 1)
    assert torch.equal(model(x, **options).mean_logits, out.mean_logits)


@pytest.mark.parametrize(("index", "relu"), [(0, False), (2, True), (6, True), (7, False)])
def test_convolution_gradients_with_a_fixed_relu_mask(index, relu):
    model = lively_dt(20)
    weights = [conv.weight for conv in (model.recall, *model.residual, *model.head)]
    kernels = CpuKernels("native", weights, batch_for(model), Noise(0))
    weight = kernels.weights[index]
    h, add = (torch.randn(3, size, 7, 10, requires_grad=True) for size in weight.shape[1::-1])
    out, probe = kernels.conv(index, h, add, relu), torch.randn_like(add)
    plain = (F.conv2d(h.double(), weight.double(), padding=1) + add) * (out > 0 if relu else 1)
    found, truth = (torch.autograd.grad((y * probe).sum(), (h, weight, add)) for y in (out, plain))
    assert max(error(out, plain), *map(error, found, truth)) < 3e-6


@pytest.mark.parametrize("make", [lambda: lively_dt(20), small_eqr])
def test_lean_gradients_agree_with_kept_activations(make):
    model = make()
    x, options = (
        batch_for(model),
        {"depth": 5, "grad_steps": 2, "noise": 0.01, "seeds": torch.arange(3)},
    )
    lean, kept = (
        gradients(model, model(x, backend="native", lean=on, **options)) for on in (True, False)
    )
    assert_same(lean, kept, 1e-5)


def test_noise_equals_the_reference(threads):
    seeds = torch.tensor([0, -1, 2**62 + 12345])
    found, truth = (normal(seeds, 2**31 + 5, 9, 70, backend) for backend in ("native", "reference"))
    assert (found - truth).abs().max() < 1e-5


@pytest.mark.parametrize("size", [1, 37, 1000])
def test_distances(size, threads):
    now, before, anchor = torch.randn(3, 2, size)
    truth = torch.stack([(now - other).abs().amax(1) for other in (0, before, anchor)], 1)
    for name in ("native", "reference"):
        overwritten, norms = before.clone(), torch.zeros(2, 2, 3)
        DISTANCES.variant(name).build(None)(now, overwritten, anchor, norms, torch.tensor([1]))
        assert torch.equal(norms[1], truth) and not norms[0].any() and torch.equal(overwritten, now)


def test_denormals_work_again_afterwards():
    lively_dt(4)(torch.ones(1, 3, 4, 4), depth=1)
    assert torch.tensor(1e-38) / 100 > 0
