"""The check at first use: run each candidate against the reference, and time it."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from imr_fast.files import write_text
from imr_fast.kernels.loop import copy_state
from imr_fast.kernels.trials import Trial, Workload, make_trial

FORMAT = 1
TIMED_STEPS = 4
# Added to twice the library's own error. Winograd and an online softmax round a little more.
SLACK = 2e-5
# Other rounding flips a few ReLUs, and each flip moves the gradient.
RELU_GRADIENT_SLACK = 5e-2


@dataclass
class Verdict:
    error: float | None = None  # the largest relative L2 error against float64
    seconds: float | None = None
    problem: str | None = None
    lasting: bool = True  # False for a failure that may pass, such as a full device


def winner(verdicts: dict[str, Verdict]) -> str:
    timed = {name: v.seconds for name, v in verdicts.items() if v.seconds and not v.problem}
    return min(timed, key=timed.__getitem__, default="reference")


def _errors(found: list[Tensor], truth: list[Tensor]) -> list[float]:
    return [float((a.double() - b).norm() / b.norm()) for a, b in zip(found, truth, strict=True)]


def _seconds(workload: Workload, backend: str) -> float:
    trial = make_trial(workload, backend, workload.dtype, noise=0.01 * workload.gradient)
    loop, times = trial.loop(trial.state), []
    for _ in range(3):  # the first also warms up, and captures the graph
        began = time.perf_counter()
        loop.advance(TIMED_STEPS)
        if workload.gradient:
            trial.gradients()
        if workload.device.type == "cuda":
            torch.cuda.synchronize(workload.device)
        times.append(time.perf_counter() - began)
    return min(times[1:])


def _hides_nan(trial: Trial) -> bool:
    state = copy_state(trial.state)
    tree_leaves(state)[0][0] = torch.nan
    loop = trial.loop(state)
    loop.advance(1)
    return bool(tree_leaves(loop.total)[0][0].isfinite().all())


@contextlib.contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    """Whatever modes the caller is in do not apply."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def check(workload: Workload, candidates: list[str]) -> dict[str, Verdict]:
    """A verdict for the library path, under "reference", and for each candidate."""
    verdicts: dict[str, Verdict] = {}
    truth: list[Tensor] = []
    allowed: list[float] = []
    for name in ["reference", *candidates]:
        verdicts[name] = verdict = Verdict()
        try:
            with _undisturbed(workload.device):
                truth = truth or make_trial(workload, "reference", torch.float64).results(
                    workload.gradient
                )
                trial = make_trial(workload, name, workload.dtype)
                errors = _errors(trial.results(workload.gradient), truth)
                verdict.error = float(torch.tensor(errors).nan_to_num(1e9).max())
                if name == "reference":
                    relus = len(trial.weights) * (workload.gradient and workload.family == "dt")
                    slack = [SLACK] * (len(errors) - relus) + [RELU_GRADIENT_SLACK] * relus
                    allowed = [2 * error + more for error, more in zip(errors, slack, strict=True)]
                elif not all(error <= most for error, most in zip(errors, allowed, strict=True)):
                    verdict.problem = f"its results are wrong (relative error {verdict.error:.1e})"
                elif _hides_nan(trial):
                    verdict.problem = "it hides a NaN"
                verdict.seconds = _seconds(workload, name)
        except Exception as error:  # a compiler or a driver can raise anything
            cause = (str(error).strip().splitlines() or [""])[-1][:200]
            verdict.problem, verdict.lasting = f"it failed: {type(error).__name__}: {cause}", False
    return verdicts


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("IMR_FAST_CACHE") or home / "imr_fast")


@functools.cache
def _software() -> str:
    """Changes with anything that could change a verdict."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256(f"{torch.__version__} {torch.backends.cudnn.version()}".encode())
    for distribution in importlib.metadata.distributions(name="triton"):
        digest.update(distribution.version.encode())
    for path in sorted([*package.glob("kernels/**/*.py"), *package.glob("_native*")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def describe(workload: Workload) -> str:
    device = workload.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    tf32 = workload.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return (
        f"{workload.family} {list(workload.sizes)}, batch {workload.batch}, "
        f"{str(workload.dtype).removeprefix('torch.')}{' with TF32' * tf32}, "
        f"{'training' if workload.gradient else 'evaluation'}, {name}"
    )


def _read(path: Path) -> tuple[str, dict[str, Verdict]] | None:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] == FORMAT:
            return stored["workload"], {k: Verdict(**v) for k, v in stored["verdicts"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass  # a cache can always be made again
    return None


def cached() -> dict[str, dict[str, Verdict]]:
    """The verdicts on disk that hold for this software, by workload."""
    return dict(filter(None, map(_read, sorted(cache_folder().glob(f"{_software()}-*.json")))))


_known: dict[tuple[str, ...], dict[str, Verdict]] = {}


def verdicts(workload: Workload, candidates: list[str], may_run: bool) -> dict[str, Verdict] | None:
    """From memory, from disk, or from a check now; None if that is needed and not allowed."""
    key = (describe(workload), *candidates)
    if key not in _known:
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        path = cache_folder() / f"{_software()}-{digest}.json"
        if stored := _read(path):
            _known[key] = stored[1]
        elif may_run:
            _known[key] = found = check(workload, candidates)
            if all(verdict.lasting for verdict in found.values()):
                plain = {name: dataclasses.asdict(verdict) for name, verdict in found.items()}
                content = json.dumps({"format": FORMAT, "workload": key[0], "verdicts": plain})
                with contextlib.suppress(OSError):
                    write_text(path, content)
    return _known.get(key)
