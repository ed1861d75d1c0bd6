"""From what a user names as data to one split of it, in the encoding that a model takes.

A source is a built-in name, a file, a folder, an address on the Hub, or examples in memory.
`formats.py` recognises and reads files; this module finds them, and fits the result to the model.
"""

import bisect
import dataclasses
import inspect
import itertools
import math
import os
import re
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from imr_fast import tasks
from imr_fast.core.model import ModelInfo, info_of, provenance_of
from imr_fast.core.task import Task
from imr_fast.data.dataset import MAX_COUNT, SPLITS, DataSet, Form
from imr_fast.data.readers import Document, Request, from_inputs, from_memory
from imr_fast.errors import InputError, check_count, naming
from imr_fast.files import download, path_of
from imr_fast.tasks import arc, formats, prefix_sums, tokens
from imr_fast.tasks.builtin import Classes, RuledTask
from imr_fast.tasks.mazes import io as maze_io
from imr_fast.tasks.mazes import task as mazes
from imr_fast.tasks.sudoku import io as sudoku_io
from imr_fast.tasks.sudoku.task import (
    BOXES,
    NanoTrmSudoku,
    Sudoku,
    SudokuForm,
    in_tokens,
    sudoku_set,
)
from imr_fast.tasks.text import Text, read_text

Source = str | os.PathLike[str]

DEFAULT_COUNT = 1000
MAX_CELLS = 10**9  # generated at a time
SUDOKU_EXTREME = "hf://datasets/sapientinc/sudoku-extreme"

# Built-in names

_GENERATORS: dict[str, Callable[..., DataSet]] = {
    "sudoku": sudoku_set,
    "maze-unique": mazes.maze_unique_set,
    "dt-mazes": mazes.dt_maze_set,
    "prefix-sums": prefix_sums.prefix_sums_set,
}
_FIXED_SPLITS = {"ood-mazes": ("test",), "sudoku-extreme": ("train", "test")}
NAMES = ("ood-mazes", *_GENERATORS, "sudoku-extreme")


def as_name(source: Source) -> tuple[str, str] | None:
    """Return a built-in name and its options, or None for any other source."""
    name, _, options = str(source).partition(":")
    return (name, options) if isinstance(source, str) and name in NAMES else None


def is_generated(source: Any) -> bool:
    """Tell whether a source makes as many examples as it is asked for."""
    named = as_name(source) if isinstance(source, str) else None
    return named is not None and named[0] in _GENERATORS


def check_unambiguous(source: Source) -> None:
    """Refuse a typed name that is also a path to data. A folder of code is no rival."""
    if source in NAMES and Path(source).exists() and files_of(Path(source)):
        raise InputError(
            f"{source}: is both a built-in data set and a path here; write ./{source} for the "
            f"path, or {source}: for the built-in one"
        )


def _whole_number(text: str) -> int:
    text = {"true": "1", "false": "0"}.get(text.strip().lower(), text)
    try:
        return int(text)
    except ValueError:
        raise InputError(f"{text!r} is not a whole number") from None


def _generate(name: str, options: str, request: Request) -> DataSet:
    generator = _GENERATORS[name]
    _, *parameters = inspect.signature(generator).parameters.values()
    values = {parameter.name: parameter.default for parameter in parameters}
    values["count"] = request.limit or DEFAULT_COUNT
    for option in filter(None, options.split(",")):
        key, _, value = option.partition("=")
        key = key.strip().replace("-", "_")
        if key not in values:
            raise InputError(f"has no option {key!r}; it takes {'=, '.join(values)}=")
        values[key] = _whole_number(value)
    count = values["count"] = min(values["count"], request.limit or values["count"])
    check_count("the number of puzzles to generate (--limit, or count=)", count, 1, MAX_COUNT)
    cells = values["bits"] if "bits" in values else values["size"] ** 2
    if count * cells > MAX_CELLS:
        raise InputError(f"{count:,} puzzles of {cells:,} cells have more than {MAX_CELLS:,} cells")
    return generator(request.split, **values)


def _named(name: str, options: str, request: Request) -> DataSet:
    if name == "sudoku-extreme":
        document = Document.open(download(f"{SUDOKU_EXTREME}/{request.split}.csv"))
        return formats.read(formats.recognise(document), [document], request)
    if name == "ood-mazes":
        sizes = map(_whole_number, options.split(",")) if options else mazes.OOD_SIZES
        return mazes.ood_mazes(list(dict.fromkeys(sizes)), request.enough)
    if name == "prefix-sums" and options and "=" not in options:
        lengths = dict.fromkeys(map(_whole_number, options.split(",")))
        sets = [_generate(name, f"bits={bits}", request) for bits in lengths]
        return sets[0].with_parts(*(data.parts[0] for data in sets))
    return _generate(name, options, request)


# The splits in a folder, under the names that people and the Hub give them

_SPLIT_NAMES = {
    "train": ("train",),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test",),
}
_SUFFIXES = (".csv", ".npz", ".parquet", ".jsonl", ".json", ".tsv", ".txt")
_SHARD = re.compile(r"-\d{5}-of-\d{5}.*")


def place_of(source: Source) -> Path:
    """Return the file or folder that a source names, which is downloaded if it is on the Hub."""
    if str(source).startswith("hf://"):
        return download(str(source), folders=True)
    if not _exists(source):
        raise InputError(f"{source}: is neither a file, a folder nor one of {', '.join(NAMES)}")
    return path_of(source)


def _exists(source: Source) -> bool:
    return os.path.exists(path_of(source))  # noqa: PTH110 (Path raises for a long name)


def _is_array_folder(path: Path) -> bool:
    folder = Document(str(path), path)
    return tokens.is_token_folder(folder) or maze_io.is_image_folder(folder)


def _split_in(root: Path, split: str) -> list[Path]:
    """Return a split's file or folder. Several are shards, sizes of images, or rivals."""
    plain = [path for suffix in _SUFFIXES[:2] if (path := root / f"{split}{suffix}").is_file()]
    plain += filter(_is_array_folder, (root / name for name in _SPLIT_NAMES[split]))
    found = plain[:1] or maze_io.image_folders(root, split)
    # Beside upstream's arrays, a test_log.txt is no data.
    is_upstream = any(root.glob("*/dataset.json")) or any(root.glob("maze_data_*"))
    if found or is_upstream or _is_array_folder(root):
        return found
    pattern = re.compile(rf"({'|'.join(_SPLIT_NAMES[split])})([-_.].*)?", re.IGNORECASE)
    return sorted(
        path
        for path in (*root.glob("*"), *root.glob("data/*"))
        if path.suffix.lower() in _SUFFIXES and pattern.fullmatch(path.stem) and path.is_file()
    )


def _is_arc(document: Document) -> bool:
    return arc.is_arc(document) and formats.claims_of(document) == [formats.ARC_JSON]


def _splits(document: Document) -> dict[str, list[Path]]:
    """Return the paths that hold each split. ARC's JSON holds both of its own."""
    if _is_arc(document):
        return {"train": [document.path], "test": [document.path]}
    found = {split: _split_in(document.path, split) for split in SPLITS}
    return {split: paths for split, paths in found.items() if paths}


def splits_of(source: Source) -> tuple[str, ...]:
    """Return the splits that a source has. A file, or one split's folder, has none of its own."""
    if named := as_name(source):
        return _FIXED_SPLITS.get(named[0], SPLITS)
    path = place_of(source)
    return tuple(_splits(Document.open(path))) if path.is_file() or path.is_dir() else ()


def files_of(root: Path) -> list[Path]:
    """Return all that reading a file or a folder could open."""
    if not root.is_dir():
        return [root, *filter(None, [arc.solutions_file(root)])]
    folder = Document.open(root)
    found = [path for split in SPLITS for path in _split_in(root, split)]
    found += [path for file in arc.task_files(folder) for path in files_of(file.path)]
    patterns = ["inputs.npy", "solutions.npy", "*__*.npy", "*_data.pth", "*_targets.pth"]
    patterns += ["dataset.json", "identifiers.json", "test_puzzles.json"]
    return found + [
        path for each in (root, *found) for name in patterns for path in each.glob(name)
    ]


def _check_split(source: Source, split: str, splits: Collection[str]) -> None:
    if splits and split not in splits:
        raise InputError(f"{source}: has no {split} split, only {' and '.join(splits)}")


def _documents(source: Source, split: str) -> list[Document]:
    """Return what holds one split of a path: one file or folder, or the shards of one set."""
    document = Document.open(place_of(source))
    splits = _splits(document)
    _check_split(source, split, splits)
    paths = splits.get(split, [document.path])
    if paths == [document.path]:
        return [document]
    if len({(_SHARD.sub("", path.stem), path.suffix) for path in paths if path.is_file()}) > 1:
        raise InputError(
            f"{source}: has several {split} files ({', '.join(path.name for path in paths)}); "
            "name the one to read"
        )
    return list(map(Document.open, paths))


# Fitting data to a model

_SUBJECTS = {
    Sudoku.name: formats.SUDOKU,
    NanoTrmSudoku.name: formats.SUDOKU,
    mazes.MazeTokens.name: formats.MAZES,
    mazes.MazeImages.name: formats.MAZES,
    prefix_sums.PrefixSums.name: formats.PREFIX_SUMS,
}


class _Signal(NamedTuple):
    """What Deep Thinking takes."""

    subject: str
    channels: int
    largest: float
    description: str


_INPUTS = {  # by their number of axes
    2: _Signal(formats.PREFIX_SUMS, 1, 0.5, "bits of shape (1, length), as −0.5 or 0.5"),
    3: _Signal(formats.MAZES, 3, 1.0, "images of shape (3, height, width), from 0 to 1"),
}


@dataclass(frozen=True)
class _Consumer:
    """What is known of the model that the data is for."""

    info: ModelInfo
    task: str | None  # the one that was asked for, or else the model's own
    is_new: bool  # whether a built-in model is still to be made for the data

    @classmethod
    def of(cls, model: Any, task: Task | None) -> "_Consumer":
        info = info_of(model)
        name = tasks.name_of(task) if task else provenance_of(model).task or info.task
        return cls(info, name, is_new=model is None)

    @property
    def subject(self) -> str | None:
        """What the model is for, by its task, or else by the inputs that it takes."""
        info = self.info
        if self.task in _SUBJECTS:
            return _SUBJECTS[self.task]
        if info.input_axes in _INPUTS:
            return _INPUTS[info.input_axes].subject
        if info.vocab_size == arc.TOKENS and info.takes_puzzle_identifiers:
            return formats.ARC
        if self.task is None and info.vocab_size == mazes.TOKENS and info.cells != 16:
            return formats.MAZES
        if self.task is None and info.vocab_size in [side + 2 for side in BOXES]:
            return formats.SUDOKU
        return None

    def takes(self, data: DataSet, shape: tuple[int, ...]) -> bool:
        """Tell whether the model can run on inputs of this shape, and is for their task."""
        info = self.info
        subjects = {_SUBJECTS.get(self.task or ""), _SUBJECTS.get(data.task or "")} - {None}
        return (
            len(subjects) < 2
            and info.input_axes in (None, len(shape))
            and (info.input_axes not in _INPUTS or shape[0] == _INPUTS[info.input_axes].channels)
            and (info.cells is None or shape == (info.cells,))
            and (info.vocab_size is None or data.classes in (None, info.vocab_size))
        )

    def refusal(self, name: str, seen: str) -> InputError:
        """Return the error for data that is for another model. `seen` names its format."""
        info = self.info
        facts = [f"is for {self.subject}"] if self.subject else []
        if info.vocab_size:
            cells = f" and {info.cells} cells" if info.cells else ""
            facts.append(f"takes {info.vocab_size} tokens{cells}")
        if info.input_axes in _INPUTS:
            facts.append(f"takes {_INPUTS[info.input_axes].description}")
        cause = " and ".join(facts) or "takes other inputs"
        return InputError(f"{name}: is {seen}, which this model does not solve; it {cause}")


def _read_format(
    found: formats.Format, documents: list[Document], request: Request, consumer: _Consumer
) -> DataSet:
    try:
        return formats.read(found, documents, request)
    except InputError as error:
        # Whatever else is wrong with a file for another task, that is the first thing to know.
        if consumer.subject is None or found.subject in (formats.ANY, consumer.subject):
            raise
        raise consumer.refusal(documents[0].name, found.title) from error


def _sudoku_task(data: DataSet, consumer: _Consumer) -> Sudoku | None:
    """Return the tokens that this data is to have if it is Sudoku, or None to leave it as it is."""
    vocab_size = consumer.info.vocab_size
    is_in_its_tokens = vocab_size is not None and vocab_size == data.classes
    if is_in_its_tokens or data.task not in (None, Sudoku.name):
        return None
    side = math.isqrt(math.prod(data.parts[0].inputs.shape[1:]))
    has_extra_token = vocab_size == side + 3 and consumer.task is None and consumer.subject is None
    if consumer.task == NanoTrmSudoku.name or has_extra_token:
        return NanoTrmSudoku()
    if data.task == Sudoku.name:
        return None
    is_undecided = consumer.is_new and consumer.task is None
    # Without a sign that it is for Sudoku, a user's own model takes digits as they are.
    is_wanted = data.classes is not None or is_undecided or consumer.subject is not None
    return Sudoku() if is_wanted else None


def _with_range_checked(data: DataSet, consumer: _Consumer) -> DataSet:
    """Note values that Deep Thinking does not usually get. Only its trainer knows if they fit."""
    signal = _INPUTS.get(consumer.info.input_axes or 0)
    part = data.parts[0]
    if signal is None or consumer.task == Classes.name or not part.is_one_array:
        return data
    largest = abs(part.inputs[:1]).max()
    if largest <= signal.largest:
        return data
    return data.assuming(
        f"{data.name}: has values up to {largest:g}, which the model gets as they are. A model for "
        f"{signal.subject} usually takes {signal.description}."
    )


def _for_model(data: DataSet, consumer: _Consumer, *, has_labels: bool) -> DataSet:
    """Encode the data as the model takes it, or refuse it by the name of its format."""
    if maze_io.is_unfinished(data):
        takes_images = consumer.task in (mazes.MazeImages.name, mazes.Pixels.name)
        if takes_images or consumer.info.input_axes == 3:
            data = maze_io.as_images(data, has_labels=has_labels)
        else:
            data = maze_io.as_squares(data, consumer.info.cells, has_labels=has_labels)
    elif task := _sudoku_task(data, consumer):
        puzzles = in_tokens(data, task, has_labels=has_labels)
        if puzzles is None and consumer.subject == formats.SUDOKU:
            data = data.assuming(
                f"{data.name}: breaks the rules of Sudoku, both as digits and as tokens. The model "
                "gets its values as tokens: 1 for a blank, and d + 1 for digit d."
            )
        data = puzzles or data
    for part in data.parts:
        if not part.is_one_array:
            continue
        shape = tuple(part.inputs.shape[1:])
        if consumer.task == Sudoku.name and data.task is None and data.classes is None:
            sudoku_io.refuse_larger(math.prod(shape), data.name)
        if data.format and not consumer.takes(data, shape):
            seen = f"inputs of shape {shape}"
            if len(shape) == 1:
                seen = f"{data.classes} tokens and " * bool(data.classes) + f"{shape[0]} cells"
            raise consumer.refusal(data.name, f"{data.format}, with {seen}")
    return _with_range_checked(data, consumer)


def _read_path(source: Source, request: Request, model: Any, consumer: _Consumer) -> DataSet:
    documents = _documents(source, request.split)
    if consumer.task != Text.name:
        found = formats.recognise(documents[0], consumer.subject)
        return _read_format(found, documents, request, consumer)
    if len(documents) > 1 or documents[0].kind == "folder":
        raise InputError(f"{source}: text is read from one file; name it")
    return read_text(documents[0].path, model)


def _read(source: Any, request: Request, model: Any, consumer: _Consumer) -> DataSet:
    """Read one split of any source, as it is stored."""
    if request.limit is not None:
        check_count("limit", request.limit, 1)
    if not isinstance(source, str | os.PathLike):
        return read_text(source, model) if consumer.task == Text.name else from_memory(source)
    split = next((s for s in SPLITS if request.split in _SPLIT_NAMES[s]), request.split)
    request = dataclasses.replace(request, split=split)
    if named := as_name(source):
        _check_split(source, split, splits_of(source))
        with naming(source):
            data = _named(*named, request)
    else:
        data = _read_path(source, request, model, consumer)
    return dataclasses.replace(data, name=str(source))


def load_data(
    source: Any,
    split: str,
    limit: int | None = None,
    *,
    model: Any = None,
    task: Task | None = None,
    sample: bool = False,
) -> DataSet:
    """Return one split of a source, with its labels, as a model takes it.

    Args:
        source: A name, a path, or anything that `from_memory` takes.
        split: "train", "validation" or "test". A source without splits is read whole.
        limit: The most examples of each size. In "train", a puzzle's augmentations count as one.
        model: The model that the data is for, or None for a built-in one that is still to be made.
        task: The task that the user asked for, if any.
        sample: Take a seeded sample of `limit` puzzles, and not the first ones.

    Raises:
        InputError: The source is damaged, in no known format, or for another kind of model.
    """
    request = Request(split, limit, samples=sample)
    consumer = _Consumer.of(model, task)
    data = request.capped(_read(source, request, model, consumer))
    return _for_model(data, consumer, has_labels=True)


# Inputs without labels, for predict and solve


class Inputs:
    """Examples whose labels mean nothing, and the way from a prediction back to the user's form."""

    def __init__(self, data: DataSet) -> None:
        self.data = data
        self.task: Task | None = tasks.TASKS[data.task]() if data.task else None
        self._firsts = list(itertools.accumulate(map(len, data.parts), initial=0))

    def _example(self, number: int) -> tuple[Form, np.ndarray]:
        place = bisect.bisect_right(self._firsts, number) - 1
        part = self.data.parts[place]
        if type(part.form) is Form:  # which needs no input, so none is read
            return part.form, np.empty(0)
        return part.form, part.inputs[[number - self._firsts[place]]][0]

    def answer(self, number: int, prediction: np.ndarray) -> np.ndarray:
        """Return an example's answer in the values and the shape that it was given in."""
        form, x = self._example(number)
        return form.answer(x, prediction)

    def text(self, number: int, prediction: np.ndarray) -> str | None:
        """Return an example's answer as text, or None unless it came from a file of puzzles."""
        form, x = self._example(number)
        return form.text(x, prediction)


def read_inputs(
    source: Any, model: Any, split: str = "test", limit: int | None = None, task: Task | None = None
) -> Inputs:
    """Return the inputs of a source, which need not have labels. The arguments are `load_data`'s.

    In memory, `source` is the inputs alone: an array, a list, or a pytree of arrays.
    """
    request = Request(split, limit, needs_labels=False)
    consumer = _Consumer.of(model, task)
    if not isinstance(source, str | os.PathLike):
        source = DataSet("the inputs", None, None, [from_inputs(source)])
    elif as_name(source):  # which always has its labels
        request = Request(split, limit)
    data = _read(source, request, model, consumer)
    return Inputs(_for_model(data, consumer, has_labels=request.needs_labels).first(limit))


@dataclass(frozen=True)
class Puzzle:
    """One Sudoku or maze for `solve`."""

    x: np.ndarray
    form: Any

    def model_input(self) -> np.ndarray:
        return self.x.astype(np.int64 if self.x.ndim == 1 else np.float32)

    def text(self, prediction: np.ndarray | None = None) -> str:
        return self.form.text(self.x, prediction)

    def drawing(self, prediction: np.ndarray) -> str:
        return self.form.drawing(self.x, prediction)


class MazePuzzle(Puzzle):
    def drawing(self, prediction: np.ndarray) -> str:
        return self.text(prediction)

    def png(self, prediction: np.ndarray) -> bytes:
        return self.form.png(self.x, prediction)


def _typed_document(source: str) -> Document:
    """Return a file, standard input, or the argument itself."""
    if source == "-":
        return Document("standard input", Path("-"), sys.stdin.buffer.read())
    if source.startswith("hf://") or _exists(source):
        return Document.open(place_of(source))
    is_mostly_cells = len(re.findall(r"[0-9._]", source)) > 0.4 * max(len(source), 30)
    if "\n" in source or "\\n" in source or is_mostly_cells:
        text = source.replace("\\n", "\n")
        return Document("the argument", Path("-"), text.encode(errors="replace"))
    raise InputError(f"{source}: no such file")


def puzzles_for(source: str, model: Any) -> tuple[RuledTask, list[Puzzle]]:
    """Return the Sudoku puzzles or the mazes in a file, in "-" or in a string, and their task."""
    consumer = _Consumer.of(model, None)
    document = _typed_document(source)
    found = formats.recognise(document, consumer.subject)
    if found is formats.NPY and consumer.subject == formats.MAZES:
        found = formats.MAZE_ARRAY
    data = _read_format(found, [document], Request(needs_labels=False), consumer)
    data = _for_model(data, consumer, has_labels=False)
    task = tasks.TASKS[data.task or "classes"]()
    if isinstance(task, Sudoku):
        form = SudokuForm(task.blank)
        return task, [Puzzle(x, form) for x in data.parts[0].inputs[:]]
    if isinstance(task, RuledTask) and isinstance(data.parts[0].form, maze_io.MazeForm):
        return task, [MazePuzzle(x, part.form) for part in data.parts for x in part.inputs[:]]
    raise InputError(
        f"{document.name}: is {found.title}, in which `solve` finds no Sudoku and no maze to check "
        "by the rules; `predict` writes answers for any inputs"
    )


# Writing


def export(
    source: str,
    out: Path,
    limit: int | None = None,
    *,
    augmentations: int | None = None,
    seed: int = 0,
) -> dict[str, DataSet]:
    """Write every split of a source in upstream's layout, and return them.

    `augmentations` and `seed` are for ARC's JSON, whose `limit` counts tasks.
    """
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: exists and is not an empty folder")
    if limit is not None:
        check_count("limit", limit, 1)
    document = None if as_name(source) else Document.open(place_of(source))
    if document and _is_arc(document):
        collection = arc.Collection.read(document).first(limit)
        count = arc.AUGMENTATIONS if augmentations is None else augmentations
        splits = {split: collection.split(split, count, seed) for split in ("train", "test")}
        collection.write_questions(out)
    else:
        splits = {split: load_data(source, split, limit) for split in splits_of(source) or ["test"]}
        if augmentations is not None:
            raise InputError(f"{source}: is not ARC's JSON, which alone takes --augmentations")
    for data in splits.values():
        if data.classes is None:
            raise InputError(f"{source}: upstream has no layout for these arrays")
        if len(data.parts[0].inputs.shape) == 3:
            raise InputError(f"{source}: only grids and images can be exported")
    for split, data in splits.items():
        is_images = len(data.parts[0].inputs.shape) == 4
        (maze_io.write_images if is_images else tokens.write_tokens)(data, out, split)
    return splits
