"""Running a piece of the forward pass again, exactly as it ran the first time."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from imr_fast.core import trees
from imr_fast.engine.guard import Guard, Sample
from imr_fast.engine.heap import release_holes


@contextlib.contextmanager
def no_gradient() -> Iterator[None]:
    """torch.no_grad that leaves no weights in autocast's cache: those would get no gradient."""
    with torch.no_grad():
        yield
    if not torch.compiler.is_compiling():
        torch.clear_autocast_cache()


class Snapshot:
    """A context in which randomness, autocast and `modules` are as they were at its making.

    It leaves them as it found them, and can be entered many times.
    """

    def __init__(self, modules: Sequence[nn.Module], state: Any) -> None:
        devices = {part.device for part in trees.tensors(state)}
        self._devices = [device for device in devices if device.type != "cpu"]
        self._modules = list({module: None for root in modules for module in root.modules()})
        self._autocast = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", *(device.type for device in devices)}
        }
        self._then = self._copied(self._read())
        self._exits: list[contextlib.ExitStack] = []

    def _read(self) -> tuple[list[Tensor], list[tuple[bool, Any, Any]]]:
        random = [torch.get_device_module(device).get_rng_state(device) for device in self._devices]
        # torch.func.functional_call lends a module other parameters for the forward pass alone.
        modules = [(m.training, dict(m._parameters), dict(m._buffers)) for m in self._modules]
        return [torch.get_rng_state(), *random], modules

    @staticmethod
    def _copied(moment: Any) -> Any:
        random, modules = moment
        return random, [
            (training, weights, {k: v if v is None else v.clone() for k, v in buffers.items()})
            for training, weights, buffers in modules
        ]

    def _write(self, moment: Any) -> None:
        random, modules = moment
        torch.set_rng_state(random[0])
        for device, state in zip(self._devices, random[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)
        for module, (training, weights, buffers) in zip(self._modules, modules, strict=True):
            module.training = training
            module._parameters.update(weights)
            module._buffers.update(buffers)

    def __enter__(self) -> None:
        stack = contextlib.ExitStack()
        stack.callback(self._write, self._read())
        self._write(self._copied(self._then))
        for kind, (dtype, enabled) in self._autocast.items():
            stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
        self._exits.append(stack)

    def __exit__(self, *_: object) -> None:
        self._exits.pop().close()


def recomputed(function: Callable[[Any], Any], argument: Any, guard: Guard) -> Any:
    """function(argument), keeping only the argument for the backward pass."""
    # Flat, because an enclosing recomputation can drop only the tensors that it sees.
    leaves, rebuild = trees.flatten(argument)
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    if torch.compiler.is_compiling():
        return checkpoint(lambda *leaves: function(rebuild(leaves)), *leaves, **options)
    first: list[Sample] = []

    def flat(*leaves: Any) -> Any:
        release_holes(list(leaves))
        if first:
            guard.check_versions()
        out = function(rebuild(leaves))
        if first:
            guard.compare(out, first[0])
        else:
            first.append(guard.sample(out))
        return out

    if (modules := guard.modules) is not None:
        options["context_fn"] = lambda: (contextlib.nullcontext(), Snapshot(modules, leaves))
    # Only a recomputation that runs to its end has a result to compare.
    return checkpoint(flat, *leaves, early_stop=not guard.compares, **options)
