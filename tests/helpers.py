import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import imr_fast

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
DT32 = FIXTURES / "checkpoints" / "dt-width32.pth"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Settings for a run that takes a second.
TINY = {
    "data": "sudoku:size=4",
    "train_examples": 20,
    "validation_examples": 5,
    "test_examples": 5,
    "width": 16,
    "inner": 16,
    "prefix": 2,
    "batch": 6,
    "steps": 4,
    "warmup": 2,
    "outer_steps": 3,
    "test_depth": 4,
    "log_every": 1,
    "device": "cpu",
    "evaluate": False,
}


def outside_data(name):
    """Other people's files, which are not part of this repository."""
    path = Path(os.environ.get("IMR_FAST_TEST_DATA", ROOT.parent / "shared" / "data"), name)
    if not path.exists():
        pytest.skip(f"{name} is not in IMR_FAST_TEST_DATA")
    return path


def error(found, truth):
    """The relative L2 error."""
    assert found.shape == truth.shape
    found, truth = found.detach().cpu().double(), truth.detach().cpu().double()
    return float((found - truth).norm() / truth.norm())


def small_eqr(mixing="mixer", cells=11, **sizes):
    sizes = {"width": 20, "heads": 2, "prefix": 2, "layers": 1, "low_updates": 2, **sizes}
    model = imr_fast.EqR(mixing=mixing, cells=cells, tokens=6, **{"inner_multiple": 8, **sizes})
    with torch.no_grad():  # these start at zero, which would hide mistakes
        for weight in (model.prefix, model.halt_weight):
            if weight is not None:
                weight.normal_(std=0.2)
    return model.eval()


def lively_dt(width):
    """With the default weights the state fades, and errors with it."""
    model = imr_fast.DeepThinking(width).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(std=weight[0].numel() ** -0.5)
    return model


def with_other_head(model):
    other = copy.deepcopy(model)
    with torch.no_grad():
        for weight in other.parameter_roles()["head"]:
            weight += 0.3 * weight.std() * torch.randn_like(weight)
    return other


def batch_for(model, batch=3, image=(7, 10)):
    if isinstance(model, imr_fast.DeepThinking):
        return torch.rand(batch, 3, *image).round()
    return torch.randint(1, model.config.tokens, (batch, model.config.cells))


def gradients(model, out):
    """Each parameter's gradient, for a fixed loss on all of the outputs."""
    model.zero_grad()
    loss = 0
    for phase, logits in enumerate((out.mean_logits, out.last_logits, out.halt_logit)):
        if logits is not None:
            probe = (torch.arange(logits.numel()) + phase).cos().view(logits.shape)
            loss = loss + (logits * probe.to(logits)).sum()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_same(found, truth, tolerance):
    assert found.keys() == truth.keys()
    errors = {name: error(found[name], truth[name]) for name in truth}
    assert all(value <= tolerance for value in errors.values()), errors


def flags(settings):
    words = []
    for name, value in settings.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        else:
            words += [f"--{name}", str(value)]
    return words


def python(*arguments, processes=1, **options):
    """Run Python, under torchrun for several processes, and insist that it succeeds."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*launcher, f"--nproc-per-node={processes}"] if processes > 1 else []
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    options = {"env": environment, "capture_output": True, "text": True, "timeout": 900, **options}
    done = subprocess.run([sys.executable, *launcher, *map(str, arguments)], **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def gloo_threads():
    """One that outlives its process group can abort the process as it exits."""
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    return [name for name in names if "gloo" in name]
