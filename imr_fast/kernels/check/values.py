"""Whether a variant computes what the reference does."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from imr_fast.kernels.check.scratch import DISTINCT, Scratch
from imr_fast.kernels.variants import Case, Choice

# Added to twice the library's own error. Winograd and an online softmax round a little more.
SLACK = 2e-5


@dataclass
class Verdict:
    error: float | None = None  # the largest relative L2 error against float64
    problem: str | None = None
    # How often it could not be judged. A full device never counts, and one failure may be chance.
    failures: int | None = None

    @property
    def lasting(self) -> bool:
        return self.failures is None or self.failures > 1


def failure(error: BaseException, to_blame: bool) -> Verdict:
    while error.__cause__ is not None:  # Triton's compiler nests the reason
        error = error.__cause__
    lines = [line for line in str(error).splitlines() if line.strip()] or [""]
    # CUDA's errors begin with their cause, and the compiler's end with it.
    cause = lines[0 if "CUDA" in lines[0] else -1].strip()[:200]
    counts = to_blame and "out of memory" not in str(error)
    return Verdict(problem=f"failed ({type(error).__name__}: {cause})", failures=int(counts))


@contextlib.contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Whatever modes the caller is in do not apply."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(),
    ):
        yield


def copies_for(batch: int) -> int:
    return -(-batch // DISTINCT)


def errors(found: list[Tensor], truth: list[Tensor]) -> list[float]:
    """Relative L2 errors, each of the worst copy of the examples."""
    worst = []
    for ours, true in zip(found, truth, strict=True):
        norms = [(copy - true).norm() for copy in ours.reshape(-1, *true.shape)]
        worst.append(float((torch.stack(norms).max() / true.norm()).nan_to_num(1e9, 1e9)))
    return worst


def _compare(
    case: Case, choice: Choice, batch: int, truth: list[Tensor], allowed: list[float]
) -> Verdict:
    trial = case.operation.trial
    ours = errors(trial(choice, Scratch(case, case.dtype, copies_for(batch))).results(), truth)
    if any(error > most for error, most in zip(ours, allowed, strict=True)):
        return Verdict(max(ours), f"gives wrong results (relative error {max(ours):.1e})")
    poisoned, clean = trial(choice, Scratch(case, case.dtype, poisoned=True)).results()[0]
    if poisoned.isfinite().all():
        return Verdict(max(ours), "hides a NaN")
    return Verdict(max(ours), None if clean.isfinite().all() else "spreads a NaN to other examples")


def judge(case: Case, choice: Choice, batch: int) -> Verdict:
    """Run `choice` on a batch, in this process."""
    trial, reference, to_blame = case.operation.trial, case.operation.reference, False
    try:
        with undisturbed(case.device):
            truth = trial(reference, Scratch(case, torch.float64)).results()
            plain = trial(reference, Scratch(case, case.dtype))
            library = errors(plain.results(), truth)
            if choice == reference:
                return Verdict(max(library))
            slack, to_blame = plain.slack or [0.0] * len(truth), True
            allowed = [2 * error + SLACK + more for error, more in zip(library, slack, strict=True)]
            return _compare(case, choice, batch, truth, allowed)
    except Exception as error:  # a compiler or a driver can raise anything
        return failure(error, to_blame)
