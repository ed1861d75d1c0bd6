"""From a SOURCE to its inputs alone, whether or not it has labels."""

from pathlib import Path

from imr_fast.data.archives import read_npz, unlabelled
from imr_fast.data.arrays import ArrayFile
from imr_fast.data.dataset import DataSet, Part
from imr_fast.tasks import sources

_INPUT_FILES = ("all__inputs.npy", "inputs.npy")


def is_puzzle_file(source: str) -> bool:
    """Whether only the readers of Sudoku and mazes could make sense of it."""
    path = Path(source).expanduser()
    return not sources.as_name(source) and path.is_file() and path.suffix not in (".npy", ".npz")


def load_inputs(source: str, split: str, limit: int | None) -> DataSet:
    """Its labels mean nothing."""
    root = Path(source).expanduser()
    files = [folder / name for folder in (root / split, root) for name in _INPUT_FILES]
    files = [] if sources.as_name(source) else [path for path in (*files, root) if path.is_file()]
    if not files:
        return sources.load_data(source, split, limit)
    if files[0].suffix == ".npz":
        part = read_npz(files[0], needs_targets=False)
    else:
        array = ArrayFile(files[0], *range(1, 9))
        part = Part(array, unlabelled(array.shape[0]))
    return DataSet(source, None, None, [part.first(limit)])
