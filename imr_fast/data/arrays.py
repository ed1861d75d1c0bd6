"""Reading .npy files a few rows at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from imr_fast.data.dataset import Rows, chunks
from imr_fast.errors import InputError
from imr_fast.files import replacing


class ArrayFile:
    """A numeric .npy file. It is mapped anew for each read, so its pages do not pile up."""

    def __init__(self, path: Path, *axes: int) -> None:
        self.path = path
        if not path.is_file():
            raise InputError(f"{path}: no such file")
        with path.open("rb") as file:
            start = file.read(256)
        if not start.startswith(b"\x93NUMPY"):
            lfs = start.startswith(b"version https://git-lfs")
            cause = "a Git LFS pointer; run `git lfs pull`" if lfs else "not a .npy file"
            raise InputError(f"{path}: this is {cause}")
        if b"|O" in start.partition(b"\n")[0]:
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
        if not (good := allowed(chunk)).all():
            row, *place = np.argwhere(~good)[0].tolist()
            raise InputError(
                f"{where}: example {first + row} has {chunk[row, *place]} at {place}; "
                f"expected {expected}"
            )


def write_array(path: Path, array: np.ndarray) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.save(file, array)
