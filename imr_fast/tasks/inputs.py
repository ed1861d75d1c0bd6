"""From a SOURCE to its inputs alone, whether or not it has labels."""

import contextlib
from pathlib import Path

from imr_fast.data.archives import read_npz, unlabelled
from imr_fast.data.arrays import ArrayFile
from imr_fast.data.dataset import DataSet, Part
from imr_fast.errors import InputError
from imr_fast.tasks import sources
from imr_fast.tasks.mazes.folders import image_folders

_INPUT_FILES = ("all__inputs.npy", "inputs.npy")


def is_puzzle_file(source: str) -> bool:
    """Whether only the readers of Sudoku and mazes could make sense of it."""
    if sources.as_name(source):
        return False
    path = sources.place_of(source)
    return path.is_file() and path.suffix.lower() not in (".npy", ".npz")


def _files(root: Path, split: str) -> list[Path]:
    """Those of one split's inputs; for images, one for each size."""
    if not root.is_dir():
        return [root]
    named = [folder / name for folder in (root / split, root) for name in _INPUT_FILES]
    found = [path for path in (root / f"{split}.npz", *named) if path.is_file()]
    return found[:1] or [folder / "inputs.npy" for folder in image_folders(root, split)]


def _part(path: Path) -> Part:
    if path.suffix.lower() == ".npz":
        return read_npz(path, needs_targets=False)
    array = ArrayFile(path, *range(1, 9))
    return Part(array, unlabelled(array.shape[0]))


def load_inputs(source: str, split: str, limit: int | None, tokens: int | None) -> DataSet:
    """For a model of so many `tokens`. Its labels mean nothing."""
    if sources.as_name(source) or not (files := _files(sources.place_of(source), split)):
        return sources.load_data(source, split, limit)
    if tokens and files[0].name == _INPUT_FILES[0]:
        # With its labels it may prove to be in other tokens, or to have identifiers or more sets.
        with contextlib.suppress(InputError):
            data = sources.load_data(source, split, limit)
            known = data.parts[0].puzzles
            if data.classes == tokens or (known and (known.count > 1 or known.sets is not None)):
                return data
    return DataSet(source, None, None, [_part(path).first(limit) for path in files])
