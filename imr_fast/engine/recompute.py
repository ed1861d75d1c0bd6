"""Gradients in little memory: running pieces of the forward pass again, exactly as they first ran.

`checkpointed` recomputes one step in the backward pass. `HeadReplay` runs all the steps without
gradient again, so that a head can be trained on their states without keeping them. A `Guard`
raises if a second pass differs from the first, since its gradient would then be wrong.
"""

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from imr_fast.core import closures, torch_compat
from imr_fast.core.model import Dynamics
from imr_fast.core.noise import RandomState
from imr_fast.core.tensors import (
    State,
    as_real,
    can_read,
    copy_state,
    flatten_tree,
    map_tensors,
    tensors_in,
)

SAMPLED_VALUES = 1024  # of each tensor, that stand for it in a comparison
# Relative L2. A GPU's sums have no fixed order, and are often in 16 bits.
CPU_TOLERANCE = 1e-5
GPU_TOLERANCE = 2e-2

Sample = list[Tensor]


@contextlib.contextmanager
def no_gradient() -> Iterator[None]:
    """Act as torch.no_grad, but empty autocast's cache: its weights would get no gradient."""
    with torch.no_grad():
        yield
    if not torch.compiler.is_compiling():
        torch.clear_autocast_cache()


class Guard:
    """The checks of one rollout's recomputation. They raise from the backward pass.

    Args:
        modules: Those that a user's steps use. None stands for our own steps, whose results
            depend on nothing but `reads`. Any other's results are also compared, since they may
            read anything.
        reads: The tensors that must not change until the backward pass.
        state: Any state of the rollout.
    """

    def __init__(
        self, modules: Sequence[nn.Module] | None, reads: Sequence[Tensor], state: State
    ) -> None:
        self.modules = modules
        self.compares = False
        if not torch.compiler.is_compiling():
            self.compares = modules is not None and can_read(tensors_in(state)[0])
            self._versions = [(tensor, torch_compat.tensor_version(tensor)) for tensor in reads]
            self._differences: list[Tensor] = []

    def end_forward(self) -> None:
        """Forget what the steps write to themselves, as an embedding with max_norm does."""
        if not torch.compiler.is_compiling():
            self._versions = [
                (tensor, version)
                for tensor, version in self._versions
                if torch_compat.tensor_version(tensor) == version
            ]

    def check_versions(self) -> None:
        """Raise if a weight or an input has changed in place."""
        for tensor, version in self._versions:
            if torch_compat.tensor_version(tensor) != version:
                raise RuntimeError(
                    f"a weight or an input of shape {tuple(tensor.shape)} has been modified by an "
                    "inplace operation since the rollout began, and its gradient needs it as it "
                    "was; call backward() first, or change a copy"
                )

    def sample(self, result: Any) -> Sample:
        """Return some values of a first result, for `compare`."""
        if not self.compares:
            return []
        found = []
        for part in map(as_real, tensors_in(result)):
            if part.is_floating_point() and part.layout == torch.strided:
                values = part.detach().reshape(-1)
                stride = len(values) // SAMPLED_VALUES | 1
                found.append(values[::stride].float().nan_to_num(0, 0, 0))
        return found

    def compare(self, result: Any, first: Sample, slack: float = 0) -> None:
        """Compare a recomputed result with the first. The verdict comes as backward() ends."""
        for now, then in zip(self.sample(result), first, strict=True):
            if not self._differences:
                torch_compat.after_backward(self._conclude)
            tolerance = max(slack, CPU_TOLERANCE if now.is_cpu else GPU_TOLERANCE)
            self._differences.append((now - then).norm() > tolerance * then.norm())

    def _conclude(self) -> None:
        differences = self._differences
        self._differences = []
        if torch.stack([each.to(differences[0].device) for each in differences]).any():
            raise RuntimeError(
                "the step or the head gave another result when it was recomputed, so this gradient "
                "is wrong. It may draw from a generator of its own or from Python's, count its "
                "calls, or read something that changed before backward(); pass lean=False"
            )


class _Moment(NamedTuple):
    random_state: RandomState
    training: list[bool]  # each module's
    parameters: list[Any]  # torch.func.functional_call lends others for the forward pass alone
    buffers: list[Any]

    def copied(self) -> "_Moment":
        return self._replace(buffers=map_tensors(Tensor.clone, self.buffers))


class Snapshot:
    """A context in which randomness, autocast and `modules` are as they were at its making.

    It leaves them as it found them, and can be entered many times.
    """

    def __init__(self, modules: Sequence[nn.Module], state: State) -> None:
        self._devices = {part.device for part in tensors_in(state)}
        self._modules = list({module: None for root in modules for module in root.modules()})
        self._parameters: list[tuple[dict[str, Any], str]] = []  # each one's table and name
        self._buffers: list[tuple[dict[str, Any], str]] = []
        for module in self._modules:
            parameters = torch_compat.parameter_table(module)
            buffers = torch_compat.buffer_table(module)
            adopted = closures.owned_by(module).adopted  # no closure would see a copy of these
            self._parameters += [(parameters, name) for name, _ in parameters.items()]
            self._buffers += [(buffers, name) for name, _ in buffers.items() if name not in adopted]
        self._autocast = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", *(device.type for device in self._devices)}
        }
        self._then = self._read().copied()
        self._exits: list[contextlib.ExitStack] = []

    def _read(self) -> _Moment:
        return _Moment(
            RandomState(*self._devices),
            training=[module.training for module in self._modules],
            parameters=[table[name] for table, name in self._parameters],
            buffers=[table[name] for table, name in self._buffers],
        )

    def _write(self, moment: _Moment) -> None:
        moment.random_state.restore()
        for module, training in zip(self._modules, moment.training, strict=True):
            if module.training != training:  # setting a module's attribute is slow
                module.training = training
        places = [*self._parameters, *self._buffers]
        for (table, name), tensor in zip(places, moment.parameters + moment.buffers, strict=True):
            table[name] = tensor

    def __enter__(self) -> None:
        stack = contextlib.ExitStack()
        stack.callback(self._write, self._read())
        self._write(self._then.copied())
        for kind, (dtype, enabled) in self._autocast.items():
            stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
        self._exits.append(stack)

    def __exit__(self, *_: object) -> None:
        self._exits.pop().close()


def checkpointed(function: Callable[[Any], Any], argument: Any, guard: Guard) -> Callable[[], Any]:
    """Return a call of function(argument) that keeps only the argument for the backward pass."""
    # Flat, because an enclosing checkpoint can drop only the tensors that it sees.
    leaves, rebuild = flatten_tree(argument)
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    if torch.compiler.is_compiling():
        return lambda: checkpoint(lambda *leaves: function(rebuild(leaves)), *leaves, **options)
    first: Sample | None = None

    def run(*leaves: Any) -> Any:
        nonlocal first
        _release_holes(leaves)
        if first is not None:
            guard.check_versions()
        result = function(rebuild(leaves))
        if first is None:
            first = guard.sample(result)
        else:
            guard.compare(result, first)
        return result

    modules = guard.modules
    if modules is not None:
        options["context_fn"] = lambda: (contextlib.nullcontext(), Snapshot(modules, leaves))
    # Only a recomputation that runs to its end has a result to compare.
    return functools.partial(checkpoint, run, *leaves, early_stop=not guard.compares, **options)


# Training a nonlinear head on every averaged state


class HeadReplay:
    """Gives a loop's sum over the depths `averaged` its gradient, without keeping their states.

    Each term of the sum has the same gradient from the loss. Once that is known, the trajectory is
    run again from `start`, and each state in turn goes through the head, forward and backward.
    Make it before the loop runs.
    """

    def __init__(self, dynamics: Dynamics, start: State, averaged: range, guard: Guard) -> None:
        self._dynamics = dynamics
        self._start = copy_state(start)
        self._averaged = averaged
        self._guard = guard
        self._snapshot = Snapshot(guard.modules or (), start)
        self._retains_graph = False
        # A head that reads the encoded input gets these in its place, so that the gradient goes
        # through the encoder once, and not once for each state.
        self._encoded = map_tensors(
            lambda part: part.detach().requires_grad_(part.requires_grad), dynamics.encoded
        )

    def _observe(self, state: State) -> Tensor:
        encoded = self._dynamics.encoded
        self._dynamics.encoded = self._encoded
        try:
            with torch.enable_grad():
                return self._dynamics.observe(state)
        finally:
            self._dynamics.encoded = encoded

    def attach(self, total: Tensor, state: State) -> Tensor:
        """Return `total` with its gradient. `state` is any state of the trajectory."""
        with self._snapshot:
            once = _graph_nodes(self._observe(copy_state(state)))
            twice = _graph_nodes(self._observe(copy_state(state)))
        leaves = [node.variable for node in once if _is_leaf(node)]
        # Nodes in both graphs belong to weights that were computed outside, and are needed again.
        self._retains_graph = any(not _is_leaf(node) for node in set(once) & set(twice))
        # A head may use different parameters on different states.
        for module in self._dynamics.modules or ():
            for weight in module.parameters():
                if not weight.is_leaf:  # as torch.func.functional_call may lend it
                    self._retains_graph = True
                    leaves += leaves_behind(weight)
                elif weight.requires_grad:
                    leaves.append(weight)
        self._leaves = list(dict.fromkeys(leaves))
        if not self._leaves:
            return total
        self._first = self._guard.sample(total)
        stand_ins = tensors_in(self._encoded)
        originals = dict(zip(stand_ins, tensors_in(self._dynamics.encoded), strict=True))
        return _ReplayedSum.apply(
            total, self, *[originals.get(leaf, leaf) for leaf in self._leaves]
        )

    def gradients(self, grad: Tensor) -> list[Tensor | None]:
        """Return the gradient of each leaf, given that of the sum."""
        self._guard.check_versions()
        sums: list[Tensor | None] = [None] * len(self._leaves)
        total = torch.zeros_like(grad)
        with self._snapshot:
            with no_gradient():
                loop = self._dynamics.loop(self._start)
                loop.advance(self._averaged.start, average=False)
            for _ in self._averaged:
                with no_gradient():
                    loop.advance(1, average=False)
                observed = self._observe(loop.state)
                if self._guard.compares:
                    total += observed.detach()
                if not observed.requires_grad:
                    continue
                terms = torch.autograd.grad(
                    observed,
                    self._leaves,
                    grad.to(observed),
                    retain_graph=self._retains_graph,
                    allow_unused=True,
                )
                for place, term in enumerate(terms):
                    if term is not None:
                        earlier = sums[place]
                        sums[place] = term if earlier is None else earlier + term
        # A head may take other kernels with gradient than without.
        self._guard.compare(total, self._first, slack=4 * torch.finfo(observed.dtype).eps)
        return sums


class _ReplayedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, replay: HeadReplay, *weights: Tensor) -> Tensor:
        ctx.replay = replay
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*weights)  # so that a change before the backward pass is an error
        return total.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(ctx.saved_tensors)
        gradients = [None] * count if grad is None else ctx.replay.gradients(grad)
        return None, None, *gradients


def leaves_behind(tensor: Tensor) -> list[Tensor]:
    """Return the leaves that a backward pass from `tensor` would give a gradient."""
    return [node.variable for node in _graph_nodes(tensor) if _is_leaf(node)]


def _is_leaf(node: Any) -> bool:
    return hasattr(node, "variable")


def _graph_nodes(tensor: Tensor) -> list[Any]:
    found: dict[Any, None] = {}
    waiting = [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found:
            found[node] = None
            waiting += [parent for parent, _ in node.next_functions]
    return list(found)


# Handing freed memory back to the system, on a CPU with glibc

_STATM = Path("/proc/self/statm")
_resident_after_trim = 0


def _release_holes(state: Sequence[Tensor | None]) -> None:
    """Trim the heap if the process has grown by many states since the last time.

    Autograd leaves small, long-lived nodes between the activations that recomputation frees. glibc
    cannot fit an aligned tensor of the same size into such a hole, so without this the process
    would grow as if nothing had been freed.
    """
    global _resident_after_trim
    size = sum(part.nbytes for part in state if part is not None and part.is_cpu)
    trim = _malloc_trim() if size >= 2**16 else None
    if trim is None:
        return
    resident = _resident_bytes()
    _resident_after_trim = min(_resident_after_trim, resident)
    if resident - _resident_after_trim > max(2**25, 16 * size):
        trim(0)
        _resident_after_trim = _resident_bytes()


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if _STATM.exists() else None


def _resident_bytes() -> int:
    return int(_STATM.read_bytes().split()[1]) * mmap.PAGESIZE
