"""The one place that picks a backend, and a variant for each operation."""

import functools
import importlib.util
import operator
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from imr_fast import startup
from imr_fast.core import torch_compat
from imr_fast.core.tensors import is_capturing
from imr_fast.errors import BackendError, InputError
from imr_fast.kernels import autotune, common, dt, eqr, native, registry, warn_once
from imr_fast.kernels.registry import Case, Choice, KernelPlan, Operation, Size, size_of

BACKENDS = ("auto", "reference", "native", "triton", "cudnn")

# A rough model of plain PyTorch on a GPU, which only has to tell seconds from minutes.
SECONDS_PER_FLOP = 1e-14
SECONDS_PER_POSITION = 1e-8  # for the activations' trips through memory, in one sub-step
SECONDS_PER_SUBSTEP = 4e-4  # for the launches, however small the batch
# The check takes longer than this, but its results also serve every later job.
WORTH_CHECKING_SECONDS = 20.0


def _require_triton(device: torch.device, dtype: torch.dtype) -> None:
    if importlib.util.find_spec("triton") is None:
        raise BackendError("Triton is not installed")
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise BackendError(f"Triton needs a GPU (or TRITON_INTERPRET=1), and x is on {device}")
    if dtype == torch.float64:
        raise BackendError("the Triton kernels do not compute in float64")
    if device.type == "cuda" and _triton_failure():
        raise BackendError(f"Triton cannot launch kernels here ({_triton_failure()})")


@functools.cache
def _triton_failure() -> str | None:
    """Start Triton's driver, which needs a C compiler and Python.h, and return any error."""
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
    if device.type == "cuda":
        native.require_cuda(device, dtype)
    else:
        _require_cpu(device, dtype)


def _require_cudnn(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cuda" or not torch.backends.cudnn.is_available():
        raise BackendError(f"cuDNN needs an NVIDIA GPU, and x is on {device}")
    if dtype == torch.float64:
        raise BackendError("cuDNN's fused calls do not compute in float64")


@dataclass(frozen=True)
class Family:
    """A kind of model or measurement, with the kernels that exist for it.

    Attributes:
        requirements: For each of its backends, a function that raises BackendError if that backend
            cannot run on a device in a dtype.
        sizes: Makes its record of sizes from plain numbers.
        operations: Lists its operations for such a record, with or without `gradient=`. A family
            that has none only chooses a backend.
        triton_only: Whether all the fused variants are Triton's, and their modules import it.
    """

    requirements: Mapping[str, Callable[[torch.device, torch.dtype], None]]
    sizes: Callable[..., Any] = tuple
    operations: Callable[..., list[Operation]] | None = None
    triton_only: bool = False


FAMILIES = {
    "eqr": Family(
        {"native": _require_cpu, "triton": _require_triton},
        eqr.Sizes,
        eqr.operations,
        triton_only=True,
    ),
    "dt": Family(
        {"native": _require_cpu_or_cuda, "triton": _require_triton, "cudnn": _require_cudnn},
        dt.Sizes,
        dt.operations,
    ),
    "scoring": Family(
        {"triton": _require_triton}, eqr.ScoringSizes, eqr.scoring_operations, triton_only=True
    ),
    "distances": Family(
        {"native": _require_cpu, "triton": _require_triton},
        common.DistanceSizes,
        common.distance_operations,
    ),
    "module": Family({"triton": _require_triton}),  # ImR: only the running sum and the noise
    "variant": Family({}),  # a model without fused kernels
}
# What "auto" takes on a CPU. It needs no check, since the tests run those very kernels.
ON_CPU = {"eqr": ["native"], "dt": ["native"]}


def obstacle(family: str, backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return the reason why a backend cannot run, or None if it can."""
    if backend == "reference":
        return None
    require = FAMILIES[family].requirements.get(backend)
    if require is None:
        return "it has no kernels for this model"
    try:
        require(device, dtype)
    except BackendError as error:
        return str(error)
    return None


@dataclass(frozen=True)
class _Request:
    """All that a choice of kernels depends on."""

    family: str
    sizes: tuple[int, ...]
    size: Size
    dtype: torch.dtype
    device: torch.device
    gradient: bool = False
    compiling: bool = False
    job_seconds: float = 0.0  # in plain PyTorch, by estimate

    def obstacle(self, backend: str) -> str | None:
        return obstacle(self.family, backend, self.device, self.dtype)


def choose(
    family: str,
    backend: str | KernelPlan,
    x: Tensor,
    sizes: tuple[int, ...] = (),
    *,
    substeps: int = 1,
) -> KernelPlan:
    """Choose the kernels for one batch.

    Args:
        family: A key of FAMILIES.
        backend: One of BACKENDS, or an earlier plan to keep.
        x: The batch: (batch, positions, width) for EqR, and (batch, 3, height, width) for DT.
        sizes: The fields of the family's record of sizes.
        substeps: How often one recurrent update runs the network.

    Returns:
        The plan. It covers the steps with gradient only where gradients are enabled.

    Raises:
        BackendError: If a named backend or a plan cannot run here.
    """
    asked = backend if isinstance(backend, KernelPlan) else KernelPlan(backend)
    if asked.backend not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    sizes = tuple([operator.index(size) for size in sizes])
    rows = x.numel() // x.shape[1 if family == "dt" else 2] if sizes else 0
    gradient = torch.is_grad_enabled()
    fields = (family, sizes, size_of(rows), x.dtype, x.device, gradient)
    if torch.compiler.is_compiling():
        return KernelPlan.parse(_plan_while_compiling(str(asked), *fields))
    request = _Request(*fields)
    if sizes and registry.gpu_of(x.device):
        flops = FAMILIES[family].sizes(*sizes).flops_per_position
        passes = 3 * substeps if gradient else substeps
        per_position = flops * SECONDS_PER_FLOP + SECONDS_PER_POSITION
        seconds = startup.estimate_job(
            per_example=passes * per_position * rows / len(x),
            per_batch=passes * SECONDS_PER_SUBSTEP,
        )
        request = replace(request, job_seconds=seconds)
    return _plan(asked, request)


def _plan_while_compiling(asked: str, *fields: Any) -> str:
    """Take and return plans as text, which torch.compile can hold as a constant."""
    return str(_plan(KernelPlan.parse(asked), replace(_Request(*fields), compiling=True)))


torch_compat.mark_constant(_plan_while_compiling)


def choose_one(family: str, beside: str, like: Tensor, sizes: tuple[int, ...] = ()) -> Choice:
    """Choose the variant of a measurement, "scoring" or "distances", that accompanies a loop.

    Args:
        family: A key of FAMILIES that has one operation.
        beside: The backend that the loop runs on.
        like: A tensor with the dtype and the device of the loop's state.
        sizes: The fields of the family's record of sizes.
    """
    kind = FAMILIES[family]
    if beside != "reference" and registry.gpu_of(like.device):
        backend = "auto"
    else:
        backend = beside if beside in kind.requirements else "reference"
    seconds = startup.estimate_job()
    request = _Request(family, sizes, "many", like.dtype, like.device, job_seconds=seconds)
    assert kind.operations is not None
    (operation,) = kind.operations(kind.sizes(*sizes), gradient=False)
    return _plan(KernelPlan(backend), request).choice(operation)


def _plan(asked: KernelPlan, request: _Request) -> KernelPlan:
    family = FAMILIES[request.family]
    gpu = registry.gpu_of(request.device)
    if asked.backend == "auto" and (gpu is None or family.operations is None):
        asked = KernelPlan(_default_backend(request))
    backend = asked.backend
    if backend != "auto" and request.obstacle(backend):
        raise BackendError(f"backend {backend!r} cannot run: {request.obstacle(backend)}")
    if family.operations is None or not asked.is_fused:
        return asked

    is_small = backend == "auto" and request.job_seconds < WORTH_CHECKING_SECONDS
    is_busy = request.compiling or is_capturing(request.device)
    if is_small and not is_busy and not autotune.has_results():
        return KernelPlan("reference")  # without the seconds that Triton takes to start
    if family.triton_only:
        if backend == "native":  # the C++ loop runs the whole update
            return KernelPlan("native")
        reason = request.obstacle("triton")
        if reason and backend != "auto":
            raise BackendError(f"backend: the stored kernels cannot run: {reason}")
        if reason:
            warn_once(f"falling back from the triton backend: {reason}")
            return KernelPlan("reference")

    sizes = family.sizes(*request.sizes)
    looping = family.operations(sizes, gradient=False)
    stepping = family.operations(sizes, gradient=True) if request.gradient else []
    entries = []
    for operation in looping + stepping:
        case = Case(operation, sizes, request.size, request.dtype, request.device, gpu)
        kept = asked.choice(operation) if asked.entry(operation.name) else None
        entries.append((case, candidates(request.family, case, backend, kept)))
    if gpu is None:
        chosen = {case.operation.name: choices[0] for case, choices in entries}
    else:
        chosen = _checked(entries, backend, is_small=is_small, is_busy=is_busy)
    if backend == "auto":
        used = [chosen[operation.name].variant.backend for operation in looping]
        backend = next((name for name in used if name != "reference"), "reference")
    return KernelPlan.of(backend, chosen)


def _default_backend(request: _Request) -> str:
    """Resolve "auto" where there is no GPU, or nothing to choose on it."""
    if request.device.type != "cpu":
        return "reference"
    for backend in ON_CPU.get(request.family, []):
        reason = request.obstacle(backend)
        if not reason:
            return backend
        warn_once(f"falling back from the {backend} backend: {reason}")
    return "reference"


def candidates(family: str, case: Case, backend: str, kept: Choice | None = None) -> list[Choice]:
    """List the variants of a backend that can run a case, in the table's order, with their tiles.

    A choice that is `kept` from an earlier plan is the only candidate, and must be able to run.
    """
    operation = case.operation
    if kept is not None:
        reason = obstacle(family, kept.variant.backend, case.device, case.dtype)
        if reason or not kept.variant.takes(case):
            raise BackendError(f"backend: {operation.name}={kept.variant.name} cannot run here")
        return [kept]
    found = []
    for variant in operation.variants:
        try:
            if backend not in ("auto", variant.backend) or not variant.takes(case):
                continue
            reason = obstacle(family, variant.backend, case.device, case.dtype)
        except BackendError as error:
            reason = str(error)
        if reason:
            warn_once(f"falling back from the {variant.backend} backend: {reason}")
        else:
            found.append(Choice(variant, operation.tiles(variant, case)))
    return found or [operation.reference]


_reported: set[str] = set()  # the variants whose problems a warning has named


def _checked(
    entries: autotune.Entries, backend: str, *, is_small: bool, is_busy: bool
) -> dict[str, Choice]:
    """Return each operation's fastest variant among those that have passed the check."""
    chosen = {}
    problems: dict[str, str] = {}
    for tuning in autotune.decide(entries, may_run=not (is_small or is_busy)):
        operation = tuning.case.operation
        winner = tuning.winner
        problems |= tuning.problems
        if is_busy and tuning.unchecked and winner in (None, operation.reference):
            warn_once(
                "falling back to plain PyTorch: the fused kernels cannot be checked while a graph "
                "is compiled or captured; call the model once beforehand, with a named backend"
            )
            winner = operation.reference
        if winner is None:
            raise BackendError(f"backend {backend!r} cannot run: {_listed(tuning.problems)}")
        chosen[operation.name] = winner
    new = {name: problem for name, problem in problems.items() if name not in _reported}
    if new:
        _reported.update(new)
        warn_once(f"passing over kernels that failed their check: {_listed(new)}")
    return chosen


def _listed(problems: Mapping[str, str]) -> str:
    return "; ".join(f"{name} {problem}" for name, problem in problems.items())
