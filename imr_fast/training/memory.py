"""Trading time for memory only where an update would not fit: recomputation, then micro-batches."""

import contextlib
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from imr_fast.core.model import Trainable, device_of, evaluating
from imr_fast.core.noise import seeded, seeds_for
from imr_fast.core.tensors import State, tensors_in, to_device
from imr_fast.engine.rollout import Output, inner_loop
from imr_fast.engine.trajectory import Trajectory
from imr_fast.errors import InputError
from imr_fast.evaluation.preflight import Compatible
from imr_fast.training.config import Settings

KEPT_SHARE = 0.35  # of the memory, for activations. Validation needs room beside a graph's.
CPU_SHARE = 0.75  # for a whole update. A CPU that runs out kills the process, and raises nothing.
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_of(device: torch.device) -> int:
    """Return the bytes that this process may count on."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    limits = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    whole = min([physical, *(int(limit) for limit in limits if limit.isdigit())])
    return whole // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def check_room(what: str, needed: int, device: torch.device, flag: str) -> None:
    """Refuse what cannot fit before its memory is taken, and name the flag to lower."""
    room = memory_of(device)
    if needed > room:
        raise InputError(
            f"{what} needs at least {needed / 1e9:,.1f} GB, and {device} has {room / 1e9:,.1f}; "
            f"lower {flag}"
        )


@dataclass(frozen=True)
class Probe:
    """Tries a model on copies of one training example, with plain autograd. It changes nothing."""

    model: Trainable
    train: Compatible
    precision: contextlib.AbstractContextManager[Any]

    def rollout(
        self,
        *,
        batch: int = 1,
        depth: int = 1,
        grad_steps: int | None = 1,
        state: State | None = None,
    ) -> Output:
        """Return a rollout whose state, too, is still in the autograd graph."""
        device = device_of(self.model)
        with evaluating(self.model), seeded(0, device), self.precision:
            x = to_device(self.train.data.parts[0].batch([0] * batch)[0], device)
            seeds = seeds_for(range(batch))
            trajectory = Trajectory(self.model, x, state=state, seeds=seeds, backend="reference")
            return inner_loop(
                trajectory, depth=depth, burn_in=0, grad_steps=grad_steps, lean=False, detach=False
            )


@dataclass(frozen=True)
class MemoryPlan:
    """Whether an update recomputes its activations, and how many examples it runs at once."""

    lean: bool
    micro_batch: int

    def smaller(self, settings: Settings) -> "MemoryPlan | None":
        """Return the plan to try after running out of memory, or None if there is none."""
        if not self.lean and settings.lean is None:
            return MemoryPlan(lean=True, micro_batch=self.micro_batch)
        if self.micro_batch == 1:
            return None
        return MemoryPlan(lean=self.lean, micro_batch=math.ceil(self.micro_batch / 2))

    def __str__(self) -> str:
        activations = "recomputed" if self.lean else "kept"
        return f"{self.micro_batch:,} examples at a time, with activations {activations}"


def plan_memory(probe: Probe, settings: Settings, slots: int) -> MemoryPlan:
    """Return the first plan for a process with that many slots.

    A GPU finds its micro-batch by trial, since its kernels need less than this estimate.
    """
    device = device_of(probe.model)
    size = min(slots, settings.micro_batch or slots)
    may_split = device.type == "cpu" and settings.micro_batch is None
    if settings.lean is not None and not may_split:
        return MemoryPlan(lean=settings.lean, micro_batch=size)

    kept_bytes, lean_bytes = _bytes_per_example(probe, settings)
    memory = memory_of(device)
    lean = settings.lean
    if lean is None:
        lean = size * kept_bytes > KEPT_SHARE * memory
    if may_split:
        needed = size * (lean_bytes if lean else kept_bytes)
        size = math.ceil(size / max(1, math.ceil(needed / (CPU_SHARE * memory))))
    return MemoryPlan(lean=lean, micro_batch=size)


def _bytes_per_example(probe: Probe, settings: Settings) -> tuple[float, float]:
    """Estimate what an update needs with activations kept, and with them recomputed."""
    sample = probe.train.samples[0]
    depth = settings.depth
    steps = {"progressive": depth, "finetune": 0}.get(settings.method, settings.grad_steps)
    head_calls = max(0, depth - settings.burn_in_for(depth, settings.burn_in) - steps)

    # Differences between two rollouts, in which the weights cancel.
    step = head = 0
    if steps:
        step = _saved_bytes(probe, batch=2) - _saved_bytes(probe, batch=1)
    if head_calls and sample.dynamics.observe_has_weights:
        head = _saved_bytes(probe, depth=2, grad_steps=0) - _saved_bytes(probe, grad_steps=0)

    with torch.no_grad(), probe.precision:
        logits = sample.last_logits().nbytes
    state = sum(part.nbytes for part in tensors_in(sample.state))
    substeps = sample.dynamics.substeps
    working = 8 * state + 6 * logits + 2 * step / substeps
    return working + steps * step + head_calls * head, working + steps * substeps * state


def _saved_bytes(probe: Probe, **options: Any) -> int:
    """Return the bytes that autograd saves for the backward pass of that rollout."""
    saved: dict[int, Tensor] = {}  # by the address of their storage

    def pack(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            saved[tensor.untyped_storage().data_ptr()] = tensor.detach()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        probe.rollout(**options)
    return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
