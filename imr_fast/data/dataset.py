"""Examples with their answers, in memory or on disk."""

import dataclasses
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor

Kind = Literal["sudoku", "maze", "tokens", "image"]
IGNORE = -1  # the target of a cell that is not scored


class Rows(Protocol):
    """An array, or a file that is read a few rows at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Any, /) -> np.ndarray: ...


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

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.source[self.rows[rows]]


@dataclass(frozen=True)
class Part:
    """Examples of one shape."""

    inputs: Rows  # (N, cells) tokens or (N, 3, H, W) images
    labels: Rows  # (N, cells) or (N, H, W)
    size: int | None = None  # the side of the maze or the Sudoku
    groups: np.ndarray | None = None  # where each puzzle's augmentations begin, then N
    ignored: int | None = None  # the label that means "not scored"

    def __len__(self) -> int:
        return self.inputs.shape[0]

    def batch(self, rows: Any) -> tuple[Tensor, Tensor]:
        """x and the int64 target, with IGNORE where a cell is not scored."""
        inputs, target = self.inputs[rows], self.labels[rows].astype(np.int64)
        if self.ignored is not None:
            target[target == self.ignored] = IGNORE
        tokens = inputs.ndim == 2 and inputs.dtype.kind in "iu"
        x = torch.from_numpy(inputs.astype(np.int64 if tokens else np.float32))
        return x, torch.from_numpy(target)

    @property
    def bounds(self) -> np.ndarray:
        return np.arange(len(self) + 1) if self.groups is None else self.groups

    def select(self, rows: np.ndarray, groups: np.ndarray | None = None) -> "Part":
        inputs, labels = Selection(self.inputs, rows), Selection(self.labels, rows)
        return dataclasses.replace(self, inputs=inputs, labels=labels, groups=groups)

    def select_groups(self, groups: np.ndarray) -> "Part":
        starts, sizes = self.bounds[groups], np.diff(self.bounds)[groups]
        bounds = np.concatenate([[0], sizes.cumsum()])
        return self.select(np.repeat(starts - bounds[:-1], sizes) + np.arange(bounds[-1]), bounds)

    def first(self, limit: int | None) -> "Part":
        return self if limit is None or limit >= len(self) else self.select(np.arange(limit))


@dataclass(frozen=True)
class DataSet:
    name: str
    kind: Kind
    classes: int | None  # None where the data does not say
    parts: list[Part]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def with_parts(self, *parts: Part) -> "DataSet":
        return dataclasses.replace(self, parts=list(parts))

    def digest(self) -> str:
        """A SHA-256 of the values, whatever dtype they are stored in."""
        digest = hashlib.sha256()
        for part in self.parts:
            for rows in (part.inputs, part.labels):
                digest.update(str(tuple(map(int, rows.shape))).encode())
                for _, chunk in chunks(rows):
                    digest.update(np.ascontiguousarray(chunk, np.float32).data)
        return digest.hexdigest()
