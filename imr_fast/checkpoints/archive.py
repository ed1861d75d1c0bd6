"""Reads what torch.save wrote, without importing or calling anything that the file names."""

import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from imr_fast.errors import InputError
from imr_fast.models.inert import Inert

MAX_EXPANSION = 200  # torch does not compress, so a file that unpacks to far more is not its own

_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def _tensor(storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    if not isinstance(storage, Tensor):
        return Inert()
    tensor = storage.as_strided(shape, strides, offset)
    # An expanded tensor could claim any size, and no weight is one.
    return tensor if tensor.numel() <= storage.numel() else Inert()


# The Python unpickler, since a damaged memo index makes the C one allocate gigabytes.
class _Unpickler(pickle._Unpickler):
    def __init__(self, archive: zipfile.ZipFile, root: str) -> None:
        super().__init__(io.BytesIO(archive.read(f"{root}data.pkl")))
        self._archive, self._root = archive, root
        self._storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        if module == "torch._utils" and name == "_rebuild_tensor_v2":
            return lambda *arguments: _tensor(*arguments[:4])
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type("Inert", (Inert,), {})

    def persistent_load(self, pid: Any) -> Any:
        _, dtype, key, *_ = pid
        if not isinstance(dtype, torch.dtype):
            return Inert()
        if key not in self._storages:
            data = bytearray(self._archive.read(f"{self._root}data/{key}"))
            self._storages[key] = (
                torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
            )
        return self._storages[key]


def read_archive(path: Path) -> Any:
    """The file's content: containers, numbers, strings, tensors, and Inert for all else."""
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(entry.file_size for entry in archive.infolist())
            if unpacked > MAX_EXPANSION * path.stat().st_size + 2**24:
                raise ValueError(f"it would unpack to {unpacked:,} bytes")
            if not any(entry.CRC for entry in archive.infolist()):  # torch can leave them out
                for entry in archive.infolist():
                    del entry.CRC
            pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            if len(pickles) != 1:
                raise ValueError("it is a zip file that torch.save did not write")
            return _Unpickler(archive, pickles[0].removesuffix("data.pkl")).load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"the checkpoint is damaged or incomplete ({error})") from error
