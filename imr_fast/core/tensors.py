"""Tensors and trees of them: dtypes, devices, arithmetic by example, and pytrees.

A tree is a tensor, or a tuple, list, dict, dataclass or registered pytree node of trees. Unlike
torch's own functions, those here also enter dataclasses that nobody has registered.
"""

import contextlib
import copy
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from imr_fast.core import torch_compat
from imr_fast.errors import InputError

T = TypeVar("T")
State = Any  # a tree of tensors


# Dtypes and devices


def has_float64(device: torch.device) -> bool:
    """Tell whether the device computes in float64."""
    return device.type != "mps"


def accumulate_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype for sums and norms of `dtype`: 1,024 ones add up to 256 in bfloat16."""
    return torch.promote_types(dtype, torch.float32)


def metric_dtype(like: Tensor) -> torch.dtype:
    """Return the dtype for figures on the device of `like`: float64 where it has that."""
    return torch.float64 if has_float64(like.device) else torch.float32


def check_device(name: str | torch.device) -> torch.device:
    """Return the device of that name, if this machine has it. "auto" is a GPU if there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError, TypeError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"device {str(name)!r} cannot be used: {cause}") from error


def working_device(name: str | torch.device) -> torch.device:
    """Do what `check_device` does, for work that needs values."""
    device = check_device(name)
    if device.type == "meta":
        raise InputError("device 'meta' cannot be used: it computes nothing")
    return device


# Using a GPU without making the host wait for it


class _ThreadState(threading.local):
    may_sync = True


_thread = _ThreadState()


@contextlib.contextmanager
def no_host_sync() -> Iterator[None]:
    """Skip every check that would read a tensor's values, for inputs that the host has checked."""
    before = _thread.may_sync
    _thread.may_sync = False
    try:
        yield
    finally:
        _thread.may_sync = before


def is_capturing(device: torch.device) -> bool:
    """Tell whether the device's current stream is being captured into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def can_read(tensor: Tensor) -> bool:
    """Tell whether a check may look at the values: not while a graph is compiled or captured."""
    if torch.compiler.is_compiling() or tensor.is_meta or torch_compat.is_transformed():
        return False
    return _thread.may_sync and not is_capturing(tensor.device)


def upload(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Copy values to the device through pinned memory, so that the host need not wait."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if tensor.dtype == torch.float64 and not has_float64(device):
        tensor = tensor.float()
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def record_event(device: torch.device) -> torch.cuda.Event | None:
    """Return an event at the end of the work that is queued so far, or None without a GPU."""
    if device.type != "cuda":
        return None
    return torch.cuda.current_stream(device).record_event()


# Trees


def map_named(function: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """Return `tree` with function(path, leaf) in place of each leaf. A path reads ".0.high"."""
    if isinstance(tree, Tensor) or tree is None:
        return function(path, tree)
    if type(tree) in (tuple, list):
        return type(tree)([map_named(function, v, f"{path}.{i}") for i, v in enumerate(tree)])
    if type(tree) is dict:
        return {key: map_named(function, v, f"{path}.{key}") for key, v in tree.items()}
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        result = copy.copy(tree)  # not its __init__, which may check or derive fields
        for name in [field.name for field in dataclasses.fields(tree)]:
            value = map_named(function, getattr(tree, name), f"{path}.{name}")
            object.__setattr__(result, name, value)
        return result
    node = torch_compat.open_node(tree)
    if node is None:
        return function(path, tree)
    children, rebuild = node
    return rebuild(map_named(function, children, path))


def named_leaves(tree: Any) -> dict[str, Any]:
    """Return the leaves by their paths, whether they are tensors or not."""
    found: dict[str, Any] = {}

    def note(path: str, leaf: Any) -> Any:
        found[path] = leaf
        return leaf

    map_named(note, tree)
    return found


def tensors_in(tree: Any) -> list[Tensor]:
    """Return the leaves that are tensors."""
    return [leaf for leaf in named_leaves(tree).values() if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[..., Any], tree: T, *others: Any) -> T:
    """Apply `function` to each tensor and those at the same path in `others`. Other leaves stay."""
    named = [named_leaves(other) for other in others]

    def apply(path: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return function(leaf, *[leaves[path] for leaves in named])

    return map_named(apply, tree)


def flatten_tree(tree: T) -> tuple[list[Any], Callable[[Sequence[Any]], T]]:
    """Return the leaves, and a function that builds the tree from others and keeps none alive."""
    named = named_leaves(tree)
    places = {path: place for place, path in enumerate(named)}
    skeleton = map_named(lambda path, leaf: None, tree)

    def rebuild(leaves: Sequence[Any]) -> T:
        return map_named(lambda path, _: leaves[places[path]], skeleton)

    return list(named.values()), rebuild


def select_rows(tree: T, rows: Any) -> T:
    """Index every tensor by `rows`."""
    return map_tensors(lambda tensor: tensor[rows], tree)


def join_rows(trees: Sequence[T]) -> T:
    """Concatenate trees of one structure along the batch axis. A lone tree is not copied."""
    if len(trees) == 1:
        return trees[0]
    return map_tensors(lambda *parts: torch.cat(parts), *trees)


def to_device(tree: T, device: torch.device) -> T:
    """Upload every tensor."""
    return map_tensors(lambda tensor: upload(tensor, device), tree)


def copy_state(state: State) -> State:
    """Return a detached copy of every tensor."""
    return map_tensors(lambda part: part.detach().clone(), state)


def copy_into(kept: State | None, parts: Sequence[State]) -> State:
    """Join the parts' rows, detached, and write them into `kept` if there is one.

    A CUDA graph reads fixed addresses, so a state that it carries must stay in its place.
    """
    whole = map_tensors(Tensor.detach, join_rows(parts))
    return whole if kept is None else map_tensors(Tensor.copy_, kept, whole)


# Arithmetic by example


def per_example(values: Tensor, like: Tensor) -> Tensor:
    """Shape (batch,) values so that they broadcast over `like`."""
    return values.view(-1, *[1] * (like.dim() - 1))


def by_example(values: Tensor) -> Tensor:
    """Reshape to (batch, all else)."""
    return values.reshape(len(values), -1)


def as_real(part: Tensor) -> Tensor:
    """View a complex tensor as pairs of real numbers. Any other is returned as it is."""
    return torch.view_as_real(part.resolve_conj()) if part.is_complex() else part


def measured_parts(state: State) -> list[Tensor]:
    """Return the parts that show how a state moves.

    Complex ones come as pairs, and integer ones only if there are no others.
    """
    parts = [as_real(part) for part in tensors_in(state)]
    return [part for part in parts if part.is_floating_point()] or parts


def without_padding(part: Tensor, mask: Tensor | None) -> Tensor:
    """Zero the positions where `mask` is false, if the part's shape begins with the mask's."""
    if mask is None or part.shape[: mask.dim()] != mask.shape:
        return part
    real = mask.reshape(*mask.shape, *[1] * (part.dim() - mask.dim()))
    return part.masked_fill(~real, 0)


def finite_logits(logits: Tensor) -> Tensor:
    """Return (batch,): whether each row is usable. −∞ only masks a class, unless all are."""
    if not (logits.is_floating_point() and logits.numel()):
        return torch.ones(logits.shape[:1], dtype=torch.bool, device=logits.device)
    rows = logits.detach().unsqueeze(-1)
    return rows.amax(tuple(range(min(1, logits.dim()), rows.dim()))).isfinite()


def finite_rows(logits: Tensor, state: State, mask: Tensor | None = None) -> Tensor:
    """Return (batch,): whether each row of `logits` and of the state is finite, padding apart."""
    finite = finite_logits(without_padding(logits.detach(), mask))
    for part in tensors_in(state):
        if not (part.is_floating_point() or part.is_complex()):
            continue
        # A sum carries any NaN or infinity, and needs no temporary of the state's size.
        rows = without_padding(as_real(part.detach()), mask).unsqueeze(-1)
        has_batch_axis = logits.dim() > 0 and part.shape[:1] == logits.shape[:1]
        axes = tuple(range(int(has_batch_axis), rows.dim()))
        sums = rows.sum(axes, dtype=accumulate_dtype(rows.dtype))
        finite = finite & sums.isfinite().to(finite.device)
    return finite
