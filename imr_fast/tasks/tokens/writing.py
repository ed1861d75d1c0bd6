"""Writing the token folders of EqR, TRM and HRM."""

import json
from pathlib import Path

import numpy as np

from imr_fast.data.arrays import write_array
from imr_fast.data.dataset import DataSet, Part
from imr_fast.files import write_text


def _write_set(part: Part, classes: int, folder: Path, name: str) -> int:
    """Returns its puzzles."""
    inputs, labels = part.inputs[:], part.read(slice(None))[1].numpy()
    dtype = np.uint8 if classes <= 256 else np.int64
    fits = 0 <= (part.ignored or 0) <= np.iinfo(dtype).max
    identifiers, starts = np.zeros(len(part)), np.arange(len(part))
    if part.puzzles and part.puzzles.count > 1:
        identifiers = part.puzzles.identifiers
        starts = np.union1d(np.flatnonzero(part.puzzles.places == 0), part.bounds[:-1])
    bounds = np.append(starts, len(part))
    arrays = {
        "inputs": inputs.astype(dtype),
        "labels": labels.astype(dtype if fits else np.int64),
        "puzzle_identifiers": identifiers[starts].astype(np.int32),
        "puzzle_indices": bounds.astype(np.int32),
        "group_indices": bounds.searchsorted(part.bounds).astype(np.int32),
    }
    for kind, array in arrays.items():
        write_array(folder / f"{name}__{kind}.npy", array)
    return len(starts)


def _sets(part: Part) -> dict[str, Part]:
    if part.puzzles is None or (names := part.puzzles.sets) is None:
        return {"all": part}
    of_groups = names[part.bounds[:-1]]
    return {n: part.select_groups(np.flatnonzero(of_groups == n)) for n in dict.fromkeys(names)}


def write_tokens(data: DataSet, root: Path, split: str) -> None:
    (part,), folder = data.parts, root / split
    sets, known = _sets(part), part.puzzles
    puzzles = sum(_write_set(each, data.classes or 0, folder, name) for name, each in sets.items())
    facts = {
        "format": 1,
        "pad_id": 0,
        "ignore_label_id": part.ignored,
        "blank_identifier_id": 0,
        "vocab_size": data.classes,
        "seq_len": part.inputs.shape[1],
        "num_puzzle_identifiers": known.count if known else 1,
        "total_groups": len(part.bounds) - 1,
        "mean_puzzle_examples": len(part) / puzzles,
        "total_puzzles": puzzles,
        "total_samples": len(part),
        "sets": list(sets),
    }
    write_text(folder / "dataset.json", json.dumps(facts))
    write_text(root / "identifiers.json", json.dumps((known and known.names) or ["<blank>"]))
