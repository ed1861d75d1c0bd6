"""Giving a model the weights that were read from a file, strictly."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from imr_fast.errors import InputError
from imr_fast.models.base import Model

M = TypeVar("M", bound=Model)


def tensors_in(section: Any, label: str, prefixes: tuple[str, ...] = ()) -> dict[str, Tensor]:
    """A state dict, with the `prefixes` that wrappers add taken off its keys."""
    if not isinstance(section, dict):
        raise InputError(f"{label} is not a dictionary of weights")
    tensors = {}
    for key, value in section.items():
        if not isinstance(key, str) or not isinstance(value, Tensor):
            raise InputError(f"entry {key!r} of {label} is not a tensor")
        while prefix := next((p for p in prefixes if key.startswith(p)), None):
            key = key.removeprefix(prefix)
        tensors[key] = value
    return tensors


def shape_of(tensors: Mapping[str, Tensor], key: str, axes: int) -> torch.Size:
    if key not in tensors:
        raise InputError(f"weight {key} is missing")
    if tensors[key].dim() != axes:
        raise InputError(
            f"weight {key} has shape {tuple(tensors[key].shape)}; expected {axes} axes"
        )
    return tensors[key].shape


def _matched(
    wanted: Mapping[str, Tensor], tensors: Mapping[str, Tensor], rename: Callable[[str], str]
) -> dict[str, str]:
    """The model's name for each of the file's, if both have the same weights and shapes."""
    names = {rename(name): name for name in wanted}
    if missing := sorted(names.keys() - tensors.keys()):
        raise InputError(f"weight {missing[0]} is missing")
    if extra := sorted(tensors.keys() - names.keys()):
        raise InputError(f"weight {extra[0]} does not belong to this architecture")
    for key, name in names.items():
        if nn.parameter.is_lazy(wanted[name]):
            continue
        if (found := tuple(tensors[key].shape)) != (shape := tuple(wanted[name].shape)):
            raise InputError(f"weight {key} has shape {found}; expected {shape}")
    return names


def _uncompiled(name: str) -> str:
    return name.replace("_orig_mod.", "")


def fill(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Copy the weights into the caller's model. If they do not fit, it stays as it was."""
    wanted = model.state_dict(keep_vars=True)
    tensors = {_uncompiled(key): tensor for key, tensor in tensors.items()}
    names, first_keys = _matched(wanted, tensors, _uncompiled), dict[int, str]()
    for key, name in names.items():
        first = first_keys.setdefault(id(wanted[name]), key)
        if first != key and not torch.equal(tensors[first], tensors[key]):
            raise InputError(f"the model ties {key} to {first}, but in the file they differ")
    model.load_state_dict({name: tensors[key] for key, name in names.items()})


def assemble(
    build: Callable[[], M], tensors: Mapping[str, Tensor], rename: Callable[[str], str] = str
) -> M:
    """build(), with `tensors` as its weights. `rename` gives the file's name for one of ours."""
    with torch.device("meta"):  # the file's sizes take no memory until its weights bear them out
        model = build()
    wanted = model.state_dict()
    names, weights = _matched(wanted, tensors, rename), {}
    for key, name in names.items():
        tensor = tensors[key]
        if not tensor.is_floating_point():
            raise InputError(f"weight {key} holds {tensor.dtype}, not floating-point numbers")
        dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
        weights[name] = tensor.to(dtype, copy=True).contiguous()
        if not weights[name].isfinite().all():
            raise InputError(f"weight {key} holds non-finite values")
    model.load_state_dict(weights, assign=True)
    return model
