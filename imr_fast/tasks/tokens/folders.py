"""The token folders of EqR, TRM and HRM."""

import json
from pathlib import Path

import numpy as np

from imr_fast.data.arrays import ArrayFile, check_values, write_array
from imr_fast.data.dataset import DataSet, Part, chunks
from imr_fast.errors import InputError, check_count
from imr_fast.files import read_json, write_text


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

    part = Part(inputs, labels, None, groups, facts.get("ignore_label_id", 0))
    if whole_groups and limit:
        part = part.select_groups(np.arange(min(limit, len(part.bounds) - 1)))
    else:
        part = part.first(limit)
    assert part.labels is not None
    expected = f"a token from 0 to {tokens - 1}"
    check_values(part.inputs, inputs.path, lambda v: (v >= 0) & (v < tokens), expected)
    check_values(
        part.labels, labels.path, lambda v: (v >= 0) & (v < tokens) | (v == part.ignored), expected
    )
    for first, chunk in chunks(part.labels):
        if (unlabelled := (chunk == part.ignored).all(1)).any():
            raise InputError(f"{labels.path}: example {first + unlabelled.argmax()} has no label")
    return DataSet(str(folder), None, tokens, [part])


def write_tokens(data: DataSet, root: Path, split: str) -> None:
    (part,), folder = data.parts, root / split
    inputs, labels = part.inputs[:], part.read(slice(None))[1].numpy()
    dtype = np.uint8 if (data.classes or 0) <= 256 else np.int64
    fits = 0 <= (part.ignored or 0) <= np.iinfo(dtype).max
    arrays = {
        "inputs": inputs.astype(dtype),
        "labels": labels.astype(dtype if fits else np.int64),
        "puzzle_identifiers": np.zeros(len(part), np.int32),
        "puzzle_indices": np.arange(len(part) + 1, dtype=np.int32),
        "group_indices": part.bounds.astype(np.int32),
    }
    for name, array in arrays.items():
        write_array(folder / f"all__{name}.npy", array)
    facts = {
        "format": 1,
        "pad_id": 0,
        "ignore_label_id": part.ignored,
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
