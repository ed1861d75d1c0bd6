"""The CUDA kernels: on a GPU if there is one, and from the same source on the CPU's sanitizers."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import imr_fast
from imr_fast import startup
from imr_fast.core.noise import Noise
from imr_fast.kernels.dt.native import CudaKernels
from tests.cuda.emulation import Fault
from tests.helpers import DT32, ROOT, assert_same, batch_for, error, gradients, lively_dt
from tests.kernels.catalogue import force

GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture
def device(request, emulate, monkeypatch):
    force(monkeypatch, "native", dt_loop="mma", dt_step="mma")
    return "cuda" if request.param == "gpu" else emulate(request.param)


def convolution_errors(device, width, shape, dtype, backward=False):
    """Ours and plain PyTorch's, for one convolution with its residual and ReLU."""
    weight = (torch.randn(width, width + 3, 3, 3) / (9 * width) ** 0.5).to(dtype).to(device)
    h, add, probe = torch.randn(3, shape[0], width, *shape[1:]).to(dtype).to(device)
    kernels = CudaKernels("native", [weight], h[:, :3], Noise(0))
    out = kernels.conv(0, h.requires_grad_(), add)

    inputs, results = [h], [out]
    for precision in (dtype, torch.float64):
        inputs.append(h.detach().to(precision).requires_grad_())
        plain = F.conv2d(inputs[-1], weight[:, :width].to(precision), padding=1) + add
        results.append(
            plain * (out > 0) if backward else plain.relu()
        )  # a fixed mask for gradients
    if backward:
        results = torch.autograd.grad([(result * probe).sum() for result in results], inputs)
    return error(results[0], results[2]), error(results[1], results[2])


@pytest.mark.parametrize("device", ["address", "thread", GPU], indirect=True)
@pytest.mark.parametrize(
    ("width", "shape", "dtype"),
    [
        (20, (3, 5, 9), torch.float16),
        (50, (1, 1, 7), torch.bfloat16),
        (100, (2, 7, 6), torch.bfloat16),
    ],
)
def test_convolution(device, width, shape, dtype):
    ours, plain = convolution_errors(device, width, shape, dtype)
    assert ours <= 2 * plain


@pytest.mark.parametrize("device", ["address", GPU], indirect=True)
def test_several_column_blocks_and_the_input_gradient(device):
    for width, backward in ((70, False), (20, True)):
        ours, plain = convolution_errors(device, width, (1, 4, 5), torch.float16, backward)
        assert ours <= 2 * plain


@pytest.mark.parametrize("device", ["address", "thread", GPU], indirect=True)
def test_the_loop_with_its_sum_and_flags(device):
    model = lively_dt(20).compute_in(torch.float16).to(device)
    x = batch_for(model, 3, (5, 9)).to(device)
    options = {"depth": 3, "burn_in": 1}
    plain = model(x, backend="reference", **options)
    with torch.no_grad():
        dynamics = model.bind(x, Noise(0), "native")
        loop = dynamics.loop(dynamics.start(None))
        loop.advance(1, average=False)
        target = model.predict(plain.last_logits, x)
        flags, wrong, loss = loop.score(2, target, torch.zeros(3, device=device))
    truth = model.compute_in(torch.float64)(x, backend="reference", **options)
    assert error(loop.total / 2, truth.mean_logits) <= 2 * error(
        plain.mean_logits, truth.mean_logits
    )
    assert error(loop.state, truth.state) <= 2 * error(plain.state, truth.state)

    mean, last, before = (
        model.predict(z, x) for z in (loop.total, loop.last, loop.total - loop.last)
    )
    pairs = [(mean, target), (last, target), (mean, before), (last, before)]
    expected = sum((a != b).flatten(1).any(1).int() << bit for bit, (a, b) in enumerate(pairs))
    assert flags[1].tolist() == expected.tolist() and flags[0].any()
    for readout, (answer, logits) in enumerate(((mean, loop.total / 2), (last, loop.last))):
        assert torch.equal(wrong[1, :, readout], (answer != target).sum((1, 2)).int())
        losses = F.cross_entropy(logits.double(), target, reduction="none") * (x != 0).any(1)
        torch.testing.assert_close(loss[1, :, readout], losses.sum((1, 2)), rtol=1e-5, atol=0)


@pytest.mark.parametrize("device", ["address", GPU], indirect=True)
def test_overflow_in_float16_is_reported(device):
    model = lively_dt(4).compute_in(torch.float16).to(device)
    with torch.no_grad():  # an overflow downwards, which the ReLUs would turn into a tidy zero
        model.recall.weight.fill_(-1)
        for conv in model.residual:
            conv.weight.fill_(1)
    state = torch.zeros(2, 4, 3, 3, device=device)
    state[1] = 60_000
    with pytest.warns(RuntimeWarning, match="overflow"):
        out = model(torch.ones(2, 3, 3, 3, device=device), depth=1, state=state, backend="native")
    assert out.finite.tolist() == [True, False]


@pytest.mark.parametrize(
    ("sanitizer", "fault", "symptom"),
    [
        ("address", ("x + 1 < width_", "x + 1 <= width_"), "heap-buffer-overflow"),
        ("address", ("chunk + lane / 8 % 2", "chunk + lane / 16"), "wrong values"),
        ("thread", ("    __syncthreads();", ""), "data race"),
    ],
)
def test_planted_faults_are_caught(emulate, sanitizer, fault, symptom):
    device = emulate(sanitizer, Fault("conv.cuh", *fault))
    with pytest.raises((RuntimeError, AssertionError), match=symptom):
        ours, plain = convolution_errors(device, 20, (1, 5, 9), torch.float16)
        assert ours <= 2 * plain, "wrong values"


@pytest.mark.parametrize(
    "capability", [80, *(pytest.param(n, marks=pytest.mark.slow) for n in (90, 120))]
)
def test_machine_code(capability):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    tools = Path(pytest.importorskip("triton").__file__).parent / "backends" / "nvidia" / "bin"
    source = ROOT / "csrc" / "cuda" / "deep_thinking.cu"
    command = [
        "nvcc",
        "-std=c++17",
        "-O3",
        "-cubin",
        f"-arch=sm_{capability}",
        "-Xptxas=-v",
        source,
    ]
    usage = subprocess.run(
        [*command, "-o", "kernels.cubin"], capture_output=True, text=True, check=True
    )
    assert (
        re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill", usage.stderr) == [("0", "0")] * 8
    )
    code = subprocess.run(
        [tools / "nvdisasm", "-c", "kernels.cubin"], capture_output=True, text=True
    ).stdout
    convolutions = re.findall(r"^\.text\.\w*conv_kernel.*?(?=^\.text\.|\Z)", code, re.M | re.S)
    assert len(convolutions) == 6
    assert all(op in kernel for kernel in convolutions for op in ("HMMA", "LDSM", "LDGSTS"))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["native", "cudnn", "auto"])
def test_a_trained_model_on_a_gpu(backend):
    model = imr_fast.load(DT32, device="cuda", dtype=torch.float16)
    # As part of a large job, or "auto" would leave so few mazes to plain PyTorch.
    with torch.cuda.stream(torch.cuda.Stream()), startup.job(examples=10**6, depth=5000):
        torch.cuda.synchronize()
        report = imr_fast.run_evaluation(model, "ood-mazes:9", depth=5000, backend=backend)
    assert report["accuracy"]["mean"][-1] == pytest.approx(0.98, abs=0.011)


@pytest.mark.gpu
def test_lean_gradients_on_a_gpu():
    model = lively_dt(32).compute_in(torch.bfloat16).cuda()
    x, options = batch_for(model).cuda(), {"depth": 3, "grad_steps": 3, "backend": "native"}
    assert_same(*(gradients(model, model(x, lean=lean, **options)) for lean in (True, False)), 1e-2)
