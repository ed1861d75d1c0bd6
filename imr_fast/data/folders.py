"""The upstream folder layouts: token folders (EqR, TRM, HRM) and image folders (easy-to-hard)."""

import json
import math
import re
from pathlib import Path

import numpy as np

from imr_fast.data import sudoku
from imr_fast.data.arrays import ArrayFile, check_values
from imr_fast.data.dataset import DataSet, Kind, Part, chunks
from imr_fast.errors import InputError, check_count
from imr_fast.files import read_json, replacing, write_text

MAX_IMAGE_SIDE = 4100


def _kind(tokens: int, cells: int) -> Kind:
    side = math.isqrt(cells)
    if side * side == cells and side in sudoku.BOXES and tokens == side + 2:
        return "sudoku"
    return "maze" if side * side == cells and tokens == 6 else "tokens"


def _boundaries(path: Path, end: int) -> np.ndarray:
    bounds = ArrayFile(path, 1)[:].astype(np.int64)
    if bounds[0] != 0 or bounds[-1] != end or (np.diff(bounds) <= 0).any():
        raise InputError(f"{path}: must rise from 0 to {end}, to agree with the other arrays")
    return bounds


def read_tokens(folder: Path, limit: int | None, whole_groups: bool) -> DataSet:
    """One split of a token folder. `limit` counts examples, or else whole groups."""
    described = folder / "dataset.json"
    facts = read_json(described)
    tokens = facts.get("vocab_size", 0)
    check_count(f"{described}: vocab_size", facts.get("vocab_size"), 1)
    inputs, labels = (ArrayFile(folder / f"all__{name}.npy", 2) for name in ("inputs", "labels"))
    count, cells = inputs.shape
    if labels.shape != inputs.shape:
        raise InputError(f"{labels.path}: has shape {labels.shape}, but the inputs {inputs.shape}")
    if facts.get("seq_len", cells) != cells:
        raise InputError(
            f"{described}: seq_len is {facts['seq_len']}, but inputs have {cells} cells"
        )
    for file in (inputs, labels):
        if file.dtype.kind not in "iu":
            raise InputError(f"{file.path}: holds {file.dtype}, not integer tokens")
    groups = None
    if (folder / "all__group_indices.npy").exists():
        puzzles = _boundaries(folder / "all__puzzle_indices.npy", count)
        groups = puzzles[_boundaries(folder / "all__group_indices.npy", len(puzzles) - 1)]

    kind = _kind(tokens, cells)
    size = None if kind == "tokens" else math.isqrt(cells)
    part = Part(inputs, labels, size, groups, facts.get("ignore_label_id", 0))
    if whole_groups and limit:
        part = part.select_groups(np.arange(min(limit, len(part.bounds) - 1)))
    else:
        part = part.first(limit)
    expected = f"a token from 0 to {tokens - 1}"
    check_values(part.inputs, inputs.path, lambda v: (v >= 0) & (v < tokens), expected)
    check_values(
        part.labels, labels.path, lambda v: (v >= 0) & (v < tokens) | (v == part.ignored), expected
    )
    for first, chunk in chunks(part.labels):
        if (unlabelled := (chunk == part.ignored).all(1)).any():
            raise InputError(f"{labels.path}: example {first + unlabelled.argmax()} has no label")
    return DataSet(str(folder), kind, tokens, [part])


def read_images(folder: Path, limit: int | None) -> Part:
    inputs, labels = ArrayFile(folder / "inputs.npy", 4), ArrayFile(folder / "solutions.npy", 3)
    count, channels, height, width = inputs.shape
    if channels != 3:
        raise InputError(f"{inputs.path}: has shape {inputs.shape}; expected (N, 3, H, W)")
    check_count(f"{inputs.path}: the image's side", max(height, width), 1, MAX_IMAGE_SIDE)
    if labels.shape != (count, height, width):
        raise InputError(f"{labels.path}: has shape {labels.shape}, but the inputs {inputs.shape}")
    part = Part(inputs, labels, max(1, (height - 6) // 2)).first(limit)
    check_values(part.inputs, inputs.path, lambda v: (v >= 0) & (v <= 1), "values from 0 to 1")
    check_values(part.labels, labels.path, lambda v: (v == 0) | (v == 1), "0 or 1")
    return part


def image_folders(root: Path, split: str) -> list[Path]:
    """The folders of one split, smallest mazes first."""
    pattern = re.compile(rf"maze_data_{split}_(\d+)")
    found = [(m, path) for path in root.iterdir() if (m := pattern.fullmatch(path.name))]
    return [path for _, path in sorted(found, key=lambda pair: int(pair[0][1])) if path.is_dir()]


def _write_array(path: Path, array: np.ndarray) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.save(file, array)


def write_split(data: DataSet, root: Path, split: str) -> None:
    """Write a split in the layout that upstream uses for its kind of data."""
    if data.kind == "image":
        for part in data.parts:
            folder = root / f"maze_data_{split}_{part.size}"
            _write_array(folder / "inputs.npy", part.inputs[:].astype(np.float32))
            _write_array(folder / "solutions.npy", part.labels[:].astype(np.float32))
        return
    (part,), folder = data.parts, root / split
    inputs, labels = part.inputs[:], part.batch(slice(None))[1].clamp(min=0)
    dtype = np.uint8 if (data.classes or 0) <= 256 else np.int64
    arrays = {
        "inputs": inputs.astype(dtype),
        "labels": labels.numpy().astype(dtype),
        "puzzle_identifiers": np.zeros(len(part), np.int32),
        "puzzle_indices": np.arange(len(part) + 1, dtype=np.int32),
        "group_indices": part.bounds.astype(np.int32),
    }
    for name, array in arrays.items():
        _write_array(folder / f"all__{name}.npy", array)
    facts = {
        "format": 1,
        "pad_id": 0,
        "ignore_label_id": 0,
        "blank_identifier_id": 0,
        "vocab_size": data.classes,
        "seq_len": inputs.shape[1],
        "num_puzzle_identifiers": 1,
        "total_groups": len(part.bounds) - 1,
        "mean_puzzle_examples": 1.0,
        "total_puzzles": len(part),
        "total_samples": len(part),
        "sets": ["all"],
    }
    write_text(folder / "dataset.json", json.dumps(facts))
    write_text(root / "identifiers.json", '["<blank>"]')
