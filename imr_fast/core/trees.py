"""Pytrees of tensors. Unlike torch's own functions, these also enter unregistered dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from imr_fast.core.devices import upload

T = TypeVar("T")


def map_named(function: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """`tree` with function(path, leaf) for each leaf. A path reads ".0.high"."""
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
    children, layout = tree_flatten(tree, is_leaf=lambda node: node is not tree)
    if layout.is_leaf():
        return function(path, tree)
    return tree_unflatten(map_named(function, children, path), layout)


def named_leaves(tree: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}

    def note(path: str, leaf: Any) -> Any:
        found[path] = leaf
        return leaf

    map_named(note, tree)
    return found


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in named_leaves(tree).values() if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[..., Any], tree: T, *others: Any) -> T:
    """Of each tensor, with those at the same path in `others`. Other leaves stay."""
    named = [named_leaves(other) for other in others]

    def apply(path: str, leaf: Any) -> Any:
        return function(leaf, *[n[path] for n in named]) if isinstance(leaf, Tensor) else leaf

    return map_named(apply, tree)


def flatten(tree: T) -> tuple[list[Any], Callable[[Sequence[Any]], T]]:
    """The leaves, and a function that builds the tree from others. It keeps no leaf alive."""
    named = named_leaves(tree)
    places = {path: place for place, path in enumerate(named)}
    skeleton = map_named(lambda path, leaf: None, tree)
    return list(named.values()), lambda new: map_named(lambda path, _: new[places[path]], skeleton)


def select(tree: T, rows: Any) -> T:
    return map_tensors(lambda tensor: tensor[rows], tree)


def join(trees: Sequence[T]) -> T:
    return trees[0] if len(trees) == 1 else map_tensors(lambda *parts: torch.cat(parts), *trees)


def to(tree: T, device: torch.device) -> T:
    return map_tensors(lambda tensor: upload(tensor, device), tree)
