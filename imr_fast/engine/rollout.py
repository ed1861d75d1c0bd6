"""Run a looped model to a depth, and predict from the mean over its trajectory."""

import warnings
from typing import Any

import torch
from torch import Tensor

from imr_fast.core.devices import can_read, is_exporting, is_transformed
from imr_fast.core.reasoner import Reasoner
from imr_fast.core.state import State
from imr_fast.engine.interop import Compiler, involve_parameters, outside_graph
from imr_fast.engine.output import Output
from imr_fast.engine.recorder import Observables, Recorder
from imr_fast.engine.trajectory import Trajectory
from imr_fast.engine.unroll import Plan
from imr_fast.errors import InputError, check_count, check_number

MAX_DEPTH = 10_000_000
MAX_BATCH = 2**20  # of an evaluation or a training run


def check_depths(depth: int, burn_in: int, grad_steps: int | None) -> None:
    check_count("depth", depth, 1, MAX_DEPTH)
    check_count(f"burn_in (for depth {depth})", burn_in, 0, depth - 1)
    if grad_steps is not None:
        check_count(f"grad_steps (for depth {depth})", grad_steps, 0, depth)


def check_reasoner(model: object) -> None:
    if not hasattr(model, "bind"):
        raise InputError(
            f"a {type(model).__name__} is not a Reasoner: wrap a step and a head in imr_fast.ImR, "
            "and call a wrapped model directly, as model(x, depth=...)"
        )


def noise_of(model: Reasoner, asked: float | None) -> float:
    if asked is None:
        asked = model.noise if model.training else 0.0
    check_number("noise", asked)
    return float(asked)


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

    Args:
        grad_steps: None builds no graph. With K, the last K updates carry gradient and every
            averaged state trains the head; 0 trains the head alone.
        state: Where to start; by default, at the model's own starting state.
        noise: The standard deviation of the transition noise. None means the model's own value
            in train mode, and 0 in eval mode.
        generator: The source of the random start and the noise.
        seeds: (batch,) int64, in place of `generator`: each example gets the same random start
            and noise in whatever batch it runs.
        backend: "auto", "reference", "native" or "triton".
        lean: Recompute activations in the backward pass. False keeps them, which is faster.
        detach: False leaves `out.state` in the graph, for a loss on the state itself.
        observe: By name, f(state) -> (batch, ...). `out.means` holds their means over the same
            depths as the head's, without gradient.
        record_every: With n, `out.series` holds their values at depths n, 2n, and so on.
    """
    check_depths(depth, burn_in, grad_steps)
    check_reasoner(model)
    noise, recorder = noise_of(model, noise), None
    if observe is not None or record_every is not None:
        recorder = Recorder(observe, record_every, depth, burn_in)
    if is_transformed():  # it takes no recomputation, and our kernels cannot read its tensors
        lean, backend = False, "reference" if backend == "auto" else backend
    lean = lean and not is_exporting()  # an exported program has no backward pass of its own
    grad_steps = grad_steps if torch.is_grad_enabled() else None
    plan = Plan(depth, burn_in, grad_steps, lean, detach, recorder)

    options = {"seeds": seeds, "generator": generator, "noise": noise, "backend": backend}
    # A traceable model's steps without gradient are one operator. Other loops would be unrolled.
    is_traced = is_exporting() or (getattr(model, "traceable", False) and recorder is None)
    if torch.compiler.is_compiling() and not is_traced:
        return outside_graph(_run, model, x, state, plan, options)
    return _run(None, model, x, state, plan, options)


def _run(
    compiler: Compiler | None,
    model: Reasoner,
    x: Any,
    state: State | None,
    plan: Plan,
    options: dict[str, Any],
) -> Output:
    trajectory = Trajectory(model, x, state=state, **options)
    # Not set_grad_enabled, which leaves torch.export an empty block that it cannot load again.
    with torch.no_grad() if plan.grad_steps is None else torch.enable_grad():
        if compiler is not None:
            trajectory.dynamics.compile_with(compiler)
        out = trajectory.unroll(plan)
    finite = out.finite
    if plan.grad_steps is not None:
        involve_parameters(model, out)
    if can_read(finite) and not finite.all():
        warnings.warn(
            f"the state of {int((~finite).sum())} of {finite.numel()} examples turned non-finite "
            f"(NaN or overflow) within depth {plan.depth}; out.finite says which",
            RuntimeWarning,
            stacklevel=3,
        )
    return out
