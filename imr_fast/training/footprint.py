"""Trading time for memory only where an update would not fit: recomputation, then micro-batches."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from imr_fast.core import trees
from imr_fast.core.reasoner import device_of
from imr_fast.training.memory import memory_of
from imr_fast.training.settings import Settings
from imr_fast.training.setup import Setup, try_rollout

KEPT_SHARE = 0.35  # of the memory, for activations. Validation needs room beside a graph's.
CPU_SHARE = 0.75  # for a whole update. A CPU that runs out kills the process, and raises nothing.


@dataclass(frozen=True)
class Footprint:
    lean: bool
    micro_batch: int

    def smaller(self, settings: Settings) -> "Footprint | None":
        if not self.lean and settings.lean is None:
            return Footprint(True, self.micro_batch)
        return Footprint(self.lean, -(-self.micro_batch // 2)) if self.micro_batch > 1 else None

    def __str__(self) -> str:
        activations = "recomputed" if self.lean else "kept"
        return f"{self.micro_batch:,} examples at a time, with activations {activations}"


def _saved(setup: Setup, batch: int, depth: int, grad_steps: int) -> int:
    """The bytes that plain autograd keeps."""
    kept: dict[int, Tensor] = {}

    def pack(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            kept[tensor.untyped_storage().data_ptr()] = tensor.detach()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        try_rollout(setup.model, setup.train, setup.precision, batch, depth, grad_steps)
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())


def _bytes_each(setup: Setup, settings: Settings) -> dict[bool, float]:
    """An estimate for one example of an update, by whether it is lean."""
    sample, depth = setup.train.samples[0], settings.depth
    steps = {"progressive": depth, "finetune": 0}.get(settings.method, settings.grad_steps)
    step = _saved(setup, 2, 1, 1) - _saved(setup, 1, 1, 1) if steps else 0
    head, averaged = 0, depth - settings.averaging(depth, settings.burn_in)["burn_in"]
    if sample.dynamics.observe_has_weights and averaged > steps:
        head = _saved(setup, 1, 2, 0) - _saved(setup, 1, 1, 0)
    state, substeps = sum(p.nbytes for p in trees.tensors(sample.state)), sample.dynamics.substeps
    working = 8 * state + 2 * step / substeps
    kept = steps * step + max(0, averaged - steps) * head
    return {False: working + kept, True: working + steps * substeps * state}


def first_choice(setup: Setup, settings: Settings, slots: int) -> Footprint:
    """A GPU finds a micro-batch by trial, since its kernels need less than this estimate."""
    device, size = device_of(setup.model), min(slots, settings.micro_batch or slots)
    may_split = device.type == "cpu" and settings.micro_batch is None
    if settings.lean is not None and not may_split:
        return Footprint(settings.lean, size)
    each, memory = _bytes_each(setup, settings), memory_of(device)
    lean = size * each[False] > KEPT_SHARE * memory if settings.lean is None else settings.lean
    pieces = math.ceil(size * each[lean] / (CPU_SHARE * memory)) if may_split else 1
    return Footprint(lean, math.ceil(size / max(1, pieces)))
