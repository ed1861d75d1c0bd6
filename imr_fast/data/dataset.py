"""Examples with their answers, in memory or on disk."""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from imr_fast import randomness
from imr_fast.core import trees

IGNORE = -1  # the target of a cell that is not scored
SAMPLE = 256  # examples that stand for data which is costly to read


class Rows(Protocol):
    """An array, or something that is read a few rows at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Any, /) -> Any: ...


def chunks(rows: Rows) -> Iterator[tuple[int, np.ndarray]]:
    """(first row, rows) in pieces of about a million values."""
    size = max(1, 2**20 // max(1, int(np.prod(rows.shape[1:]))))
    for first in range(0, rows.shape[0], size):
        yield first, rows[first : first + size]


@dataclass(frozen=True)
class Selection:
    """Some rows of `source`, which stay where they are."""

    source: Rows
    rows: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.source.shape[1:])

    def __getitem__(self, rows: Any) -> Any:
        return self.source[self.rows[rows]]


@dataclass(frozen=True)
class Joined:
    """The rows of several arrays, one after the other."""

    sources: Sequence[Rows]

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(source.shape[0] for source in self.sources), *self.sources[0].shape[1:])

    def __getitem__(self, rows: Any) -> np.ndarray:
        rows = np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows
        rows, first = np.asarray(rows), 0
        found = np.empty((len(rows), *self.shape[1:]), np.int64)
        for source in self.sources:
            inside = (first <= rows) & (rows < first + source.shape[0])
            found[inside] = source[rows[inside] - first]
            first += source.shape[0]
        return found


@dataclass(frozen=True)
class Puzzles:
    """What a token folder says of each example, beside its tokens."""

    identifiers: np.ndarray
    places: np.ndarray  # among its puzzle's examples
    sets: np.ndarray | None  # their names, if there are several
    count: int  # of identifiers, over all splits
    names: Sequence[str] = ()  # by identifier

    def select(self, rows: np.ndarray) -> "Puzzles":
        sets = None if self.sets is None else self.sets[rows]
        return Puzzles(self.identifiers[rows], self.places[rows], sets, self.count, self.names)


@dataclass(frozen=True)
class Dtypes:
    """What a model and its task are given, whatever the data is stored as."""

    floats: torch.dtype | None = torch.float32  # None leaves the inputs as they are
    real_targets: bool = False  # or else classes

    def of_input(self, values: Tensor, alone: bool) -> Tensor:
        """A lone input of integers is tokens if it has one axis, and else an image or the like."""
        if self.floats is not None and values.is_floating_point():
            return values.to(self.floats)
        if values.dtype != torch.bool and not (values.is_floating_point() or values.is_complex()):
            is_image = self.floats is not None and alone and values.dim() != 2
            return values.to(self.floats) if is_image else values.long()
        return values.to(self.floats) if self.floats and alone else values

    def of_target(self, values: Tensor) -> Tensor:
        if self.real_targets and values.is_floating_point():
            return values.to(self.floats or values.dtype)
        return values.long()


@dataclass(frozen=True)
class Part:
    """Examples of one shape."""

    inputs: Rows  # arrays, or a pytree of tensors for each choice of rows
    labels: Rows | None  # None where `inputs` gives both at once, as a Dataset's items do
    size: int | None = None  # the side of a maze or a Sudoku, where the source says so
    groups: np.ndarray | None = None  # where each puzzle's augmentations begin, then N
    ignored: int | None = None  # the label that means "not scored"
    dtypes: Dtypes = Dtypes()
    puzzles: Puzzles | None = None
    is_identified: bool = False  # whether an input is (tokens, puzzle identifier)

    def __len__(self) -> int:
        return self.inputs.shape[0]

    def read(self, rows: Any) -> tuple[Any, Tensor]:
        """The inputs and the labels, in their own dtypes."""
        pair = self.inputs[rows] if self.labels is None else (self.inputs[rows], self.labels[rows])
        if self.is_identified and self.puzzles:
            pair = (pair[0], self.puzzles.identifiers[rows]), pair[1]
        return trees.map_named(lambda _, values: _as_tensor(values), pair)

    def batch(self, rows: Any) -> tuple[Any, Tensor]:
        """x and the target, with IGNORE where a cell is not scored."""
        inputs, labels = self.read(rows)
        alone, target = isinstance(inputs, Tensor), self.dtypes.of_target(labels)
        if self.ignored is not None:
            target[target == self.ignored] = torch.nan if target.is_floating_point() else IGNORE
        return trees.map_tensors(lambda part: self.dtypes.of_input(part, alone), inputs), target

    def sample(self) -> np.ndarray:
        """A few evenly spread rows; fewer if they are large."""
        with randomness.seeded(0):
            values = sum(part.numel() for part in trees.tensors(self.read([0])))
        count = min(len(self), SAMPLE, max(1, 2**22 // max(1, values)))
        return np.linspace(0, len(self) - 1, count).astype(np.int64)

    @property
    def bounds(self) -> np.ndarray:
        return np.arange(len(self) + 1) if self.groups is None else self.groups

    def select(self, rows: np.ndarray, groups: np.ndarray | None = None) -> "Part":
        labels = None if self.labels is None else Selection(self.labels, rows)
        inputs, puzzles = Selection(self.inputs, rows), self.puzzles and self.puzzles.select(rows)
        return dataclasses.replace(
            self, inputs=inputs, labels=labels, groups=groups, puzzles=puzzles
        )

    def select_groups(self, groups: np.ndarray) -> "Part":
        starts, sizes = self.bounds[groups], np.diff(self.bounds)[groups]
        bounds = np.concatenate([[0], sizes.cumsum()])
        return self.select(np.repeat(starts - bounds[:-1], sizes) + np.arange(bounds[-1]), bounds)

    def first(self, limit: int | None) -> "Part":
        return self if limit is None or limit >= len(self) else self.select(np.arange(limit))


def _as_tensor(values: Any) -> Any:
    """Always a copy, since a model may write to its input."""
    if isinstance(values, np.ndarray):
        return torch.from_numpy(values.astype(values.dtype.newbyteorder("="), order="C"))
    return values.clone() if isinstance(values, Tensor) else values


@dataclass(frozen=True)
class DataSet:
    name: str
    task: str | None  # that of a built-in source; the content of any other must tell
    classes: int | None  # None where the data does not say
    parts: list[Part]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def with_parts(self, *parts: Part) -> "DataSet":
        return dataclasses.replace(self, parts=list(parts))

    def with_dtypes(self, dtypes: Dtypes) -> "DataSet":
        return self.with_parts(*(dataclasses.replace(part, dtypes=dtypes) for part in self.parts))

    def for_model(self, model: object) -> "DataSet":
        """With the puzzle identifiers, if the model has an embedding for each."""
        takes = getattr(model, "_puzzles", 1) > 1
        return self.with_parts(
            *(dataclasses.replace(p, is_identified=takes and bool(p.puzzles)) for p in self.parts)
        )

    def digest(self) -> str:
        """A SHA-256 of the values, whatever dtype they are stored in. Of a Dataset, of a sample."""
        digest = hashlib.sha256()

        def add(values: Any) -> None:
            for leaf in trees.named_leaves(values).values():
                if leaf is not None:
                    leaf = leaf.float().numpy() if isinstance(leaf, Tensor) else leaf
                    digest.update(np.ascontiguousarray(leaf, np.float32).data)

        for part in self.parts:
            if part.labels is None:
                digest.update(str(len(part)).encode())
                with randomness.seeded(0):
                    add(part.read(part.sample()))
                continue
            for rows in (part.inputs, part.labels):
                digest.update(str(tuple(map(int, rows.shape))).encode())
                for _, chunk in chunks(rows):
                    add(chunk)
            add(part.puzzles.identifiers if part.is_identified and part.puzzles else None)
        return digest.hexdigest()
