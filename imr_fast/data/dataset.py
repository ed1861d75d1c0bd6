"""Examples with their answers, in memory or on disk.

A `DataSet` is a list of `Part`s, each of which holds examples of one shape. A part reads from
`Rows`: an array, or a view that fetches only the rows that are asked for.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from imr_fast.core.model import info_of, provenance_of
from imr_fast.core.noise import seeded
from imr_fast.core.tensors import map_named, map_tensors, named_leaves, tensors_in
from imr_fast.errors import InputError

IGNORE = -1  # the target of a cell that is not scored, and the input where a sequence has ended
SAMPLE = 256  # examples that stand for data which is costly to read


class Rows(Protocol):
    """An array, or something that is read a few rows at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Any, /) -> Any: ...


def chunks(rows: Rows) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (first row, rows) in pieces of about a million values."""
    size = max(1, 2**20 // max(1, math.prod(rows.shape[1:])))
    for first in range(0, rows.shape[0], size):
        yield first, rows[first : first + size]


def unlabelled(count: int) -> np.ndarray:
    """Return the labels of examples that have none."""
    return np.zeros(count, np.int8)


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
class Converted:
    """The rows of `source`, passed through `convert` a batch at a time as they are read."""

    source: Rows
    convert: Callable[[np.ndarray], np.ndarray]

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return (self.source.shape[0], *self[:1].shape[1:])

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.convert(self.source[rows])


def joined(sources: Sequence[Rows]) -> Rows:
    """Return the rows of several arrays of tokens, one after the other."""
    firsts = np.cumsum([0, *(source.shape[0] for source in sources)])

    def gather(rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), *sources[0].shape[1:]), np.int64)
        for source, first, end in zip(sources, firsts, firsts[1:], strict=False):
            inside = (first <= rows) & (rows < end)
            found[inside] = source[rows[inside] - first]
        return found

    return Converted(np.arange(firsts[-1]), gather)


class Ragged:
    """Sequences of different lengths, which are padded on the right to the longest.

    Integers are padded with IGNORE, booleans with False, and real numbers with `real_padding`.
    """

    def __init__(self, sequences: Sequence[np.ndarray], real_padding: float = 0.0) -> None:
        self.lengths = np.array([len(sequence) for sequence in sequences])
        self.shape = (len(sequences), int(self.lengths.max()), *sequences[0].shape[1:])
        self._starts = self.lengths.cumsum() - self.lengths
        self._values = np.concatenate(sequences)
        self._padding = real_padding
        if self._values.dtype.kind in "iu":
            self._values = self._values.astype(np.int64)
            self._padding = IGNORE
        elif self._values.dtype.kind == "b":
            self._padding = False

    def __getitem__(self, rows: Any) -> np.ndarray:
        places = np.arange(self.shape[1])
        is_real = places < self.lengths[rows][..., None]
        padded = np.full((*is_real.shape, *self.shape[2:]), self._padding, self._values.dtype)
        padded[is_real] = self._values[(self._starts[rows][..., None] + places)[is_real]]
        return padded


@dataclass(frozen=True)
class Puzzles:
    """Which puzzle each example belongs to, for models that have an embedding for each."""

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

    floats: torch.dtype | None = torch.float32  # None keeps real numbers, and widens integers
    real_targets: bool = False  # whether targets that are stored as floats stay floats
    float_targets: bool = False  # whether integers become floats too, so that negative ones count

    def of_input(self, values: Tensor, *, may_be_image: bool) -> Tensor:
        """Convert one batch of inputs. Integers are tokens, unless they make an image."""
        if values.is_complex():
            return values
        if values.is_floating_point():
            return values.to(self.floats or values.dtype)
        if may_be_image and self.floats and (values.dtype == torch.bool or values.dim() != 2):
            return values.to(self.floats)
        return values if values.dtype == torch.bool else values.long()

    def of_target(self, values: Tensor) -> Tensor:
        if self.float_targets and not values.is_floating_point():
            return values.to(self.floats or torch.float32)
        if (self.real_targets or self.float_targets) and values.is_floating_point():
            return values.to(self.floats or values.dtype)
        if values.is_floating_point():
            values = values.nan_to_num(IGNORE)
        return values.long()


class Form:
    """How the user wrote some inputs, so that their answers go back in the same way.

    The methods take one example: `x` as the model got it, and the model's prediction.
    """

    def answer(self, x: np.ndarray, prediction: np.ndarray) -> np.ndarray:
        return prediction

    def text(self, x: np.ndarray, prediction: np.ndarray | None = None) -> str | None:
        """Write the input, or else its answer. Return None unless it is a puzzle."""
        return None


@dataclass(frozen=True)
class Part:
    """Examples of one shape."""

    inputs: Rows  # arrays, or a pytree of them for each choice of rows
    labels: Rows | None  # None where `inputs` gives both at once, as a Dataset's items do
    size: int | None = None  # the side of a maze or a Sudoku, where the source says so
    groups: np.ndarray | None = None  # where each puzzle's augmentations begin, then N
    ignored: int | None = None  # the label that means "not scored"
    dtypes: Dtypes = Dtypes()
    puzzles: Puzzles | None = None
    is_identified: bool = False  # whether an input is (tokens, puzzle identifier)
    lengths: np.ndarray | None = None  # of each sequence before padding; None if all are equal
    form: Form = dataclasses.field(default_factory=Form)

    def __len__(self) -> int:
        return self.inputs.shape[0]

    @property
    def is_one_array(self) -> bool:
        """Whether `inputs` gives a plain array, and no pytree and no pairs."""
        return self.labels is not None and isinstance(self.inputs[:1], np.ndarray)

    def read(self, rows: Any) -> tuple[Any, Tensor]:
        """Return the inputs and the labels of some rows, in their own dtypes."""
        if self.labels is None:
            inputs, labels = self.inputs[rows]
        else:
            inputs, labels = self.inputs[rows], self.labels[rows]
        if self.is_identified and self.puzzles:
            inputs = inputs, self.puzzles.identifiers[rows]
        return map_named(lambda _, values: _as_tensor(values), (inputs, labels))

    def batch(self, rows: Any, length: int | None = None) -> tuple[Any, Tensor]:
        """Return x and the target of some rows, with IGNORE where a cell is not scored.

        Sequences of different lengths are padded to `length`, by default to the part's longest.
        """
        inputs, labels = self.read(rows)
        target = self.dtypes.of_target(labels)
        if self.ignored is not None:
            target[target == self.ignored] = torch.nan if target.is_floating_point() else IGNORE
        may_be_image = isinstance(inputs, Tensor) and self.lengths is None
        x = map_tensors(lambda each: self.dtypes.of_input(each, may_be_image=may_be_image), inputs)
        if self.lengths is None:
            return x, target
        padded = _padded_paths((self.inputs, self.labels))
        if ".1" in padded and target.is_floating_point():  # integers were padded with IGNORE
            is_padding = np.arange(target.shape[1]) >= self.lengths[rows][:, None]
            target[torch.from_numpy(is_padding)] = torch.nan
        return map_named(
            lambda path, values: values[:, :length].contiguous() if path in padded else values,
            (x, target),
        )

    def sample(self) -> np.ndarray:
        """Return a few evenly spread rows; fewer if they are large."""
        with seeded(0):
            values = sum(tensor.numel() for tensor in tensors_in(self.read([0])))
        count = min(len(self), SAMPLE, max(1, 2**22 // max(1, values)))
        return np.linspace(0, len(self) - 1, count).astype(np.int64)

    @property
    def bounds(self) -> np.ndarray:
        """Where each group begins, then N. Without groups, each example is one."""
        return np.arange(len(self) + 1) if self.groups is None else self.groups

    def select(self, rows: np.ndarray, groups: np.ndarray | None = None) -> "Part":
        return dataclasses.replace(
            self,
            inputs=Selection(self.inputs, rows),
            labels=None if self.labels is None else Selection(self.labels, rows),
            groups=groups,
            puzzles=self.puzzles and self.puzzles.select(rows),
            lengths=None if self.lengths is None else self.lengths[rows],
        )

    def select_groups(self, groups: np.ndarray) -> "Part":
        starts = self.bounds[groups]
        sizes = np.diff(self.bounds)[groups]
        bounds = np.concatenate([[0], sizes.cumsum()])
        return self.select(np.repeat(starts - bounds[:-1], sizes) + np.arange(bounds[-1]), bounds)

    def first(self, limit: int | None) -> "Part":
        return self if limit is None or limit >= len(self) else self.select(np.arange(limit))


@dataclass(frozen=True)
class Tree:
    """A pytree of arrays, each of which has a row for each example."""

    arrays: Any
    shape: tuple[int, ...]  # the examples, and the values in one

    def __getitem__(self, rows: Any) -> Any:
        return map_named(lambda _, array: array if array is None else array[rows], self.arrays)


def _padded_paths(pair: tuple[Rows, Rows | None]) -> set[str]:
    """Return the paths within (x, target) of the sequences that are padded."""

    def arrays(rows: Rows | None) -> Any:
        if isinstance(rows, Selection):
            return arrays(rows.source)
        return rows.arrays if isinstance(rows, Tree) else rows

    leaves = named_leaves(tuple(map(arrays, pair)))
    return {path for path, leaf in leaves.items() if isinstance(leaf, Ragged)}


def _as_tensor(values: Any) -> Any:
    """Always copy, since a model may write to its input."""
    if not isinstance(values, np.ndarray):
        return values.clone() if isinstance(values, Tensor) else values
    # torch has neither long doubles nor the other byte order.
    narrower = {np.longdouble: np.float64, np.clongdouble: np.complex128}
    dtype = narrower.get(values.dtype.type, values.dtype.newbyteorder("="))
    return torch.from_numpy(values.astype(dtype, order="C"))


@dataclass(frozen=True)
class DataSet:
    """One split of some data."""

    name: str
    task: str | None  # that of a source which can hold nothing else; or else the content must tell
    classes: int | None  # None where the data does not say
    parts: list[Part]
    format: str | None = None  # what the source is, for messages: "a token folder"
    assumptions: tuple[str, ...] = ()  # sentences on all that reading guessed or left out

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def with_parts(self, *parts: Part) -> "DataSet":
        return dataclasses.replace(self, parts=list(parts))

    def with_dtypes(self, dtypes: Dtypes) -> "DataSet":
        return self.with_parts(*(dataclasses.replace(part, dtypes=dtypes) for part in self.parts))

    def assuming(self, sentence: str) -> "DataSet":
        return dataclasses.replace(self, assumptions=(*self.assumptions, sentence))

    def first(self, limit: int | None) -> "DataSet":
        """Keep the first `limit` examples of each part."""
        return self.with_parts(*(part.first(limit) for part in self.parts))

    def sampled(self, count: int | None, seed: int = 0) -> "DataSet":
        """Keep a seeded sample of at most `count` groups of each part, in their order.

        If that leaves any example out, the result's `assumptions` say so.
        """
        parts = []
        for part in self.parts:
            groups = len(part.bounds) - 1
            if count is not None and count < groups:
                chosen = np.random.default_rng(seed).permutation(groups)[:count]
                part = part.select_groups(np.sort(chosen))
            parts.append(part)
        sample = self.with_parts(*parts)
        if len(sample) == len(self):
            return self
        return sample.as_sample_of(len(self))

    def as_sample_of(self, total: int) -> "DataSet":
        return self.assuming(
            f"{self.name}: a random sample of {len(self):,} of its {total:,} examples is used."
        )

    @property
    def puzzle_count(self) -> int:
        """The rows that a table of puzzle embeddings needs for this data; 1 if it needs none."""
        return max(part.puzzles.count if part.puzzles else 1 for part in self.parts)

    def identifiers_sha256(self) -> str | None:
        """Hash which puzzle each identifier stands for. Return None if the data does not say."""
        puzzles = self.parts[0].puzzles
        if not (puzzles and puzzles.names):
            return None
        return hashlib.sha256(json.dumps(list(puzzles.names)).encode()).hexdigest()

    def for_model(self, model: Any) -> "DataSet":
        """Add the puzzle identifiers to the inputs, if the model has an embedding for each.

        Raises:
            InputError: The data numbers its puzzles otherwise than the model's table does.
        """
        embeddings = info_of(model).puzzle_embeddings
        is_identified = embeddings > 1 and any(part.puzzles for part in self.parts)
        if is_identified:
            self._check_identifiers(embeddings, provenance_of(model).identifiers_sha256)
        parts = [dataclasses.replace(part, is_identified=is_identified) for part in self.parts]
        return self.with_parts(*parts)

    def _check_identifiers(self, embeddings: int, trained_sha256: str | None) -> None:
        advice = (
            "so each puzzle would get another one's embedding; use the data that the model was "
            "trained on, or train it on this data with --init"
        )
        if self.puzzle_count != embeddings:
            raise InputError(
                f"{self.name}: has {self.puzzle_count:,} puzzle identifiers, and the model's table "
                f"has {embeddings:,} rows, {advice}"
            )
        if trained_sha256 and self.identifiers_sha256() not in (None, trained_sha256):
            raise InputError(
                f"{self.name}: its puzzle identifiers are those of another build, {advice}"
            )

    def digest(self) -> str:
        """Return the data's identity: a SHA-256 of its values, whatever dtype they are stored in.

        A torch Dataset is known by its length and a sample. Stored runs and reports hold this hash.
        """
        digest = hashlib.sha256()

        def add(values: Any) -> None:
            for leaf in named_leaves(values).values():
                if isinstance(leaf, Tensor):
                    leaf = leaf.numpy()
                if leaf is not None:
                    dtype = np.complex64 if np.iscomplexobj(leaf) else np.float32
                    digest.update(np.ascontiguousarray(leaf, dtype).data)

        for part in self.parts:
            if part.labels is None:
                digest.update(str(len(part)).encode())
                with seeded(0):
                    add(part.read(part.sample()))
                continue
            for rows in (part.inputs, part.labels):
                digest.update(str(tuple(map(int, rows.shape))).encode())
                for _, chunk in chunks(rows):
                    add(chunk)
            if part.is_identified and part.puzzles:
                add(part.puzzles.identifiers)
        return digest.hexdigest()


# Hashes of puzzles, which decide the splits of generated data

SPLITS = ("train", "validation", "test")
MAX_COUNT = 10_000_000  # of generated puzzles in a split

Signatures = Callable[[np.ndarray], np.ndarray]  # a uint64 for each input, equal for one puzzle


def plain_signatures(inputs: np.ndarray) -> np.ndarray:
    """Hash each row of `inputs`, whatever dtype it is stored in."""
    rows = inputs.astype(np.complex64 if np.iscomplexobj(inputs) else np.float32)
    digests = [hashlib.sha256(row.tobytes()).digest()[:8] for row in rows]
    return np.frombuffer(b"".join(digests), "<u8")


def draw(
    split: str,
    count: int,
    make: Callable[[int], np.ndarray],
    signatures: Signatures = plain_signatures,
) -> list[int]:
    """Return the first `count` numbers whose puzzles `make(number)` differ and belong to `split`.

    A hash of each puzzle decides its split. So no split ever shares a puzzle with another, whatever
    their seeds and counts.
    """
    found: dict[bytes, int] = {}
    for first in itertools.count(0, 16):
        inputs = np.stack([make(number) for number in range(first, first + 16)])
        for row in np.flatnonzero(signatures(inputs) % np.uint64(3) == SPLITS.index(split)):
            found.setdefault(hashlib.sha256(inputs[row].tobytes()).digest(), first + int(row))
        if len(found) >= count:
            break
        if first > 30 * len(found) + 1000:
            raise InputError(
                f"only about {len(found)} distinct puzzles exist for the {split} split"
            )
    return list(found.values())[:count]
