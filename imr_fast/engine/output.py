"""What a rollout returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils import _pytree

from imr_fast.core.tensors import State, finite_logits, finite_rows  # noqa: F401


@dataclass
class Output:
    mean_logits: Tensor  # eq. 6, or eq. 22 with a burn-in; in at least float32
    last_logits: Tensor  # eq. 2
    halt_logit: Tensor | None  # (batch,), read from the mean
    state: State  # detached
    backend: str  # the kernels that ran the steps without gradient
    finite: Tensor  # (batch,) bool; False where the state or the mean holds a NaN or an infinity
    means: dict[str, Tensor] = field(default_factory=dict)  # of `observe`, by name
    series: dict[str, Tensor] = field(default_factory=dict)  # (depth // record_every, batch, ...)


def _flatten(out: Output) -> tuple[list[Any], tuple[str, tuple[str, ...]]]:
    # Only tensors are leaves, so that tree_map(torch.Tensor.cpu, out) works.
    fields = {k: v for k, v in vars(out).items() if k != "backend" and v is not None}
    fields = {k: v for k, v in fields.items() if k not in ("means", "series") or v}
    return list(fields.values()), (out.backend, tuple(fields))


def _unflatten(values: Iterable[Any], context: tuple[str, tuple[str, ...]]) -> Output:
    backend, names = context
    fields: dict[str, Any] = {"halt_logit": None, **dict(zip(names, values, strict=True))}
    return Output(backend=backend, **fields)


_pytree.register_pytree_node(Output, _flatten, _unflatten, serialized_type_name="imr_fast.Output")


sound_rows = finite_logits  # TEMPORARY
