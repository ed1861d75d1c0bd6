"""Prefix sums modulo 2, as Deep Thinking poses them: a bit is given as −0.5 or 0.5."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast.data.dataset import DataSet, Part, draw, unlabelled
from imr_fast.data.readers import Document, Request, check_values
from imr_fast.errors import InputError, check_count
from imr_fast.tasks.builtin import RuledTask

_FILE = re.compile(r"(\d+)_(data|targets)\.pth")


class PrefixSums(RuledTask):
    """x is (batch, 1, bits), and the target (batch, bits)."""

    name = "prefix-sums"
    title = "prefix sums"
    class_axis = 1
    stability_window = 101

    def has_shape(self, x: Tensor, target: Tensor) -> bool:
        is_one_channel = target.dim() == 2 and x.shape[1:] == (1, target.shape[1])
        return is_one_channel and bool((x.abs() == 0.5).all())

    def are_valid(self, x: Tensor, predictions: Tensor) -> list[bool | None]:
        return ((x[:, 0] > 0).cumsum(1) % 2 == predictions).all(1).tolist()

    def traits(self, x: Tensor) -> dict[str, list[Any]]:
        return {"size": [x.shape[-1]] * len(x)}

    def draw(self, axes: Any, x: Tensor, prediction: Tensor, target: Tensor) -> None:
        """Show the input above the prediction, whose wrong bits are orange."""
        colours = torch.stack([x[0] > 0, prediction > 0])[..., None].repeat(1, 1, 3).float()
        colours[1, prediction != target] = torch.tensor([1.0, 0.6, 0.1])
        axes.imshow(colours.numpy(), aspect=len(target) / 8, interpolation="nearest")


def _part(bits: np.ndarray, labels: np.ndarray) -> Part:
    return Part(bits[:, None].astype(np.float32) - 0.5, labels, bits.shape[1])


def prefix_sums_set(split: str, count: int, *, bits: int = 32, seed: int = 0) -> DataSet:
    """Generate `count` sequences of random bits."""
    check_count("bits", bits, 1)
    check_count("seed", seed, 0)

    def make(number: int) -> np.ndarray:
        return np.random.default_rng([seed, bits, number]).integers(2, size=bits, dtype=np.uint8)

    drawn = np.stack([make(number) for number in draw(split, count, make)])
    part = _part(drawn, np.bitwise_xor.accumulate(drawn, 1))
    return DataSet("prefix-sums", PrefixSums.name, 2, [part])


def _data_files(document: Document) -> list[Path]:
    """Return easy-to-hard's N_data.pth files that a file or a folder stands for, shortest first."""
    paths = [document.path]
    if document.kind == "folder":
        paths = [*document.path.glob("*.pth"), *document.path.glob("prefix_sums_data/*.pth")]
    lengths = {}
    for path in paths:
        if name := _FILE.fullmatch(path.name):
            lengths[int(name[1])] = path.with_name(f"{name[1]}_data.pth")
    return [lengths[length] for length in sorted(lengths)]


def has_files(document: Document) -> bool:
    return bool(_data_files(document))


def _read_bits(path: Path) -> np.ndarray:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        bits = torch.load(path, map_location="cpu", weights_only=True).numpy()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"{path}: is damaged, or holds other things than one tensor") from error
    if bits.ndim != 2 or not bits.size:
        raise InputError(f"{path}: has shape {bits.shape}; expected (sequences, bits)")
    check_values(bits, path, lambda values: (values == 0) | (values == 1), "0 or 1")
    return bits.astype(np.uint8)


def read_files(document: Document, request: Request) -> DataSet:
    """Read easy-to-hard's N_data.pth, with N_targets.pth beside it, for each length N."""
    parts = []
    for path in _data_files(document):
        bits = _read_bits(path)
        labels = unlabelled(len(bits))
        if request.needs_labels:
            targets = path.with_name(path.name.replace("data", "targets"))
            labels = _read_bits(targets)
            if not np.array_equal(labels, np.bitwise_xor.accumulate(bits, 1)):
                raise InputError(f"{targets}: does not hold the prefix sums of {path.name}")
        parts.append(_part(bits, labels))
    return DataSet(document.name, PrefixSums.name, 2, parts)
