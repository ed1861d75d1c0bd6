"""Lyapunov exponents: tangent vectors that follow a trajectory, kept orthonormal by QR."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from imr_fast.core import trees
from imr_fast.core.devices import precise, upload
from imr_fast.core.dynamics import Dynamics
from imr_fast.core.noise import Noise
from imr_fast.core.reasoner import Reasoner
from imr_fast.core.state import State, by_example, copy_state, wide
from imr_fast.engine.recompute import no_gradient
from imr_fast.engine.rollout import check_depths, check_reasoner, noise_of
from imr_fast.errors import InputError, check_count


def lyapunov(
    model: Reasoner,
    x: Any,
    *,
    depth: int = 512,
    burn_in: int = 0,
    count: int = 1,
    state: State | None = None,
    noise: float | None = None,
    generator: torch.Generator | None = None,
    seeds: Tensor | None = None,
) -> Tensor:
    """(batch, count): each example's largest Lyapunov exponents in order, in nats an update.

    They are averages over updates burn_in + 1 to depth. The burn-in also turns the tangent vectors
    to the directions that grow fastest, without which the error falls only as 1 / depth. The other
    arguments are those of `rollout`.
    """
    check_depths(depth, burn_in, None)
    check_reasoner(model)
    randomness = Noise(noise_of(model, noise), generator, seeds)
    # Copies, since autograd cannot keep what was made in inference mode.
    with torch.inference_mode(False), no_gradient():
        dynamics = model.bind(copy_state(x), randomness, "reference")
        state = copy_state(dynamics.start(state))
        tangents = Tangents(state, count)
        for done in range(depth):
            state = tangents.push(dynamics, state, done, counts=done >= burn_in)
    return tangents.exponents()


@contextlib.contextmanager
def _plain_autograd() -> Iterator[None]:
    has_compiled = "torch._dynamo" in sys.modules  # importing it takes seconds
    eager = torch.compiler.set_stance("force_eager") if has_compiled else contextlib.nullcontext()
    with eager, torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        yield


def _real_parts(state: State) -> list[Tensor]:
    return [part for part in trees.tensors(state) if part.is_floating_point()]


def _flat(state: State) -> Tensor:
    return torch.cat([by_example(part).to(wide(part.dtype)) for part in _real_parts(state)], 1)


def _shaped(point: Tensor, like: State) -> State:
    pieces = iter(point.split([part[0].numel() for part in _real_parts(like)], 1))
    return trees.map_tensors(
        lambda part: (
            next(pieces).view(part.shape).to(part.dtype) if part.is_floating_point() else part
        ),
        like,
    )


class Tangents:
    """`count` vectors for each example. All start alike, so no example depends on its batch."""

    def __init__(self, state: State, count: int) -> None:
        parts = _real_parts(state)
        if not parts or any(part.is_complex() for part in trees.tensors(state)):
            raise InputError("Lyapunov exponents need a state of real floating-point tensors")
        if any(not part.dim() or len(part) != len(parts[0]) for part in parts):
            raise InputError(
                "for Lyapunov exponents, every tensor of the state must begin with the batch axis"
            )
        point = _flat(state)
        size = point.shape[1]
        check_count(f"count (for a state of {size:,} values)", count, 1, size)
        # Fewer vectors than dimensions could lie in a subspace that misses the fastest growth.
        drawn = torch.randn(size, count, generator=torch.Generator().manual_seed(0))
        first = torch.eye(size) if count == size else drawn
        self._first = upload(torch.linalg.qr(first.double())[0].to(point.dtype), point.device)
        self._vectors = self._first.expand(len(point), -1, -1)
        self._growth, self._updates = point.new_zeros(len(point), count, dtype=precise(point)), 0

    def push(self, dynamics: Dynamics, state: State, depth: int, *, counts: bool) -> State:
        """Carry the vectors through the update after `depth` others, and return its state."""
        scale = len(self._first) ** 0.5  # values near 1 suit 16 bits
        vectors = list((scale * self._vectors).unbind(2))
        with _plain_autograd():
            for index in range(depth * dynamics.substeps, (depth + 1) * dynamics.substeps):
                state, vectors = _linearised(dynamics, state, index, vectors)
        lengths = self._orthonormalise(torch.stack(vectors, 2) / scale)
        if counts:
            self._growth += lengths.to(self._growth.dtype).log()
            self._updates += 1
        return state

    def _orthonormalise(self, vectors: Tensor) -> Tensor:
        """Returns R's diagonal. A GPU would run the library's QR one example at a time."""
        if vectors.shape[2] == 1:
            length = vectors.norm(dim=1, keepdim=True)
            self._vectors = torch.where(length > 0, vectors / length, self._first)
            return length[:, 0]
        self._vectors, triangle = torch.linalg.qr(vectors)
        return triangle.diagonal(dim1=1, dim2=2).abs()

    def exponents(self) -> Tensor:
        ordered = (self._growth / self._updates).sort(1, descending=True).values
        return ordered.to(self._first.dtype)


def _linearised(
    dynamics: Dynamics, state: State, index: int, vectors: list[Tensor]
) -> tuple[State, list[Tensor]]:
    """The next state, and the Jacobian J times each vector.

    The backward pass is the linear map u -> Jᵀu, so its own backward pass applies J. The step thus
    runs once for any number of vectors, and needs no forward-mode rules.
    """
    point = _flat(state).detach().requires_grad_()
    state = dynamics.substep(_shaped(point, state), index)
    image = _flat(state)
    probe = torch.zeros_like(image, requires_grad=True)
    try:
        (pulled,) = torch.autograd.grad(image, point, probe, create_graph=True)
        pushed = [torch.autograd.grad(pulled, probe, v, retain_graph=True)[0] for v in vectors]
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise InputError(
            "Lyapunov exponents need a step that autograd can differentiate twice by the state "
            f"({str(error).splitlines()[0]})"
        ) from error
    return trees.map_tensors(Tensor.detach, state), pushed
