"""A caller's own examples: arrays, pytrees of them, or a map-style Dataset."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast.core import trees
from imr_fast.data.dataset import DataSet, Part
from imr_fast.errors import InputError


def _array(values: Any, name: str) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    try:
        array = np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{name} cannot be made one array; pad it to one shape ({error})"
        ) from error
    if array.dtype.kind not in "biufc":
        raise InputError(f"{name} must hold numbers, and holds {array.dtype}")
    return array


def _arrays(tree: Any, name: str) -> Any:
    """A list of numbers is one array, and any other container is a pytree."""
    leaves = trees.named_leaves(tree).values()
    if isinstance(tree, list | tuple) and all(isinstance(leaf, int | float) for leaf in leaves):
        return _array(tree, name)
    return trees.map_named(lambda path, v: v if v is None else _array(v, name + path), tree)


@dataclass(frozen=True)
class _Tree:
    arrays: Any
    shape: tuple[int, ...]  # the examples, and the values in one

    def __getitem__(self, rows: Any) -> Any:
        return trees.map_named(
            lambda _, array: array if array is None else array[rows], self.arrays
        )


@dataclass(frozen=True)
class _Items:
    """Reads (inputs, targets) from a Dataset."""

    dataset: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.dataset),)

    def _item(self, index: int) -> tuple[Any, np.ndarray]:
        item = self.dataset[index]
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError(f"item {index} of the Dataset must be a pair, (input, target)")
        return _arrays(item[0], f"input {index}"), _array(item[1], f"target {index}")

    def __getitem__(self, rows: Any) -> Any:
        indices = (
            range(len(self.dataset))[rows] if isinstance(rows, slice) else list(map(int, rows))
        )
        items = [self._item(index) for index in indices]
        leaves = [trees.named_leaves(item) for item in items]
        shapes = [{path: np.shape(leaf) for path, leaf in each.items()} for each in leaves]
        if odd := [index for index, s in zip(indices, shapes, strict=True) if s != shapes[0]]:
            raise InputError(
                f"items {indices[0]} and {odd[0]} of the Dataset differ in shape; pad them, with "
                "negative targets for the padding"
            )

        def stack(path: str, first: np.ndarray | None) -> np.ndarray | None:
            return None if first is None else np.stack([each[path] for each in leaves])

        return trees.map_named(stack, items[0])


def from_arrays(inputs: Any, targets: Any) -> Part:
    labels = _array(targets, "the targets")
    count = len(labels) if labels.ndim else 0
    # An entry for each example, unless it is a tuple of arrays that each hold them all.
    by_example = isinstance(inputs, list | tuple) and len(inputs) == count > 0
    if by_example and (isinstance(inputs, list) or np.shape(inputs[0])[:1] != (count,)):
        inputs = _array(inputs, "the inputs")
    inputs = _arrays(inputs, "the inputs")
    arrays = [leaf for leaf in trees.named_leaves(inputs).values() if leaf is not None]
    if not (count and arrays and all(array.shape[:1] == (count,) for array in arrays)):
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise InputError(f"inputs {shapes} and targets {labels.shape} must hold the same examples")
    if not isinstance(inputs, np.ndarray):
        inputs = _Tree(inputs, (count, sum(array[0].size for array in arrays)))
    return Part(inputs, labels)


def from_memory(data: object) -> DataSet:
    if isinstance(data, DataSet):
        return data
    if isinstance(data, tuple | list) and len(data) == 2:
        return DataSet("arrays", None, None, [from_arrays(*data)])
    is_map_style = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if not is_map_style or isinstance(data, dict | tuple | Tensor | np.ndarray):
        raise InputError(
            "data must be a path, the name of a data set, (inputs, targets), or a map-style "
            f"Dataset of such pairs, and not a {type(data).__name__}"
        )
    if not (items := _Items(data)).shape[0]:
        raise InputError("the Dataset is empty")
    return DataSet(type(data).__name__, None, None, [Part(items, None)])
