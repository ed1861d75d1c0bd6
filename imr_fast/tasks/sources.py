"""From a SOURCE, which is a path or a name, to one split of its data."""

import dataclasses
import inspect
import os
from collections.abc import Callable
from pathlib import Path

from imr_fast.data.archives import read_npz
from imr_fast.data.dataset import DataSet
from imr_fast.data.splitting import SPLITS
from imr_fast.errors import InputError, check_count, naming
from imr_fast.files import download
from imr_fast.tasks.mazes import folders as images
from imr_fast.tasks.mazes import generator as mazes
from imr_fast.tasks.sudoku import files as sudoku_files
from imr_fast.tasks.sudoku.generator import sudoku_set
from imr_fast.tasks.tokens import folders as tokens

DEFAULT_COUNT = 1000
_GENERATORS: dict[str, Callable[..., DataSet]] = {
    "sudoku": sudoku_set,
    "maze-unique": mazes.maze_unique_set,
    "dt-mazes": mazes.dt_maze_set,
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
    return generator(split, min(count, limit or count), **values)


def _named(name: str, options: str, split: str, limit: int | None) -> DataSet:
    if name == "ood-mazes":
        sizes = map(_whole_number, options.split(",")) if options else mazes.OOD_SIZES
        return mazes.ood_mazes(list(dict.fromkeys(sizes)), limit)
    if name == "sudoku-extreme":
        path = download(f"{sudoku_files.SUDOKU_EXTREME}/{split}.csv", "dataset")
        return _sudoku_file(path, split, limit)
    return _generate(name, options, split, limit)


def _sudoku_file(path: Path, split: str, limit: int | None) -> DataSet:
    # A training file, such as Sudoku-Extreme's, is a pool to sample from.
    if split == "train" and limit:
        return sudoku_files.sample_file(path, limit)
    return sudoku_files.read_file(path, limit)


def _npz_file(path: Path, limit: int | None) -> DataSet:
    return DataSet(str(path), None, None, [read_npz(path).first(limit)])


def _read_split(root: Path, split: str, limit: int | None) -> DataSet:
    if (root / f"{split}.csv").is_file():
        return _sudoku_file(root / f"{split}.csv", split, limit)
    if (root / f"{split}.npz").is_file():
        return _npz_file(root / f"{split}.npz", limit)
    if (root / split / "dataset.json").is_file():
        return tokens.read_tokens(root / split, limit, whole_groups=split == "train")
    parts = [images.read_images(path, limit) for path in images.image_folders(root, split)]
    return DataSet(str(root), None, 2, parts)


def as_name(source: str | os.PathLike[str]) -> tuple[str, str] | None:
    """A name and its options. Write ./NAME for a folder that is called the same."""
    name, _, options = str(source).partition(":")
    return (name, options) if isinstance(source, str) and name in NAMES else None


def splits_of(source: str | os.PathLike[str]) -> tuple[str, ...]:
    """The splits that a source has. A file, or one split's folder, has none of its own."""
    if named := as_name(source):
        fixed = {"ood-mazes": ("test",), "sudoku-extreme": ("train", "test")}
        return fixed.get(named[0], SPLITS)
    root = Path(source).expanduser()
    if not root.exists():
        raise InputError(f"{source}: is neither a file, a folder nor one of {', '.join(NAMES)}")
    return tuple(
        split
        for split in (SPLITS if root.is_dir() else ())
        if (root / f"{split}.csv").is_file()
        or (root / f"{split}.npz").is_file()
        or (root / split / "dataset.json").is_file()
        or images.image_folders(root, split)
    )


def load_data(source: str | os.PathLike[str], split: str, limit: int | None = None) -> DataSet:
    """One split of a source, with at most `limit` examples of each size.

    In the training split a puzzle with its augmentations counts as one.
    """
    if limit is not None:
        check_count("limit", limit, 1)
    splits, path = splits_of(source), Path(source).expanduser()
    if splits and split not in splits:
        raise InputError(f"{source}: has no {split} split, only {' and '.join(splits)}")
    if named := as_name(source):
        with naming(source):
            data = _named(*named, split, limit)
    elif splits:
        data = _read_split(path, split, limit)
    elif path.suffix == ".npy":
        raise InputError(f"{source}: has no labels; name the folder that holds it and its labels")
    elif path.suffix == ".npz":
        data = _npz_file(path, limit)
    elif path.is_file():
        data = _sudoku_file(path, split, limit)
    elif (path / "dataset.json").exists() or (path / "all__inputs.npy").exists():
        data = tokens.read_tokens(path, limit, whole_groups=split == "train")
    elif (path / "inputs.npy").exists() or (path / "solutions.npy").exists():
        data = DataSet("", None, 2, [images.read_images(path, limit)])
    else:
        raise InputError(
            f"{source}: is neither a token folder (with dataset.json), an image folder "
            "(with inputs.npy), nor the root of one"
        )
    return dataclasses.replace(data, name=str(source))


def export(source: str, out: Path, limit: int | None = None) -> dict[str, int]:
    """Write every split of a source in upstream's layout. Returns the examples in each."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: exists and is not an empty folder")
    splits = {split: load_data(source, split, limit) for split in splits_of(source) or ("test",)}
    if any(data.classes is None for data in splits.values()):
        raise InputError(f"{source}: upstream has no layout for the arrays of a .npz")
    for split, data in splits.items():
        is_images = len(data.parts[0].inputs.shape) == 4
        (images.write_images if is_images else tokens.write_tokens)(data, out, split)
    return {split: len(data) for split, data in splits.items()}
