"""Running a looped model to a depth, and predicting from the mean over its trajectory.

`plain_inner_loop` is the inner loop of the paper's Algorithm 1. `inner_loop` computes the same
values and gradients with fused kernels and in little memory, and is tested against it. `rollout`
is the public entry. The outer loop is in training/trainer.py.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from imr_fast import startup
from imr_fast.core import torch_compat
from imr_fast.core.model import Dynamics, Reasoner, info_of
from imr_fast.core.tensors import (
    State,
    accumulate_dtype,
    can_read,
    copy_state,
    finite_rows,
    map_tensors,
    tensors_in,
)
from imr_fast.engine.observables import Observables, Recorder
from imr_fast.engine.recompute import Guard, HeadReplay, checkpointed, no_gradient
from imr_fast.engine.trajectory import Trajectory
from imr_fast.errors import InputError, check_count, check_number


def plain_inner_loop(
    f: Callable[[State], State],
    g: Callable[[State], Tensor],
    state: State,
    depth: int,
    grad_steps: int,
) -> tuple[Tensor, State]:
    """Run lines 3 to 12 of Algorithm 1, and return the mean logits and the last state.

    f is the step and g the head. The paper calls `depth` L, and `grad_steps` K.
    """
    total: Any = 0  # line 3
    for j in range(1, depth + 1):  # line 4
        with torch.set_grad_enabled(j > depth - grad_steps):  # lines 5 to 9
            state = f(state)
        total = total + g(state)  # lines 10 and 11
    return total / depth, state  # line 12


MAX_DEPTH = 10_000_000
MAX_BATCH = 2**20  # of an evaluation or a training run
NEST_FROM = 50  # from this many steps with gradient, about √K segments are recomputed as wholes too


@dataclass
class Output:
    """What a rollout returns. It is a pytree of its tensors.

    Attributes:
        mean_logits: The head's mean over the trajectory, in at least float32: eq. 6, or eq. 22
            with a burn-in.
        last_logits: The head on the last state (eq. 2), of the same shape and dtype.
        halt_logit: (batch,), read from the mean; None for a model without a halting head.
        state: The last state, which can be passed back in.
        backend: The kernels that ran the steps without gradient.
        finite: (batch,) bool; False where the state or the mean holds a NaN or an infinity.
        means: The mean of each function in `observe`, by name: (batch, ...).
        series: Their values by depth: (depth // record_every, batch, ...).
    """

    mean_logits: Tensor
    last_logits: Tensor
    halt_logit: Tensor | None
    state: State
    backend: str
    finite: Tensor
    means: dict[str, Tensor] = field(default_factory=dict)
    series: dict[str, Tensor] = field(default_factory=dict)


def rollout(
    model: Reasoner,
    x: Any,
    *,
    depth: int = 512,
    burn_in: int = 0,
    grad_steps: int | None = None,
    state: State | None = None,
    noise: float | None = None,
    generator: torch.Generator | None = None,
    seeds: Tensor | None = None,
    backend: str = "auto",
    lean: bool = True,
    detach: bool = True,
    observe: Observables | None = None,
    record_every: int | None = None,
) -> Output:
    """Apply `depth` recurrent updates, and average the head over depths burn_in + 1 to depth.

    No argument is modified.

    Args:
        model: An `ImR`, a built-in model or another `Reasoner`.
        x: The batch of inputs.
        depth: The number of recurrent updates, the paper's L.
        burn_in: The first updates, which the mean leaves out. The start is never in the mean.
        grad_steps: None builds no graph. With K, the last K updates carry gradient and every
            averaged state trains the head; 0 trains the head alone.
        state: Where to start; by default, at the model's own starting state.
        noise: The standard deviation of the transition noise. None means the model's own value
            in train mode, and 0 in eval mode.
        generator: The source of the random start and the noise.
        seeds: (batch,) int64, in place of `generator`: each example gets the same random start
            and noise in whatever batch it runs.
        backend: "auto", "reference", "native", "triton" or "cudnn".
        lean: Recompute activations in the backward pass. False keeps them, which is faster.
        detach: False leaves `out.state` in the graph, for a loss on the state itself.
        observe: By name, functions f(state) or f(state, encoded input) that return (batch, ...).
            `out.means` holds their means over the same depths as the head's, without gradient.
        record_every: With n, `out.series` holds their values at depths n, 2n, and so on.

    Returns:
        Both readouts, the last state and the observables, as an `Output`.
    """
    check_depths(depth, burn_in, grad_steps)
    recorder = None
    if observe is not None or record_every is not None:
        recorder = Recorder(observe, record_every, depth, burn_in)
    if torch_compat.is_transformed():  # it cannot recompute, and no kernel can read its tensors
        lean = False
        if backend == "auto":
            backend = "reference"
    if torch_compat.is_exporting():  # an exported program has no backward pass of its own
        lean = False
    if not torch.is_grad_enabled():
        grad_steps = None

    trajectory = checked_trajectory(
        model, x, noise, state=state, seeds=seeds, generator=generator, backend=backend
    )
    options = {
        "depth": depth,
        "burn_in": burn_in,
        "grad_steps": grad_steps,
        "lean": lean,
        "detach": detach,
        "recorder": recorder,
    }
    # A traceable model's steps without gradient are one operator. Any other loop would be
    # unrolled, so it stays in Python, where its step and its head are compiled once each.
    is_compiling = torch.compiler.is_compiling() and not torch_compat.is_exporting()
    if is_compiling and (recorder is not None or not info_of(model).traceable):
        return torch_compat.outside_graph(_run, trajectory, options)
    return _run(None, trajectory, options)


def _run(
    compiler: torch_compat.Compiler | None, trajectory: Trajectory, options: dict[str, Any]
) -> Output:
    with _announced(trajectory.x, options["depth"]):
        out = inner_loop(trajectory, compiler=compiler, **options)
    if options["grad_steps"] is not None:
        _involve_parameters(trajectory.model, out)
    if can_read(out.finite) and not out.finite.all():
        warnings.warn(
            f"the state of {int((~out.finite).sum())} of {out.finite.numel()} examples turned "
            f"non-finite (NaN or overflow) within depth {options['depth']}; out.finite says which",
            RuntimeWarning,
            stacklevel=3,
        )
    return out


def _announced(x: Any, depth: int) -> contextlib.AbstractContextManager[None]:
    """Tell the kernels the size of the job, so that a small one waits for no check."""
    if torch.compiler.is_compiling():
        return contextlib.nullcontext()
    examples = next((len(part) for part in tensors_in(x) if part.dim()), 1)
    return startup.job(examples=examples, depth=depth, batch=examples)


def check_depths(depth: int, burn_in: int, grad_steps: int | None) -> None:
    """Refuse a depth out of range, and a burn-in or steps with gradient that do not fit in it."""
    check_count("depth", depth, 1, MAX_DEPTH)
    check_count(f"burn_in (for depth {depth})", burn_in, 0, depth - 1)
    if grad_steps is not None:
        check_count(f"grad_steps (for depth {depth})", grad_steps, 0, depth)


def checked_trajectory(model: Reasoner, x: Any, noise: float | None, **start: Any) -> Trajectory:
    """Check a caller's model and noise. None is the model's own noise, which is 0 in eval mode."""
    if not hasattr(model, "bind"):
        raise InputError(
            f"a {type(model).__name__} is not a Reasoner: wrap a step and a head in imr_fast.ImR, "
            "and call a wrapped model directly, as model(x, depth=...)"
        )
    if noise is None:
        noise = model.noise if model.training else 0.0
    check_number("noise", noise)
    return Trajectory(model, x, noise=float(noise), **start)


# The inner loop


class _Progress(NamedTuple):
    state: State
    total: Tensor | None = None  # the running sum
    last: Tensor | None = None  # its newest term


@dataclass(frozen=True)
class _Run:
    """What stays the same throughout one inner loop."""

    dynamics: Dynamics
    depth: int
    burn_in: int
    grad_steps: int | None
    lean: bool
    guard: Guard
    recorder: Recorder | None

    @property
    def frozen_steps(self) -> int:
        """The updates without gradient: L - K."""
        return self.depth - (self.grad_steps or 0)


def inner_loop(
    trajectory: Trajectory,
    *,
    depth: int,
    burn_in: int = 0,
    grad_steps: int | None = None,
    lean: bool = True,
    detach: bool = True,
    recorder: Recorder | None = None,
    compiler: torch_compat.Compiler | None = None,
) -> Output:
    """Run lines 3 to 12 of Algorithm 1 from the start of a trajectory, and use it up.

    The options are those of `rollout`, unchecked. The host never waits for the device.
    """
    # Not set_grad_enabled, which leaves torch.export an empty block that it cannot load again.
    with torch.no_grad() if grad_steps is None else torch.enable_grad():
        dynamics = trajectory.dynamics
        if compiler is not None:
            dynamics.compile_with(compiler)
        start = trajectory.starting_state()
        guard = _guard_for(trajectory, start, recomputes=lean and grad_steps is not None)
        if recorder is not None:
            recorder.encoded = trajectory.x if dynamics.encoded is None else dynamics.encoded
        run = _Run(dynamics, depth, burn_in, grad_steps, lean, guard, recorder)

        progress = _without_gradient(run, start) if run.frozen_steps else _Progress(start)
        if lean and depth - run.frozen_steps >= NEST_FROM:
            size = math.isqrt(depth - run.frozen_steps - 1) + 1
            for first in range(run.frozen_steps, depth, size):
                segment = partial(_with_gradient, run, range(first, min(depth, first + size)))
                progress = checkpointed(segment, progress, guard)()
        else:
            progress = _with_gradient(run, range(run.frozen_steps, depth), progress)
        guard.end_forward()
        return _output(run, progress, detach=detach)


def _guard_for(trajectory: Trajectory, start: State, *, recomputes: bool) -> Guard:
    if not recomputes:
        return Guard(None, (), start)
    dynamics = trajectory.dynamics
    own = [trajectory.model] if isinstance(trajectory.model, nn.Module) else []
    reads = dynamics.reads
    if reads is None:
        weights = [weight for model in own for weight in model.parameters()]
        reads = [*weights, *tensors_in(trajectory.x)]
    modules = None if dynamics.modules is None else [*own, *dynamics.modules]
    return Guard(modules, reads, start)


def _without_gradient(run: _Run, state: State) -> _Progress:
    """Take the first L - K updates (line 6). Their states are constants, but train the head."""
    dynamics = run.dynamics
    trains_head = run.grad_steps is not None and dynamics.observe_has_weights
    skipped = min(run.burn_in, run.frozen_steps)
    # The loop sums up to here. Later states go through the head under autograd: all of them
    # unless lean, and always the rollout's last, so that its own logits have a gradient.
    summed = run.frozen_steps
    if trains_head:
        summed = min(run.frozen_steps, run.depth - 1) if run.lean else skipped
    replay = None
    if trains_head and summed > skipped:
        replay = HeadReplay(dynamics, state, range(skipped, summed), run.guard)

    with no_gradient():
        loop = dynamics.loop(state)
        if run.recorder is None:
            loop.advance(skipped, average=False)
            loop.advance(summed - skipped, average=True)
        else:
            for done in range(summed):
                loop.advance(1, average=done >= skipped)
                run.recorder.see(done + 1, loop.state)
    total = loop.total
    last = loop.last
    if replay is not None and total is not None:
        total = replay.attach(total, loop.state)

    for done in range(summed, run.frozen_steps):
        with no_gradient():
            loop.advance(1, average=False)
        if run.recorder is not None:
            run.recorder.see(done + 1, loop.state)
        last = dynamics.observe(copy_state(loop.state))
        total = _add(total, last)
    return _Progress(loop.state, total, last)


def _with_gradient(run: _Run, depths: range, progress: _Progress) -> _Progress:
    """Take some of the last K updates (line 8)."""
    dynamics = run.dynamics
    state, total, last = progress
    for done in depths:
        for index in range(done * dynamics.substeps, (done + 1) * dynamics.substeps):
            substep = partial(dynamics.substep, index=index)
            state = checkpointed(substep, state, run.guard)() if run.lean else substep(state)
        if run.recorder is not None:
            run.recorder.see(done + 1, state)
        if done < run.burn_in:
            continue
        if run.lean and dynamics.observe_has_weights:
            last = checkpointed(dynamics.observe, state, run.guard)()
        else:
            last = dynamics.observe(state)
        total = _add(total, last)
    return _Progress(state, total, last)


def _add(total: Tensor | None, term: Tensor) -> Tensor:
    """Add a term to the running sum (line 10)."""
    return term.to(accumulate_dtype(term.dtype)) if total is None else total + term


def _output(run: _Run, progress: _Progress, *, detach: bool) -> Output:
    """Divide the sum (line 12), and read out the logits."""
    dynamics = run.dynamics
    state, total, last = progress
    assert total is not None and last is not None  # since burn_in < depth
    mean_logits, halt_logit = dynamics.readout(total / (run.depth - run.burn_in))
    last_logits, _ = dynamics.readout(last.to(total.dtype, copy=True))
    finite = finite_rows(mean_logits, state, dynamics.mask)
    state = copy_state(state) if detach else map_tensors(Tensor.clone, state)
    out = Output(mean_logits, last_logits, halt_logit, state, dynamics.backend, finite)
    if run.recorder is not None:
        out.means = run.recorder.means()
        out.series = run.recorder.series
    return out


# Living with DistributedDataParallel and with pytrees


def _involve_parameters(model: object, out: Output) -> None:
    """Put every parameter in the outputs' graph, since DDP would wait forever for an unused one."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not (is_distributed and isinstance(model, nn.Module)):
        return
    outputs = tensors_in((out.mean_logits, out.last_logits, out.halt_logit))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    out.mean_logits, out.last_logits, *halt = _Involve.apply(len(outputs), *outputs, *parameters)
    if halt:
        out.halt_logit = halt[0]


class _Involve(torch.autograd.Function):
    """Copies the first `outputs` tensors. The others enter their graph, and get no gradient."""

    @staticmethod
    def forward(ctx: Any, outputs: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.parameters = len(tensors) - outputs
        ctx.set_materialize_grads(False)
        return tuple(tensor.clone() for tensor in tensors[:outputs])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *grads, *[None] * ctx.parameters


_TENSOR_FIELDS = ("mean_logits", "last_logits", "halt_logit", "state", "finite", "means", "series")


def _flatten_output(out: Output) -> tuple[list[Any], tuple[str, tuple[str, ...]]]:
    # Only tensors are leaves, so that tree_map(torch.Tensor.cpu, out) works.
    fields = {}
    for name in _TENSOR_FIELDS:  # not vars(out), which torch 2.11 cannot trace
        value = getattr(out, name)
        is_empty = value is None or (isinstance(value, dict) and not value)
        if not is_empty:
            fields[name] = value
    return list(fields.values()), (out.backend, tuple(fields))


def _unflatten_output(values: Iterable[Any], context: tuple[str, tuple[str, ...]]) -> Output:
    backend, names = context
    fields: dict[str, Any] = {"halt_logit": None, **dict(zip(names, values, strict=True))}
    return Output(backend=backend, **fields)


torch_compat.register_node(Output, _flatten_output, _unflatten_output, "imr_fast.Output")
