"""Hashes that tell one model from another."""

import dataclasses
import enum
import hashlib
import numbers
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from imr_fast.core import closures, torch_compat
from imr_fast.core.closures import Found
from imr_fast.core.model import head_parameters, info_of, provenance_of
from imr_fast.core.tensors import as_real

_VALUES_AT_ONCE = 2**24
# These say how a model is run or trained, and a call can override each of them.
_RUN_SETTINGS = {"depth", "grad_steps", "burn_in", "lean", "cuda_graph", "noise", "training"}
_HEADS = ("head", "halt")


def model_identity(
    model: object, *, head: bool = True, weights: bool = True, base_sha256: str | None = None
) -> str:
    """Return a SHA-256 of all that decides a model's answers, apart from its Python code.

    It covers the weights, the tensors and plain values that the model holds or closes over, the
    task that it was trained on, and its puzzles' identifiers. It is the same in every process, on
    every device, in train and eval mode, after saving and loading, and in any dtype that holds the
    weights exactly.

    Args:
        head: False leaves out the head's own weights and settings, the task and the identifiers.
            What remains decides the trajectory, so fine-tuning the head does not change it.
        weights: False leaves out the values of all tensors, the task and the identifiers. What
            remains is the architecture, which training does not change.
        base_sha256: For a `head_only` model, its identity without the head, if that is known.
            Only the head is then read.
    """
    model = torch_compat.uncompiled(model)
    digest = hashlib.sha256()
    left_out = set()
    if not head:
        left_out = {id(weight) for weight in head_parameters(model, tied=False)}
    elif weights and info_of(model).head_only:
        _update(digest, "base", base_sha256 or model_identity(model, head=False))
        base = {id(value) for _, value in _contents(model, head=False) if isinstance(value, Tensor)}
        left_out = base - {id(weight) for weight in head_parameters(model, tied=False)}
    for name, value in sorted(_contents(model, head=head), key=lambda pair: pair[0]):
        if id(value) not in left_out and (weights or not isinstance(value, Tensor)):
            _update(digest, name, value)
    if head and weights:
        provenance = provenance_of(model)
        _update(digest, "provenance", (provenance.task, provenance.identifiers_sha256))
    return digest.hexdigest()


def code_identity(user_code: object) -> str:
    """Return a SHA-256 of the user's code that a model, a task or a function runs.

    It covers the plain values that the code holds or names. Of anything but a model, whose own
    identity has them, it also covers the tensors.

    Comments and line numbers do not count, but the version of Python does. So compare it before
    merging two jobs' results, and never before loading a stored file.
    """
    digest = hashlib.sha256()
    model = torch_compat.uncompiled(user_code)
    is_model = hasattr(model, "bind")
    roots = closures.members_of(user_code) | {"": user_code}  # its caller may use any member
    for found in _reached(model, head=True) if is_model else closures.walk(roots):
        thing = found.thing
        if isinstance(thing, types.FunctionType) and not closures.is_library(thing):
            _update(digest, found.name, _instructions(thing.__code__))
        # A global list is usually a log, which grows while the model stays the same.
        elif found.is_global and isinstance(found.holder, list):
            continue
        elif _is_plain(thing) or (isinstance(thing, Tensor | np.ndarray) and not is_model):
            _update(digest, found.name, thing)
    return digest.hexdigest()


def _reached(model: object, *, head: bool) -> list[Found]:
    members = closures.members_of(model)
    roots = {
        name: member
        for name, member in members.items()
        if not (name in _RUN_SETTINGS and _is_plain(member)) and (head or name not in _HEADS)
    }
    reached = closures.walk(roots | {"": type(model)}, skip=[model])
    # A hook usually only watches. A number that the code updates is a count or a cache's size.
    found = [f for f in reached if closures.HOOKS not in f.name or isinstance(f.thing, Tensor)]
    counts = tuple(f"_{name}" for f in found for name in closures.names_in(f.thing).updated)
    return [f for f in found if not (isinstance(f.thing, int) and f"_{f.name}".endswith(counts))]


def _contents(model: Any, *, head: bool) -> Iterator[tuple[str, Any]]:
    """Yield the name and the value of each tensor and plain value."""
    if info_of(model).built_in:
        yield from model.state_dict(keep_vars=True).items()
        yield from _settings(model.config)
        return
    caches = {id(found.thing) for found in closures.late_tensors(model)}
    placeholders = closures.owned_by(model).at_first_call or {}
    for found in _reached(model, head=head):
        thing = found.thing
        if isinstance(thing, Tensor | np.ndarray):
            if id(thing) not in caches:
                yield found.name, thing
            elif found.name in placeholders:
                yield found.name, placeholders[found.name]
        elif isinstance(thing, nn.Module):
            yield found.name, type(thing).__name__
        elif not found.is_global and not _is_library_detail(found):
            if isinstance(thing, types.FunctionType | types.BuiltinFunctionType):
                yield found.name, thing.__name__
            elif _is_plain(thing):
                yield found.name, thing


def _settings(config: Any) -> Iterator[tuple[str, Any]]:
    """Yield the fields that differ from their defaults, so that a new field changes no hash."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.name not in _RUN_SETTINGS and value != field.default:
            yield f"config.{field.name}", value


def _is_library_detail(found: Found) -> bool:
    """Tell whether it is a private attribute of a library's layer, which may change at any time."""
    holder = found.holder
    if not (isinstance(holder, nn.Module) and closures.is_library(type(holder))):
        return False
    private = [name for name in vars(holder) if name.startswith("_")]
    return found.name.endswith(tuple(f"_{name}" for name in private))


def _is_plain(thing: Any) -> bool:
    return isinstance(thing, numbers.Number | str | bytes | enum.Enum | np.generic | slice | range)


def _instructions(code: types.CodeType) -> tuple[Any, ...]:
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            constant = _instructions(constant)
        elif isinstance(constant, frozenset):  # whose order differs between processes
            constant = sorted(map(repr, constant))
        constants.append(constant)
    return code.co_code, code.co_names, constants


def _update(digest: Any, name: str, value: Any) -> None:
    if isinstance(value, Tensor):
        _update_with_tensor(digest, name, value)
    elif isinstance(value, np.ndarray):
        content = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        digest.update(repr((name, value.shape, value.dtype.str)).encode() + content)
    else:
        is_whole = isinstance(value, float) and value.is_integer()  # a file may hold 1 for 1.0
        digest.update(repr((name, int(value) if is_whole else value)).encode())


def _update_with_tensor(digest: Any, name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    digest.update(repr((name, tuple(tensor.shape))).encode())
    for piece in as_real(tensor.detach().to_dense()).reshape(-1).split(_VALUES_AT_ONCE):
        values = piece.cpu()
        if values.is_floating_point():
            single = values.float()
            if values.dtype != torch.float64 or torch.equal(single.double(), values):
                values = single
        digest.update(values.contiguous().numpy().data)
