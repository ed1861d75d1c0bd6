"""Reading the token folders of EqR, TRM and HRM."""

import json
from pathlib import Path
from typing import Any, cast

import numpy as np

from imr_fast.data.arrays import ArrayFile, check_values
from imr_fast.data.dataset import DataSet, Joined, Part, Puzzles, Rows, chunks
from imr_fast.errors import InputError, check_count
from imr_fast.files import read_json

_FACTS = "dataset.json"


def _boundaries(path: Path, end: int) -> np.ndarray:
    bounds = ArrayFile(path, 1)[:].astype(np.int64)
    if bounds[0] != 0 or bounds[-1] != end or (np.diff(bounds) <= 0).any():
        raise InputError(f"{path}: must rise from 0 to {end}, to agree with the other arrays")
    return bounds


def _read_set(folder: Path, name: str, facts: dict[str, Any], as_stored: bool) -> Part:
    inputs, labels = (ArrayFile(folder / f"{name}__{k}.npy", 2) for k in ("inputs", "labels"))
    count, cells = inputs.shape
    if labels.shape != inputs.shape:
        raise InputError(f"{labels.path}: has shape {labels.shape}, but the inputs {inputs.shape}")
    if facts.setdefault("seq_len", cells) != cells:
        raise InputError(
            f"{folder / _FACTS}: seq_len is {facts['seq_len']}, but inputs have {cells} cells"
        )
    for file in (inputs, labels):
        if file.dtype.kind not in "iu":
            raise InputError(f"{file.path}: holds {file.dtype}, not integer tokens")
    of_groups, of_puzzles, of_identifiers = (
        folder / f"{name}__{kind}.npy"
        for kind in ("group_indices", "puzzle_indices", "puzzle_identifiers")
    )
    has_identifiers = of_identifiers.exists() and not as_stored
    has_bounds = of_groups.exists() or (has_identifiers and of_puzzles.exists())
    bounds = _boundaries(of_puzzles, count) if has_bounds else np.arange(count + 1)
    groups = bounds[_boundaries(of_groups, len(bounds) - 1)] if of_groups.exists() else None
    puzzles = _puzzles(of_identifiers, bounds, facts) if has_identifiers else None
    return Part(inputs, labels, None, groups, facts.get("ignore_label_id", 0), puzzles=puzzles)


def _puzzles(path: Path, bounds: np.ndarray, facts: dict[str, Any]) -> Puzzles:
    identifiers, sizes = ArrayFile(path, 1)[:], np.diff(bounds)
    if len(identifiers) == len(sizes):
        identifiers = identifiers.repeat(sizes)
    elif len(identifiers) != bounds[-1]:
        raise InputError(f"{path}: has {len(identifiers):,} values for {len(sizes):,} puzzles")
    if identifiers.dtype.kind not in "iu" or identifiers.min() < 0:
        raise InputError(f"{path}: must hold whole numbers from 0")
    stated = facts.get("num_puzzle_identifiers")
    count = max(stated if isinstance(stated, int) else 1, int(identifiers.max()) + 1)
    places = np.arange(bounds[-1]) - bounds[:-1].repeat(sizes)
    return Puzzles(identifiers.astype(np.int64), places, None, count, _names(path, count))


def _names(path: Path, count: int) -> list[str]:
    """identifiers.json lies in the root. Only voting needs it."""
    listed = path.absolute().parents[1] / "identifiers.json"
    if count == 1 or not listed.is_file():
        return []
    try:
        names = json.loads(listed.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{listed}: cannot be read as JSON ({error})") from error
    return list(map(str, names)) if isinstance(names, list) else []


def _joined(sets: dict[str, Part]) -> Part:
    parts, sizes = list(sets.values()), [len(part) for part in sets.values()]
    firsts = np.cumsum([0, *sizes])
    bounds = [part.bounds[1:] + first for part, first in zip(parts, firsts, strict=False)]
    known = [part.puzzles for part in parts if part.puzzles]
    if 0 < len(known) < len(parts):
        raise InputError(f"only some of the sets {', '.join(sets)} have puzzle identifiers")
    known = known or [Puzzles(np.zeros(n, np.int64), np.zeros(n, np.int64), None, 1) for n in sizes]
    puzzles = Puzzles(
        np.concatenate([each.identifiers for each in known]),
        np.concatenate([each.places for each in known]),
        np.array(list(sets), object).repeat(sizes),
        max(each.count for each in known),
        known[0].names,
    )
    inputs, labels = (
        Joined([p.inputs for p in parts]),
        Joined([cast(Rows, p.labels) for p in parts]),
    )
    groups = np.concatenate([[0], *bounds])
    return Part(inputs, labels, None, groups, parts[0].ignored, puzzles=puzzles)


def _set_names(folder: Path, facts: dict[str, Any]) -> list[str]:
    names = facts.get("sets") or ["all"]
    if not isinstance(names, list) or not all(
        isinstance(name, str) and Path(name).name == name for name in names
    ):
        raise InputError(f"{folder / _FACTS}: sets must be a list of names, not {names!r}")
    return list(dict.fromkeys(names))


def read_tokens(folder: Path, limit: int | None, whole_groups: bool, as_stored: bool) -> DataSet:
    """One split of a token folder. `limit` counts examples, or else whole groups.

    `as_stored` reads only the tokens of the set "all", as release 1 did.
    """
    facts = read_json(folder / _FACTS)
    tokens = facts.get("vocab_size", 0)
    check_count(f"{folder / _FACTS}: vocab_size", facts.get("vocab_size"), 1)
    names = ["all"] if as_stored else _set_names(folder, facts)
    sets = {name: _read_set(folder, name, facts, as_stored) for name in names}
    part = _joined(sets) if names[1:] else sets[names[0]]
    inputs, labels = (folder / f"{'+'.join(names)}__{k}.npy" for k in ("inputs", "labels"))
    if whole_groups and limit:
        part = part.select_groups(np.arange(min(limit, len(part.bounds) - 1)))
    else:
        part = part.first(limit)
    assert part.labels is not None
    expected = f"a token from 0 to {tokens - 1}"
    check_values(part.inputs, inputs, lambda v: (v >= 0) & (v < tokens), expected)
    check_values(
        part.labels, labels, lambda v: (v >= 0) & (v < tokens) | (v == part.ignored), expected
    )
    for first, chunk in chunks(part.labels):
        if (unlabelled := (chunk == part.ignored).all(1)).any():
            raise InputError(f"{labels}: example {first + unlabelled.argmax()} has no label")
    return DataSet(str(folder), None, tokens, [part])
