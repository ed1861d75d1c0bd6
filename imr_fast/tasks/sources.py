"""From a SOURCE, which is a path or a name, to one split of its data."""

import contextlib
import dataclasses
import inspect
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from imr_fast.data.archives import read_npz
from imr_fast.data.dataset import DataSet
from imr_fast.data.splitting import MAX_COUNT, SPLITS
from imr_fast.errors import InputError, check_count, naming
from imr_fast.files import download, path_of
from imr_fast.tasks import folders
from imr_fast.tasks.mazes import folders as images
from imr_fast.tasks.mazes import generator as mazes
from imr_fast.tasks.prefix_sums import prefix_sums_set
from imr_fast.tasks.sudoku import files as sudoku_files
from imr_fast.tasks.sudoku.generator import sudoku_set
from imr_fast.tasks.sudoku.shifted import in_our_tokens
from imr_fast.tasks.tokens import folders as tokens
from imr_fast.tasks.tokens.writing import write_tokens

T = TypeVar("T")
DEFAULT_COUNT = 1000
MAX_CELLS = 10**9  # generated at a time
_GENERATORS: dict[str, Callable[..., DataSet]] = {
    "sudoku": sudoku_set,
    "maze-unique": mazes.maze_unique_set,
    "dt-mazes": mazes.dt_maze_set,
    "prefix-sums": prefix_sums_set,
}
NAMES = ("ood-mazes", *_GENERATORS, "sudoku-extreme")


def _whole_number(text: str) -> int:
    text = {"true": "1", "false": "0"}.get(text.strip().lower(), text)
    try:
        return int(text)
    except ValueError:
        raise InputError(f"{text!r} is not a whole number") from None


def _generate(name: str, options: str, split: str, limit: int | None) -> DataSet:
    generator = _GENERATORS[name]
    known = list(inspect.signature(generator).parameters)[1:]
    values = {}
    for option in filter(None, options.split(",")):
        key, _, value = option.partition("=")
        if (key := key.strip().replace("-", "_")) not in known:
            raise InputError(f"has no option {key!r}; it takes {', '.join(f'{k}=' for k in known)}")
        values[key] = _whole_number(value)
    count = values.pop("count", limit or DEFAULT_COUNT)
    count = min(count, limit or count)
    check_count("the number of puzzles to generate (--limit, or count=)", count, 1, MAX_COUNT)
    size = values.get(known[1], inspect.signature(generator).parameters[known[1]].default)
    if count * size ** (1 if known[1] == "bits" else 2) > MAX_CELLS:
        raise InputError(f"{count:,} puzzles of size {size} have more than {MAX_CELLS:,} cells")
    return generator(split, count, **values)


def _named(name: str, options: str, split: str, limit: int | None) -> DataSet:
    if name == "ood-mazes":
        sizes = map(_whole_number, options.split(",")) if options else mazes.OOD_SIZES
        return mazes.ood_mazes(list(dict.fromkeys(sizes)), limit)
    if name == "prefix-sums" and options and "=" not in options:
        lengths = dict.fromkeys(map(_whole_number, options.split(",")))
        sets = [_generate(name, f"bits={bits}", split, limit) for bits in lengths]
        return sets[0].with_parts(*(data.parts[0] for data in sets))
    if name == "sudoku-extreme":
        path = download(f"{sudoku_files.SUDOKU_EXTREME}/{split}.csv")
        return _sudoku_files([path], split, limit)
    return _generate(name, options, split, limit)


def _sudoku_files(paths: list[Path], split: str, limit: int | None) -> DataSet:
    # A training file, such as Sudoku-Extreme's, is a pool to sample from.
    if split == "train" and limit:
        return sudoku_files.sample_files(paths, limit)
    return sudoku_files.read_files(paths, limit)


def _npz_file(path: Path, limit: int | None) -> DataSet:
    return DataSet(str(path), None, None, [read_npz(path).first(limit)])


class AsStored(str):
    """A source to be read as release 1 did: by its splits' exact names, and token by token."""


def _is_folder(source: str | os.PathLike[str]) -> bool:
    return os.path.isdir(path_of(source))  # noqa: PTH112 (Path raises for a long name)


def first_that_fits(source: Any, use: Callable[[Any], T]) -> T:
    """use(source). A model or a run from before may fit a folder only as it is stored."""
    try:
        return use(source)
    except InputError as error:
        if isinstance(source, str | os.PathLike) and not as_name(source) and _is_folder(source):
            with contextlib.suppress(InputError):
                found = use(AsStored(source))
                warnings.warn(
                    f"{source}: is read as it is stored, since otherwise {error}", stacklevel=2
                )
                return found
        raise


def as_name(source: str | os.PathLike[str]) -> tuple[str, str] | None:
    """A name and its options."""
    name, _, options = str(source).partition(":")
    return (name, options) if isinstance(source, str) and name in NAMES else None


def check_unambiguous(source: str | os.PathLike[str]) -> None:
    """For what a user typed. A folder with no data in it, such as one of code, is no rival."""
    if source in NAMES and (
        (path := Path(source)).is_file() or (path.is_dir() and folders.files_of(path))
    ):
        raise InputError(
            f"{source}: is both a built-in data set and a path here; write ./{source} for the "
            f"path, or {source}: for the built-in one"
        )


def place_of(source: str | os.PathLike[str]) -> Path:
    if str(source).startswith("hf://"):
        return download(str(source), folders=True)
    if not os.path.exists(path := path_of(source)):  # noqa: PTH110 (Path raises for a long name)
        raise InputError(f"{source}: is neither a file, a folder nor one of {', '.join(NAMES)}")
    return path


def splits_of(source: str | os.PathLike[str]) -> tuple[str, ...]:
    """The splits that a source has. A file, or one split's folder, has none of its own."""
    if named := as_name(source):
        fixed = {"ood-mazes": ("test",), "sudoku-extreme": ("train", "test")}
        return fixed.get(named[0], SPLITS)
    root, exact = place_of(source), isinstance(source, AsStored)
    is_one = root.is_file() or any(
        (root / name).exists() for name in ("dataset.json", "inputs.npy")
    )
    return tuple(
        s for s in SPLITS if not root.is_file() and folders.candidates(root, s, exact or is_one)
    )


def _read(paths: list[Path], split: str, limit: int | None, as_stored: bool) -> DataSet:
    path = paths[0]
    if path.is_file() and path.suffix.lower() == ".npy":
        raise InputError(f"{path}: has no labels; name the folder that holds it and its labels")
    if path.is_file():
        if path.suffix.lower() != ".npz":
            return _sudoku_files(paths, split, limit)
        if len(paths) > 1:
            raise InputError(f"{path}: is one of several .npz files; join them, or name one")
        return _npz_file(path, limit)
    if (path / "dataset.json").exists() or (path / "all__inputs.npy").exists():
        data = tokens.read_tokens(path, limit, split == "train", as_stored)
        return data if as_stored else in_our_tokens(data)
    if (path / "inputs.npy").exists() or (path / "solutions.npy").exists():
        return DataSet("", None, 2, [images.read_images(each, limit) for each in paths])
    raise InputError(
        f"{path}: is neither a token folder (with dataset.json), an image folder "
        "(with inputs.npy), nor the root of one"
    )


def load_data(source: str | os.PathLike[str], split: str, limit: int | None = None) -> DataSet:
    """One split of a source, with at most `limit` examples of each size.

    In the training split a puzzle with its augmentations counts as one.
    """
    if limit is not None:
        check_count("limit", limit, 1)
    splits, as_stored = splits_of(source), isinstance(source, AsStored)
    split = {"val": "validation", "valid": "validation", "dev": "validation"}.get(split, split)
    if splits and split not in splits:
        raise InputError(f"{source}: has no {split} split, only {' and '.join(splits)}")
    if named := as_name(source):
        with naming(source):
            data = _named(*named, split, limit)
    else:
        root = place_of(source)
        paths = folders.split_in(root, split, as_stored) if splits else [root]
        data = _read(paths, split, limit, as_stored)
    return dataclasses.replace(data, name=str(source))


def export(source: str, out: Path, limit: int | None = None) -> dict[str, int]:
    """Write every split of a source in upstream's layout. Returns the examples in each."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: exists and is not an empty folder")
    splits = {split: load_data(source, split, limit) for split in splits_of(source) or ("test",)}
    if any(data.classes is None for data in splits.values()):
        raise InputError(f"{source}: upstream has no layout for the arrays of a .npz")
    if any(len(data.parts[0].inputs.shape) == 3 for data in splits.values()):
        raise InputError(f"{source}: only grids and images can be exported")
    for split, data in splits.items():
        is_images = len(data.parts[0].inputs.shape) == 4
        (images.write_images if is_images else write_tokens)(data, out, split)
    return {split: len(data) for split, data in splits.items()}
