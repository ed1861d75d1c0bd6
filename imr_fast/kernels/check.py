"""Checking one variant's values against its operation's reference, here or in a child process."""

import contextlib
import dataclasses
import json
import math
import operator
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from imr_fast.core.tensors import accumulate_dtype
from imr_fast.files import write_text
from imr_fast.kernels.registry import Case, Choice

DISTINCT = 2  # examples; a batch repeats them, so a small run in float64 judges a large one
# Added to twice the library's own error. Winograd and an online softmax round a little more.
SLACK = 2e-5
CHILD_SECONDS = 40.0
CHILD_BYTES = 4 * 2**30  # of the GPU's memory: a context, and the scratch tensors of a large case
MOST_CHILDREN = 8
_RESULT_FILE = "result.json"


@dataclass
class Trial:
    """One variant, built on scratch tensors."""

    run: Callable[[], object]  # what is timed
    results: Callable[[], list[Tensor]]  # of a first run; the first result has a row per example
    replayable: bool = True  # whether `run` is part of a CUDA graph in real use
    slack: Sequence[float] = ()  # further error that each result may have


class Scratch:
    """Draws the same numbers for every variant and dtype, from a random stream of its own.

    Args:
        case: Gives the sizes and the device. All numbers are rounded to its dtype.
        dtype: The dtype of the tensors.
        copies: How often a batch repeats its distinct examples.
        poisoned: Whether the first example of the first batch holds one NaN.
    """

    def __init__(
        self, case: Case, dtype: torch.dtype, copies: int = 1, *, poisoned: bool = False
    ) -> None:
        self.sizes = case.sizes
        self.dtype = dtype
        self.device = case.device
        self.copies = copies
        self._rounded_to = case.dtype
        self._poisoned = poisoned
        self._generator = torch.Generator().manual_seed(0)

    def _draw(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.to(self.device, self._rounded_to).to(self.dtype)

    def batch(self, *shape: int) -> Tensor:
        """Draw a batch of examples of this shape."""
        values = self._draw(DISTINCT, *shape)
        if self._poisoned:
            values[0].view(-1)[values[0].numel() // 2] = torch.nan
            self._poisoned = False
        return values.repeat(self.copies, *[1] * len(shape))

    def states(self) -> Tensor:
        """Draw a (batch, positions, width) tensor."""
        return self.batch(self.sizes.positions, self.sizes.width)

    def seeds(self) -> Tensor:
        distinct = torch.arange(1, DISTINCT + 1, device=self.device) * 0x1234_5678_9ABC
        return distinct.repeat(self.copies)

    def weight(self, *shape: int) -> Tensor:
        # A power of two, so that the weight stays exact in the case's dtype.
        scale = 2.0 ** -round(math.log2(math.prod(shape[1:])) / 2)
        return (self._draw(*shape).to(accumulate_dtype(self.dtype)) * scale).requires_grad_()

    def with_gradient(
        self, function: Callable[[], Tensor], inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> Trial:
        """Make the trial of a forward and a backward pass through `function`."""
        probes: list[Tensor] = []

        def run() -> list[Tensor]:
            with torch.enable_grad():
                out = function()
            if not probes:  # small, so that a large batch's sum fits float16
                probes.append(self.batch(*out.shape[1:]) / 64)
            # Packed weights are made once, and each run goes back through them.
            found = torch.autograd.grad(out, [*inputs, *weights], probes, retain_graph=True)
            return [out.detach(), *found]

        def results() -> list[Tensor]:
            found = run()
            split = 1 + len(inputs)
            return found[:split] + [gradient / self.copies for gradient in found[split:]]

        return Trial(run, results, replayable=False)


@dataclass(frozen=True)
class CheckResult:
    """What the check of one variant found. It passed if there is no problem."""

    error: float | None = None  # the largest relative L2 error against float64
    problem: str | None = None

    @property
    def is_conclusive(self) -> bool:
        """Whether values were compared. A crash or a time-out may be the machine's fault."""
        return self.error is not None

    @property
    def found_gpu_locked(self) -> bool:
        """Whether a child could not open the GPU, as in exclusive-process mode."""
        return "busy or unavailable" in (self.problem or "")


def _failure(error: BaseException) -> CheckResult:
    while error.__cause__ is not None:  # Triton's compiler nests the reason
        error = error.__cause__
    lines = [line for line in str(error).splitlines() if line.strip()] or [""]
    # CUDA's errors begin with their cause, and the compiler's end with it.
    cause = lines[0] if "CUDA" in lines[0] else lines[-1]
    return CheckResult(problem=f"failed ({type(error).__name__}: {cause.strip()[:200]})")


@contextlib.contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Leave whatever modes the caller is in, and make `device` the current one."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(),
    ):
        yield


def copies_for(batch: int) -> int:
    return math.ceil(batch / DISTINCT)


def errors(found: list[Tensor], truth: list[Tensor]) -> list[float]:
    """Return each result's relative L2 error, in the worst copy of the examples."""
    worst = []
    for ours, true in zip(found, truth, strict=True):
        norms = [(copy - true).norm() for copy in ours.reshape(-1, *true.shape)]
        worst.append(float((torch.stack(norms).max() / true.norm()).nan_to_num(1e9, 1e9)))
    return worst


def _compare(case: Case, choice: Choice, batch: int) -> CheckResult:
    trial = case.operation.trial
    reference = case.operation.reference
    truth = trial(reference, Scratch(case, torch.float64)).results()
    plain = trial(reference, Scratch(case, case.dtype))
    library = errors(plain.results(), truth)
    if choice == reference:
        return CheckResult(max(library))

    ours = errors(trial(choice, Scratch(case, case.dtype, copies_for(batch))).results(), truth)
    slack = plain.slack or [0.0] * len(truth)
    allowed = [2 * error + SLACK + more for error, more in zip(library, slack, strict=True)]
    worst = max(ours)
    if any(error > most for error, most in zip(ours, allowed, strict=True)):
        return CheckResult(worst, f"gives wrong results (relative error {worst:.1e})")
    poisoned, clean = trial(choice, Scratch(case, case.dtype, poisoned=True)).results()[0]
    if poisoned.isfinite().all():
        return CheckResult(worst, "hides a NaN")
    if not clean.isfinite().all():
        return CheckResult(worst, "spreads a NaN to other examples")
    return CheckResult(worst)


def check_here(case: Case, choice: Choice, batch: int) -> CheckResult:
    """Check a choice on a batch of scratch examples, in this process."""
    try:
        with undisturbed(case.device):
            return _compare(case, choice, batch)
    except Exception as error:  # a compiler or a driver can raise anything
        return _failure(error)


def check_in_child(
    case: Case, choice: Choice, batch: int, seconds: float = CHILD_SECONDS
) -> CheckResult:
    """Check a choice in a process of its own, where a crash or a hang cannot harm the caller."""
    path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    with tempfile.TemporaryDirectory() as folder:  # which also takes any core file away
        try:
            # Not multiprocessing, whose children would run the user's script again.
            done = subprocess.run(
                [sys.executable, "-c", f"from {__name__} import child_main; child_main()"],
                input=pickle.dumps((torch_settings(), case, choice, batch)),
                capture_output=True,
                timeout=seconds,
                cwd=folder,
                env=os.environ | {"PYTHONPATH": path},
            )
        except subprocess.TimeoutExpired:
            return CheckResult(problem=f"did not finish in {seconds:.0f} s")
        except OSError as error:
            return _failure(error)
        written = Path(folder, _RESULT_FILE)
        if written.exists():
            return CheckResult(**json.loads(written.read_bytes()))
    lines = done.stderr.decode(errors="replace").strip().splitlines() or [""]
    return CheckResult(problem=f"crashed (status {done.returncode}) {lines[-1][:200]}".strip())


def child_main() -> None:
    """Check the choice that comes on standard input, and leave the result in a file."""
    settings, case, choice, batch = pickle.load(sys.stdin.buffer)
    _apply_torch_settings(settings)
    result = check_here(case, choice, batch)
    write_text(Path(_RESULT_FILE), json.dumps(dataclasses.asdict(result)))


def children_at_once(device: torch.device) -> int:
    """Count the children that this process's cores and the GPU's free memory have room for."""
    if sys.platform == "linux":
        cores = len(os.sched_getaffinity(0))  # a scheduler or a container may grant only a few
    else:
        cores = os.cpu_count() or 1
    count = min(MOST_CHILDREN, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if device.type == "cuda":
        count = min(count, torch.cuda.mem_get_info(device)[0] // CHILD_BYTES)
    return max(1, count)


_FLAGS = (
    "cuda.matmul.fp32_precision",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "cudnn.conv.fp32_precision",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
)
_ATTENTION = ("flash", "mem_efficient", "cudnn", "math")


def torch_settings() -> dict[str, Any]:
    """Read the settings of torch that change which library kernels run, or how they round."""
    settings = {flag: operator.attrgetter(flag)(torch.backends) for flag in _FLAGS}
    for kind in _ATTENTION:
        settings[kind] = getattr(torch.backends.cuda, f"{kind}_sdp_enabled")()
    return settings | {"deterministic": torch.are_deterministic_algorithms_enabled()}


def _apply_torch_settings(settings: dict[str, Any]) -> None:
    for name, value in settings.items() - torch_settings().items():
        if name in _ATTENTION:
            getattr(torch.backends.cuda, f"enable_{name}_sdp")(value)
        elif name == "deterministic":
            torch.use_deterministic_algorithms(value, warn_only=True)
        else:
            owner, _, flag = name.rpartition(".")
            setattr(operator.attrgetter(owner)(torch.backends), flag, value)
