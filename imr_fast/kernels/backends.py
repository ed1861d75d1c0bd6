"""The one place that picks a backend, and each operation's variant."""

import functools
import importlib.util
import operator
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from imr_fast.errors import BackendError, InputError
from imr_fast.kernels import cards, distances, dt, eqr, native, scoring
from imr_fast.kernels import plan as plans
from imr_fast.kernels.check import first_use
from imr_fast.kernels.variants import Case, Choice, Operation, Size, size_of
from imr_fast.kernels.workspace import Sizes

BACKENDS = ("auto", "reference", "native", "triton", "cudnn")
_warned: set[str] = set()


class FallbackWarning(UserWarning):
    """backend="auto" had to pass over a fused path."""


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=2)


def _require_triton(device: torch.device, dtype: torch.dtype) -> None:
    if importlib.util.find_spec("triton") is None:
        raise BackendError("Triton is not installed")
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise BackendError(f"Triton needs a GPU (or TRITON_INTERPRET=1), and x is on {device}")
    if dtype == torch.float64:
        raise BackendError("the Triton kernels do not compute in float64")
    if device.type == "cuda" and (cause := _triton_failure()):
        raise BackendError(f"Triton cannot launch kernels here ({cause})")


@functools.cache
def _triton_failure() -> str | None:
    """Its driver builds a module at first use, for which it needs a C compiler and Python.h."""
    try:
        importlib.import_module("triton.runtime").driver.active.get_current_target()
    except Exception as error:  # a compiler or a driver can raise anything
        return (str(error).strip() or type(error).__name__).splitlines()[0]
    return None


def _require_cpu(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cpu":
        raise BackendError(f"this model has no native kernels for {device}")
    native.require_cpu(dtype)


def _require_cpu_or_cuda(device: torch.device, dtype: torch.dtype) -> None:
    (native.require_cuda if device.type == "cuda" else _require_cpu)(device, dtype)


def _require_cudnn(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cuda" or not torch.backends.cudnn.is_available():
        raise BackendError(f"cuDNN needs an NVIDIA GPU, and x is on {device}")
    if dtype == torch.float64:
        raise BackendError("cuDNN's fused calls do not compute in float64")


_REQUIREMENTS: dict[str, dict[str, Callable[[torch.device, torch.dtype], None]]] = {
    "eqr": {"native": _require_cpu, "triton": _require_triton},
    "dt": {"native": _require_cpu_or_cuda, "triton": _require_triton, "cudnn": _require_cudnn},
    "variant": {},  # of Deep Thinking, on the library's calls
    "module": {"triton": _require_triton},
    "scoring": {"triton": _require_triton},
    "distances": {"native": _require_cpu, "triton": _require_triton},
}
# What "auto" takes on a CPU, with no check: those kernels are the ones that the tests run.
ON_CPU = {"eqr": ["native"], "dt": ["native"]}
FAMILIES: dict[str, tuple[Callable[..., Any], Callable[[Any, bool], list[Operation]]]] = {
    "eqr": (Sizes, eqr.operations),
    "dt": (dt.trial.Sizes, dt.operations),
    "scoring": (scoring.Sizes, scoring.operations),
    "distances": (distances.Sizes, distances.operations),
}


def obstacle(family: str, backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why `backend` cannot run, or None if it can."""
    if backend == "reference":
        return None
    if backend not in _REQUIREMENTS[family]:
        return "it has no kernels for this model"
    try:
        _REQUIREMENTS[family][backend](device, dtype)
    except BackendError as error:
        return str(error)
    return None


def choose(family: str, backend: str, x: Tensor, sizes: tuple[int, ...] = ()) -> str:
    """The plan for the batch x. `backend` is a name, or an earlier plan to keep."""
    size: Size = "few"
    if sizes:
        size = size_of(x.numel() // x.shape[1 if family == "dt" else 2])
    sizes = tuple([operator.index(size) for size in sizes])
    flags = (torch.is_grad_enabled(), torch.compiler.is_compiling())
    return _choose(backend, family, sizes, size, x.dtype, x.device, *flags)


def choose_one(family: str, beside: str, like: Tensor, sizes: tuple[int, ...] = ()) -> Choice:
    """For a family of one operation, which measures a loop that runs on the backend `beside`."""
    backend = "auto" if cards.card_of(like.device) else beside
    if beside == "reference" or (backend != "auto" and backend not in _REQUIREMENTS[family]):
        backend = "reference"
    plan = _choose(backend, family, sizes, "many", like.dtype, like.device, False, False)
    record, operations = FAMILIES[family]
    return plans.choice(plan, operations(record(*sizes), False)[0])


def _choose(
    asked: str,
    family: str,
    sizes: tuple[int, ...],
    size: Size,
    dtype: torch.dtype,
    device: torch.device,
    gradient: bool,
    compiling: bool,
) -> str:
    backend = plans.backend_of(asked) if isinstance(asked, str) else asked
    if backend not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(BACKENDS)}, not {asked!r}")
    card = cards.card_of(device)
    if backend == "auto" and (card is None or family not in FAMILIES):
        backend = _without_card(family, device, dtype)
    if backend != "auto" and (reason := obstacle(family, backend, device, dtype)):
        raise BackendError(f"backend {backend!r} cannot run: {reason}")
    if family not in FAMILIES or asked == "reference":
        return backend

    record, operations = FAMILIES[family]
    shape = record(*sizes)
    looping = operations(shape, False)
    entries = []
    for operation in looping + (operations(shape, True) if gradient else []):
        case = Case(operation, shape, size, dtype, device, card)
        entries.append((case, candidates(family, case, backend, plans.named(asked, operation))))
    if card is None:
        chosen = {case.operation.name: choices[0] for case, choices in entries}
    else:
        busy = compiling or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
        chosen = _checked(entries, backend, may_run=not busy)
    if backend == "auto":
        used = [chosen[operation.name].variant.backend for operation in looping]
        backend = next((name for name in used if name != "reference"), "reference")
    fused = any(choice.variant.backend != "reference" for choice in chosen.values())
    return plans.write(backend, chosen if fused or card else {})


# What torch.compiler.assume_constant_result does, without the seconds that its import takes.
_choose._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _without_card(family: str, device: torch.device, dtype: torch.dtype) -> str:
    for backend in ON_CPU.get(family, []) if device.type == "cpu" else []:
        if not (reason := obstacle(family, backend, device, dtype)):
            return backend
        warn_once(f"falling back from the {backend} backend: {reason}")
    return "reference"


def candidates(family: str, case: Case, backend: str, kept: Choice | None = None) -> list[Choice]:
    """The variants that may run `case`, in the table's order, each with its tiles."""
    operation, found = case.operation, []
    wanted = [v for v in operation.variants if backend in ("auto", v.backend)]
    for variant in wanted if kept is None else [kept.variant]:
        try:
            if not variant.takes(case):
                continue
            if reason := obstacle(family, variant.backend, case.device, case.dtype):
                raise BackendError(reason)
            found.append(kept or Choice(variant, operation.tiles(variant, case)))
        except BackendError as error:
            if kept is None:
                warn_once(f"falling back from the {variant.backend} backend: {error}")
    if kept is not None and not found:
        raise BackendError(f"backend: {operation.name}={kept.variant.name} cannot run here")
    return found or [operation.reference]


def _checked(
    entries: list[tuple[Case, list[Choice]]], backend: str, may_run: bool
) -> dict[str, Choice]:
    """Each operation's fastest right variant."""
    chosen = {case.operation.name: choices[0] for case, choices in entries}
    doubtful = [
        (case, choices)
        for case, choices in entries
        if len(choices) > 1 or not _trusted(choices[0], case)
    ]
    problems: dict[str, str] = {}
    for contest in first_use.decide(doubtful, may_run):
        case, winner = contest.case, contest.winner
        problems |= contest.problems
        if contest.unjudged and not may_run and winner in (None, case.operation.reference):
            winner = _unchecked(contest, backend)
        if winner is None:
            causes = "; ".join(f"{name} {problem}" for name, problem in contest.problems.items())
            raise BackendError(f"backend {backend!r} cannot run: {causes}")
        chosen[case.operation.name] = winner
    if new := {name: problem for name, problem in problems.items() if name not in _warned}:
        _warned.update(new)
        causes = "; ".join(f"{name} {problem}" for name, problem in new.items())
        warn_once(f"passing over kernels that failed their check: {causes}")
    return chosen


def _trusted(choice: Choice, case: Case) -> bool:
    """A named backend's only variant needs no check where it has run."""
    tiles = case.operation.tiles(choice.variant, case)
    return choice.variant.has_run_on(case.card) and choice.tiles == tiles


def _unchecked(contest: first_use.Contest, backend: str) -> Choice:
    """While a graph is compiled or captured, nothing can be checked."""
    if backend == "auto":
        warn_once(
            "falling back to the reference backend: the fused kernels cannot be checked while a "
            "graph is compiled or captured; call the model once beforehand, or name a backend"
        )
        return contest.case.operation.reference
    proven = [choice for choice in contest.unjudged if choice.variant.ran_on]
    return proven[0] if proven else contest.case.operation.reference
