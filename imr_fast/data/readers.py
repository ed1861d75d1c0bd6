"""Turning what a user has into examples, lines and records, whatever their task.

The first half reads objects in memory, and the second half files.
"""

import csv
import functools
import io
import itertools
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    WeightedRandomSampler,
    default_collate,
)

from imr_fast.core.noise import seeded
from imr_fast.core.tensors import map_named, named_leaves, select_rows
from imr_fast.data.dataset import DataSet, Part, Ragged, Rows, Tree, chunks, unlabelled
from imr_fast.errors import InputError, naming
from imr_fast.files import replacing

# Examples in memory


def _array(values: Any, name: str) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    try:
        array = np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} cannot be made one array ({error})") from error
    if array.dtype.kind not in "biufc":
        raise InputError(f"{name} must hold numbers, and holds {array.dtype}")
    return array


def _example(tree: Any, name: str) -> Any:
    """Make arrays of one example. A list of numbers is one array, and other containers pytrees."""
    tree = dict(tree) if isinstance(tree, Mapping) else tree
    if isinstance(tree, dict):
        return {key: _example(value, f"{name}.{key}") for key, value in tree.items()}
    leaves = named_leaves(tree).values()
    if isinstance(tree, list | tuple) and all(
        isinstance(v, int | float | np.number) for v in leaves
    ):
        return _array(tree, name)
    return map_named(lambda path, leaf: leaf if leaf is None else _array(leaf, name + path), tree)


def _column(examples: Any, name: str, real_padding: float = 0.0) -> np.ndarray | Ragged:
    """Make one array of a value for each example. A list may hold sequences of any lengths."""
    if not isinstance(examples, list | tuple):
        return _array(examples, name)
    arrays = [_array(example, name) for example in examples]
    shapes = {array.shape for array in arrays}
    if len(shapes) <= 1:
        return np.array(arrays)
    if () in shapes or len({shape[1:] for shape in shapes}) > 1:
        raise InputError(f"{name} differ in shape, and not only in length; pad them to one shape")
    if not all(map(len, arrays)):
        raise InputError(f"{name}: example {[len(array) for array in arrays].index(0)} is empty")
    return Ragged(arrays, real_padding)


def _columns(inputs: Any, count: int, name: str) -> Any:
    """Make arrays of the inputs of `count` examples."""
    if isinstance(inputs, Mapping):
        return {key: _columns(value, count, f"{name}.{key}") for key, value in inputs.items()}
    if isinstance(inputs, list | tuple) and len(inputs) == count > 0:
        # An entry for each example, unless it is a tuple of arrays that each hold them all.
        holds_all = all(np.shape(entry)[:1] == (count,) for entry in inputs)
        if isinstance(inputs, list) or not holds_all:
            return _column(inputs, name)
    return _example(inputs, name)


def _part(inputs: Any, labels: np.ndarray | Ragged) -> Part:
    count = labels.shape[0] if labels.shape else 0
    arrays = [leaf for leaf in named_leaves(inputs).values() if leaf is not None]
    if not (count and arrays and all(array.shape[:1] == (count,) for array in arrays)):
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise InputError(f"inputs {shapes} and targets {labels.shape} must hold the same examples")
    lengths = [array.lengths for array in arrays if isinstance(array, Ragged)]
    for array in (*arrays, labels):
        if isinstance(array, Ragged) and not (lengths and (array.lengths == lengths[0]).all()):
            raise InputError(
                "examples may differ in length, but all sequences of one example must be as long"
            )
    if not isinstance(inputs, np.ndarray | Ragged):
        inputs = Tree(inputs, (count, sum(math.prod(array.shape[1:]) for array in arrays)))
    return Part(inputs, labels, lengths=lengths[0] if lengths else None)


def from_arrays(inputs: Any, targets: Any) -> Part:
    """Return the examples of `inputs`, an array or a pytree of arrays, and `targets`."""
    labels = _column(targets, "the targets", math.nan)
    count = labels.shape[0] if labels.shape else 0
    return _part(_columns(inputs, count, "the inputs"), labels)


def from_inputs(inputs: Any) -> Part:
    """Return examples without labels. A list has an entry for each, and a tuple holds arrays."""
    first = inputs
    while isinstance(first, Mapping | tuple) and len(first):
        first = next(iter(first.values() if isinstance(first, Mapping) else first))
    if not isinstance(first, list):
        first = next(iter(named_leaves(_example(first, "the inputs")).values()), None)
    count = len(first) if isinstance(first, list) or np.ndim(first) else 0
    if not count:
        raise InputError("the inputs hold no examples")
    return from_arrays(inputs, unlabelled(count))


@dataclass(frozen=True)
class _Items:
    """The (input, target) pairs of a map-style Dataset, which are fetched when they are read."""

    dataset: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.dataset),)

    def pair(self, index: int) -> tuple[Any, np.ndarray]:
        item = self.dataset[index]
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError(f"item {index} of the Dataset must be a pair, (input, target)")
        return _example(item[0], f"input {index}"), _array(item[1], f"target {index}")

    def __getitem__(self, rows: Any) -> Any:
        numbers = range(len(self.dataset))[rows] if isinstance(rows, slice) else rows
        pairs = [self.pair(int(number)) for number in numbers]
        if not _have_one_shape(pairs):
            raise InputError(
                "a few items of the Dataset differ in shape from the others; pass list(dataset)"
            )
        return _join_pairs(pairs)


def _have_one_shape(pairs: list[Any]) -> bool:
    shapes = [[np.shape(leaf) for leaf in named_leaves(pair).values()] for pair in pairs]
    return all(each == shapes[0] for each in shapes)


def _join_pairs(pairs: list[Any]) -> tuple[Any, Any]:
    leaves = [named_leaves(pair) for pair in pairs]
    if any(each.keys() != leaves[0].keys() for each in leaves):
        raise InputError("the examples differ in shape: their inputs do not have the same parts")

    def join(path: str, first: np.ndarray | None) -> Any:
        if first is None:
            return None
        column = [each[path] for each in leaves]
        if path == ".1":
            return _column(column, "the targets", math.nan)
        return _column(column, "the inputs")

    return map_named(join, pairs[0])


def _from_pairs(dataset: Any) -> Part:
    """Read pairs as they are needed; or all at once, if they differ in length."""
    count = len(dataset)
    if not count:
        raise InputError("the Dataset is empty")
    items = _Items(dataset)
    looked_at = count if isinstance(dataset, list | tuple) else min(count, 32)
    with seeded(0):
        rows = np.linspace(0, count - 1, looked_at).astype(int).tolist()
        if _have_one_shape([items.pair(row) for row in rows]):
            return Part(items, None)
        return _part(*_join_pairs([items.pair(row) for row in range(count)]))


def _pairs_in(batch: Any) -> list[Any]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise InputError("each batch of the DataLoader must be a pair, (inputs, targets)")
    part = from_arrays(*batch)
    return [select_rows(part.read([row]), 0) for row in range(len(part))]


@dataclass(frozen=True)
class _Collated:
    """A DataLoader's items, each collated as a batch of its own, which so needs no padding."""

    items: Any
    collate: Callable[[list[Any]], Any]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return _pairs_in(self.collate([self.items[index]]))[0]


def _pairs_of_loader(loader: DataLoader[Any]) -> Any:
    """Return a DataLoader's examples one by one, so that none is shuffled, padded or dropped."""
    items: Any = loader.dataset
    with seeded(0):
        if isinstance(items, IterableDataset):
            items = list(items)
        elif not isinstance(loader.sampler, DistributedSampler | WeightedRandomSampler):
            items = Subset(items, sorted(loader.sampler))
        if loader.batch_sampler is None:  # each item is a batch already
            return [pair for item in items for pair in _pairs_in(loader.collate_fn(item))]
    return items if loader.collate_fn is default_collate else _Collated(items, loader.collate_fn)


def from_memory(data: Any) -> DataSet:
    """Return the examples of (inputs, targets), a list of pairs, a Dataset or a DataLoader."""
    if isinstance(data, DataSet):
        return data
    name = type(data).__name__
    if isinstance(data, DataLoader):
        return DataSet(name, None, None, [_from_pairs(_pairs_of_loader(data))])
    if isinstance(data, tuple | list) and len(data) == 2:
        is_two_pairs = isinstance(data, list) and all(isinstance(item, tuple) for item in data)
        if not is_two_pairs:
            return DataSet("arrays", None, None, [from_arrays(*data)])
    is_map_style = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if not is_map_style or isinstance(data, Mapping | tuple | Tensor | np.ndarray):
        raise InputError(
            "data must be a path, the name of a data set, (inputs, targets), or a list, a "
            f"map-style Dataset or a DataLoader of such pairs, and not a {name}"
        )
    return DataSet(name, None, None, [_from_pairs(data)])


# Arrays on disk

_INPUT_NAMES = "puzzle|question|quiz|quizze|problem|sudoku|maze|grid|input|board|x"
_ANSWER_NAMES = "solution|answer|solved|label|target|output|y"


def is_input_name(name: str) -> bool:
    """Tell whether a column, a field or an array is named as inputs are."""
    return bool(re.fullmatch(f"({_INPUT_NAMES})s?", re.sub("[^a-z]", "", name.lower())))


def is_answer_name(name: str) -> bool:
    """Tell whether a column, a field or an array is named as answers are."""
    return bool(re.fullmatch(f"({_ANSWER_NAMES})s?", re.sub("[^a-z]", "", name.lower())))


class ArrayFile:
    """A numeric .npy file. It is mapped anew for each read, so its pages do not pile up."""

    def __init__(self, path: Path, axes: Sequence[int] = range(1, 9)) -> None:
        self.path = path
        if not path.is_file():
            raise InputError(f"{path}: no such file")
        document = Document.open(path)
        if document.kind != "npy":
            raise InputError(f"{path}: this is not a .npy file, but {document.description}")
        if b"|O" in document.start.partition(b"\n")[0]:
            raise InputError(f"{path}: holds pickled objects, which are never loaded; save numbers")
        try:
            array = np.load(path, mmap_mode="r")
        except Exception as error:  # a damaged header can raise nearly anything
            raise InputError(f"{path}: the array is damaged or incomplete ({error})") from error
        self.shape: tuple[int, ...] = array.shape
        self.dtype: np.dtype[Any] = array.dtype
        if array.dtype.kind not in "biuf":
            raise InputError(f"{path}: holds {array.dtype}, not numbers")
        if array.ndim not in axes:
            wanted = " or ".join(map(str, axes))
            raise InputError(f"{path}: has shape {array.shape}; expected {wanted} axes")
        if array.size == 0:
            raise InputError(f"{path}: is empty, with shape {array.shape}")

    def __getitem__(self, rows: Any) -> np.ndarray:
        return np.array(np.load(self.path, mmap_mode="r")[rows])


def check_values(
    rows: Rows, where: object, allowed: Callable[[np.ndarray], np.ndarray], expected: str
) -> None:
    """Refuse the first value that is not `allowed`, naming its place."""
    for first, chunk in chunks(rows):
        is_good = allowed(chunk)
        if not is_good.all():
            row, *place = np.argwhere(~is_good)[0].tolist()
            raise InputError(
                f"{where}: example {first + row} has {chunk[row, *place]} at {place}; "
                f"expected {expected}"
            )


def write_array(path: Path, rows: Rows, dtype: Any = None) -> None:
    """Write a .npy file a piece at a time, so that it may be larger than the memory."""
    dtype = np.dtype(dtype or rows[:1].dtype)
    header = {"descr": dtype.str, "fortran_order": False, "shape": tuple(map(int, rows.shape))}
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for _, chunk in chunks(rows):
            file.write(chunk.astype(dtype).tobytes())


def _pick_array(
    arrays: Mapping[str, np.ndarray], usual: Sequence[str], is_named: Callable[[str], bool]
) -> np.ndarray | None:
    """Return the array of a usual name, or else the only one that `is_named`.

    Among rivals, one number for each example, such as a rating, is neither a puzzle nor its answer.
    """
    names = [name for name in usual if name in arrays][:1] or list(filter(is_named, arrays))
    if len(names) > 1:
        names = [name for name in names if arrays[name].ndim > 1]
    return arrays[names[0]] if len(names) == 1 else None


def read_npz(document: "Document", request: "Request") -> DataSet:
    """Read `inputs` and `targets`. Arrays called inputs.NAME make a dict of inputs."""
    path = document.path
    try:
        with np.load(path) as file:
            arrays = dict(file)
    except Exception as error:  # a damaged archive can raise nearly anything
        raise InputError(f"{path}: cannot be read as a .npz of numbers ({error})") from error
    prefix = "inputs."
    several = {
        name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)
    }
    inputs: Any = several or _pick_array(arrays, ("inputs", "x", "arr_0"), is_input_name)
    targets = _pick_array(arrays, ("targets", "y", "arr_1"), is_answer_name)
    if inputs is None or (request.needs_labels and targets is None):
        wanted = "`inputs` and `targets`" if request.needs_labels else "`inputs`"
        raise InputError(f"{path}: needs {wanted}, and holds {', '.join(arrays) or 'nothing'}")
    with naming(path):
        part = from_arrays(inputs, targets) if request.needs_labels else from_inputs(inputs)
    return DataSet(document.name, None, None, [part])


def read_npy(document: "Document", request: "Request") -> DataSet:
    if request.needs_labels:
        raise InputError(
            f"{document.name}: is a NumPy array, and has no labels; name the folder that holds it "
            "and its labels, or save both in a .npz"
        )
    array = ArrayFile(document.path)
    return DataSet(document.name, None, None, [Part(array, unlabelled(array.shape[0]))])


# Files of any format

MAX_LINE = 65_536
HEAD_LINES = 1000  # that recognition looks at

# How a file begins; its kind, or None if it is never read; and its description in messages.
_BEGINNINGS: tuple[tuple[bytes, str | None, str], ...] = (
    (rb"\x93NUMPY", "npy", "a NumPy array"),
    (rb"PAR1", "parquet", "a Parquet file"),
    (rb"\x89PNG|\xff\xd8\xff|GIF8|II\*\0|MM\0\*|BM.{4}\0{4}|RIFF.{4}WEBP", "picture", "a picture"),
    (rb"PK\x03\x04", "zip", "a zip archive or a spreadsheet (.xlsx); unpack it, or save it as CSV"),
    (rb"\xd0\xcf\x11\xe0", None, "an Excel or Word file (.xls, .doc); save it as CSV or as text"),
    (rb"\x1f\x8b", None, "compressed with gzip; unpack it"),
    (rb"BZh", None, "compressed with bzip2; unpack it"),
    (rb"\xfd7zXZ", None, "compressed with xz; unpack it"),
    (rb"\x28\xb5\x2f\xfd", None, "compressed with zstd; unpack it"),
    (rb"7z\xbc\xaf", None, "a 7z archive; unpack it"),
    (rb"%PDF", None, "a PDF, which is not read"),
    (rb"\{\\rtf", None, "rich text (RTF); save it as plain text"),
    (rb"SQLite format", None, "an SQLite database; export it as CSV"),
    (rb"\x89HDF", None, "an HDF5 file; save its arrays as .npz"),
    (rb"ARROW1|\xff{4}", None, "an Arrow file; save it as Parquet or CSV"),
    (rb"version https://git-lfs", None, "a Git LFS pointer; run `git lfs pull`"),
    (rb"\x80[\x02-\x05]", None, "a pickle, which is never loaded"),
    (rb".{0,3}type \w+\s+height", None, "a map of MovingAI's, which has no start and no goal"),
)
_JSON = re.compile(r'\s*(\{|\[\s*([\["{]|(\d+|null)\s*[,\]]|$))')
_XML = re.compile(r"\s*<([?!]|\w+[\s>])")
_VALUE = re.compile(r"\S")
_PYARROW = ("pyarrow", "pyarrow.parquet")
_COMMENT = re.compile(r"\s*(#|//)")

Line = tuple[int, str]  # its number, and its text without the line ending
Record = tuple[str, Any]  # its place for messages, and its value


@dataclass(frozen=True)
class Document:
    """A file, a folder, or some bytes that stand for a file. It can be read many times."""

    name: str
    path: Path
    content: bytes | None = None  # where there is no file at `path`

    @classmethod
    def open(cls, path: Path) -> "Document":
        if path.is_file() or path.is_dir():
            return cls(str(path), path)
        return cls(str(path), path, path.read_bytes())  # a pipe can be read only once

    def binary(self) -> BinaryIO:
        return self.path.open("rb") if self.content is None else io.BytesIO(self.content)

    @functools.cached_property
    def start(self) -> bytes:
        with self.binary() as file:
            return file.read(256)

    @functools.cached_property
    def _container(self) -> tuple[str | None, str]:
        if self.content is None and self.path.is_dir():
            return "folder", "a folder"
        for mark, kind, description in _BEGINNINGS:
            if re.match(mark, self.start, re.DOTALL):
                return (kind == "zip" and self._zipped()) or (kind, description)
        content = (line for _, line in self.head if line.strip() and not _COMMENT.match(line))
        first = next(content, "")
        if _XML.match(first):
            return "xml", "XML or HTML"
        if _JSON.match(first) and self._is_json():
            return "json", "JSON"
        return "text", "text"

    def _zipped(self) -> tuple[str, str] | None:
        """Tell NumPy's and torch's files from other zip archives, by the first name within."""
        name = self.start[30 : 30 + int.from_bytes(self.start[26:28], "little")]
        if name.endswith(b".npy"):
            return "npz", "a .npz of NumPy arrays"
        if name.endswith(b"/data.pkl"):
            return "torch", "a file of torch.save"
        return None

    def _is_json(self) -> bool:
        """Tell JSON, sound or damaged, from lists as Python and NumPy print them."""
        if any(mark in line for _, line in self.head for mark in '{"'):
            return True
        try:
            list(self._json_values())
        except InputError:
            return False
        return True

    @property
    def kind(self) -> str | None:
        """One of folder, npy, npz, torch, zip, parquet, picture, xml, json and text; or None."""
        return self._container[0]

    @property
    def description(self) -> str:
        return self._container[1]

    def _decoded(self) -> io.TextIOWrapper:
        # Puzzles are ASCII, so a title or a comment in another code page can do no harm.
        return io.TextIOWrapper(self.binary(), json.detect_encoding(self.start), errors="replace")

    def text(self) -> str:
        """Return the text as it is written, with \\n for every line ending."""
        with self._decoded() as file:
            return file.read()

    def lines(self, longest: int | None = MAX_LINE) -> Iterator[Line]:
        """Yield the lines in their plainest characters, without the fences of Markdown."""
        with self._decoded() as file:
            for number, line in enumerate(file, 1):
                line = line.rstrip("\n\x1a")
                if longest and len(line) > longest:
                    raise InputError(
                        f"{self.name}, line {number}: is longer than {longest:,} characters"
                    )
                if "\0" in line:
                    raise InputError(f"{self.name}, line {number}: this is not a text file")
                if not line.isascii():
                    line = unicodedata.normalize("NFKC", line).replace("\ufeff", "")
                yield number, "" if line.startswith("```") else line

    @functools.cached_property
    def head(self) -> list[Line]:
        return list(itertools.islice(self.lines(longest=None), HEAD_LINES))

    def table_lines(self) -> Iterator[Line]:
        """Yield the lines, joining those that a quoted CSV field runs across."""
        lines = self.lines()
        for number, line in lines:
            while '"' in line and _OPEN_QUOTE.fullmatch(line):
                _, more = next(lines, (0, None))
                if more is None or len(line) > MAX_LINE:
                    raise InputError(f"{self.name}, line {number}: a quote is never closed")
                line += "\n" + more
            yield number, line

    def records(self) -> Iterator[Record]:
        """Yield each value of JSON or JSON Lines, or each row of a Parquet file as a dict."""
        return self._parquet_rows() if self.kind == "parquet" else self._json_values()

    @functools.cached_property
    def first_record(self) -> Any:
        """None unless this is JSON or Parquet."""
        if self.kind not in ("json", "parquet"):
            return None
        return next(self.records(), ("", None))[1]

    def _json_values(self) -> Iterator[Record]:
        lines = ("" if _COMMENT.match(line) else line for _, line in self.lines(longest=None))
        text = "\n".join(lines)
        decoder = json.JSONDecoder()
        number = 1  # of the line on which a value starts
        start = end = 0
        while found := _VALUE.search(text, end):
            number += text.count("\n", start, found.start())
            start = found.start()
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                where = f"{self.name}, line {error.lineno}"
                raise InputError(f"{where}: this is not valid JSON ({error.msg})") from error
            except ValueError as error:  # a number of thousands of digits
                raise InputError(f"{self.name}: this JSON cannot be read ({error})") from error
            yield f"{self.name}, line {number}, JSON", value

    def _parquet_rows(self) -> Iterator[Record]:
        try:
            import pyarrow.parquet
        except Exception as error:  # one that was built for another NumPy raises nearly anything
            cure = f"mend pyarrow, which is installed and cannot be imported ({error})"
            if isinstance(error, ModuleNotFoundError) and error.name in _PYARROW:
                cure = "pip install pyarrow"
            raise InputError(f"{self.name}: is a Parquet file; to read it, {cure}") from error
        try:
            with self.binary() as file:
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(4096)
                rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
                for number, row in enumerate(rows, 1):
                    yield f"{self.name}, row {number}", row
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"{self.name}: this Parquet file cannot be read ({error})") from error


# A row of a table that ends within a quoted field.
_OPEN_QUOTE = re.compile(r'(?!#|//)(?:[^"]*+"[^"]*+")*+(?:[^"]*[,;\t])? *"[^"]*')


def split_fields(line: str) -> tuple[list[str], str]:
    """Cut a row of a table into its fields. Return them, and the delimiter that was found."""
    unquoted = re.sub(r'"[^"]*"', "", line)
    unquoted = re.sub(r"(?<=\d),(?=\d+E\+)", "", unquoted)  # a decimal comma, as in 4,3E+78
    delimiter = max("\t;,", key=unquoted.count)
    if delimiter not in unquoted:
        delimiter = ":" if ":" in unquoted else ","
    line = re.sub(f'(^|{delimiter}) +"', r'\1"', line)
    try:
        return next(csv.reader([line], delimiter=delimiter), []) or [""], delimiter
    except csv.Error as error:
        raise InputError(f"its quotes do not pair up ({error})") from error


@dataclass(frozen=True)
class Request:
    """What a reader is asked for."""

    split: str = "test"
    limit: int | None = None  # of examples of each size; in "train", of puzzles with their variants
    needs_labels: bool = True
    samples: bool = False  # whether the limit takes a seeded sample, and not the first

    @property
    def enough(self) -> int | None:
        """How many examples a reader may stop after. A sample is drawn from all of them."""
        return None if self.samples else self.limit

    def first_of(self, part: Part) -> Part:
        """Keep enough examples of a part, or in "train" enough groups."""
        if self.split != "train" or self.enough is None or part.groups is None:
            return part.first(self.enough)
        return part.select_groups(np.arange(min(self.enough, len(part.groups) - 1)))

    def capped(self, data: DataSet) -> DataSet:
        """Apply the limit to what a reader returned."""
        return data.with_parts(*map(self.first_of, data.parts)).sampled(self.limit)
