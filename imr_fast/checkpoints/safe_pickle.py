"""Reading a file of tensors, without importing or calling anything that it names.

`torch.load(weights_only=True)` refuses most trainers' files, since they pickle their own classes
beside the weights. Here every such object becomes a `PickleStub`.
"""

import collections
import contextlib
import io
import mmap
import pickle
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from imr_fast.core import torch_compat
from imr_fast.errors import InputError
from imr_fast.files import begins_with

ZIP = b"PK\x03\x04"  # how a file of torch.save begins
MAX_EXPANSION = 200  # torch does not compress, so a file that unpacks to far more is not its own
LARGE = 2**20  # bytes from which a storage is mapped, and not read
PIECE = 2**23  # bytes of a large tensor that are copied at once

_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class PickleStub:
    """Stands in for any class or function. It keeps its pickled data and does nothing."""

    state: Any = None
    items: dict[Any, Any] | None = None  # if the class derived from dict

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items = self.items or {}
        self.items[key] = value

    def _ignore(self, *_: Any) -> None:
        pass

    __call__ = append = extend = add = _ignore


def unwrap(value: Any) -> Any:
    """Return a stub's items or attributes, or an OmegaConf node's content; else the value."""
    if not isinstance(value, PickleStub):
        return value
    if value.items:
        return value.items
    if isinstance(value.state, dict):
        return value.state.get("_content", value.state.get("_val", value.state))
    return value


def sections_in(content: Any, label: str = "") -> Iterator[tuple[str, dict[Any, Any]]]:
    """Yield every dictionary within `content`, the outermost first, and a list by its indices.

    Each comes with the keys that lead to it, as in "callbacks/EMACallback/shadow".
    """
    entered = set()
    waiting = collections.deque([(label, unwrap(content))])
    while waiting:
        label, value = waiting.popleft()
        if not isinstance(value, dict | list | tuple):
            continue
        section = value if isinstance(value, dict) else dict(enumerate(value))
        yield label, section
        if id(value) not in entered:  # a pickle may hold a cycle
            entered.add(id(value))
            waiting += [(f"{label}/{k}".lstrip("/"), unwrap(item)) for k, item in section.items()]


class TensorFile:
    """A file that torch.save or safetensors wrote.

    Attributes:
        content: Its containers, numbers, strings and tensors, with a `PickleStub` for all else.
            The large tensors of torch.save are mapped, so an optimizer's state takes no memory.
    """

    def __init__(self, path: Path) -> None:
        self._mapping: mmap.mmap | None = None
        try:
            if begins_with(path, ZIP, len(ZIP)):
                self.content = self._read_archive(path)
            else:
                self.content = _read_safetensors(path)
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise InputError(f"the checkpoint is damaged or incomplete ({error})") from error

    def take(self, tensor: Tensor) -> Tensor:
        """Return one of the content's tensors in memory of its own.

        A model must not stay mapped, since its trainer may write the file again at any time.
        """
        if self._mapping is None:
            return tensor
        taken = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        for rows in _pieces(tensor):
            taken[rows] = tensor[rows]
            with contextlib.suppress(AttributeError):  # Windows has no madvise
                self._mapping.madvise(mmap.MADV_DONTNEED)  # the copied pages leave our memory
        return taken

    def _read_archive(self, path: Path) -> Any:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            unpacked = sum(entry.file_size for entry in entries)
            if unpacked > MAX_EXPANSION * path.stat().st_size + 2**24:
                raise ValueError(f"it would unpack to {unpacked:,} bytes")
            if not any(entry.CRC for entry in entries):  # torch can leave the checksums out
                for entry in entries:
                    del entry.CRC
            pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            if len(pickles) != 1:
                raise ValueError("it is a zip file that torch.save did not write")
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            return _Unpickler(archive, pickles[0], self._mapping).load()


def _pieces(tensor: Tensor) -> list[Any]:
    """Return indices that split the tensor's rows into pieces of about PIECE bytes."""
    if tensor.nbytes <= PIECE:
        return [...]
    count = max(1, len(tensor) * PIECE // tensor.nbytes)
    return [slice(first, first + count) for first in range(0, len(tensor), count)]


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    tensors = {}
    with safetensors.safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118
            mapped = file.get_tensor(key)
            if mapped.nbytes <= PIECE:
                tensors[key] = mapped.clone()
                continue
            tensors[key] = torch.empty_like(mapped)
            for rows in _pieces(mapped):
                # Closing the file frees the pages of this piece.
                with safetensors.safe_open(path, "pt") as again:
                    tensors[key][rows] = again.get_slice(key)[rows]
    return tensors


# The Python unpickler, since a damaged memo index makes the C one allocate gigabytes.
class _Unpickler(pickle._Unpickler):
    def __init__(self, archive: zipfile.ZipFile, name: str, mapping: mmap.mmap) -> None:
        super().__init__(io.BytesIO(archive.read(name)))
        self._archive = archive
        self._folder = name.removesuffix(".pkl")
        self._mapping = mapping
        self._storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        if (module, name) == torch_compat.REBUILD_TENSOR:
            return lambda *arguments: _view(*arguments[:4])
        if (module, name) in torch_compat.REBUILD_PARAMETER:
            return lambda tensor, *_: tensor
        return type("PickleStub", (PickleStub,), {})  # a new class, since a pickle can alter it

    def persistent_load(self, pid: Any) -> Any:
        _, dtype, key, *_ = pid
        if not isinstance(dtype, torch.dtype):
            return PickleStub()
        if key not in self._storages:
            entry = self._archive.getinfo(f"{self._folder}/{key}")
            self._storages[key] = self._storage(entry, dtype)
        return self._storages[key]

    def _storage(self, entry: zipfile.ZipInfo, dtype: torch.dtype) -> Tensor:
        count = entry.file_size // dtype.itemsize
        if not count:
            return torch.empty(0, dtype=dtype, device="cpu")
        # The data follows a header of 30 bytes, which ends with the lengths of two more fields.
        lengths = struct.unpack_from("<HH", self._mapping, entry.header_offset + 26)
        offset = entry.header_offset + 30 + sum(lengths)
        can_be_mapped = entry.compress_type == zipfile.ZIP_STORED and offset % dtype.itemsize == 0
        if entry.file_size < LARGE or not can_be_mapped:
            return torch.frombuffer(bytearray(self._archive.read(entry)), dtype=dtype)
        with self._archive.open(entry) as data:
            while data.read(LARGE):  # which verifies the checksum at the end
                pass
        return torch.frombuffer(self._mapping, dtype=dtype, count=count, offset=offset)


def _view(storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    if not isinstance(storage, Tensor):
        return PickleStub()
    tensor = storage.as_strided(shape, strides, offset)
    if tensor.numel() > storage.numel():  # it was expanded, and could claim any size
        return PickleStub()
    return tensor
