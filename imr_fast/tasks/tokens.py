"""Reading and writing the token folders of EqR, TRM, HRM and nano-trm, which hold any grid.

A folder is one split. Its examples make up puzzles, each of which has an identifier, and a puzzle
with its augmentations is a group. `dataset.json` may list several sets of such arrays.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from imr_fast.data.dataset import DataSet, Part, Puzzles, Rows, chunks, joined, unlabelled
from imr_fast.data.readers import ArrayFile, Document, Request, check_values, write_array
from imr_fast.errors import InputError, check_count
from imr_fast.files import read_json, write_text

TORCH_IGNORED = -100  # cross_entropy's own mark, which nano-trm writes without saying so


@dataclass(frozen=True)
class _Facts:
    """What dataset.json says."""

    tokens: int | None = None
    cells: int | None = None
    ignored: int | None = 0
    identifiers: int = 1
    sets: tuple[str, ...] = ("all",)

    @classmethod
    def read(cls, path: Path) -> "_Facts":
        facts = read_json(path)
        check_count(f"{path}: vocab_size", facts.get("vocab_size"), 1)
        sets = facts.get("sets") or ["all"]
        if not isinstance(sets, list) or any(Path(str(name)).name != name for name in sets):
            raise InputError(f"{path}: sets must be a list of names, not {sets!r}")
        identifiers = facts.get("num_puzzle_identifiers")
        return cls(
            tokens=facts["vocab_size"],
            cells=facts.get("seq_len"),
            ignored=facts.get("ignore_label_id", 0),
            identifiers=identifiers if isinstance(identifiers, int) else 1,
            sets=tuple(dict.fromkeys(sets)),
        )


def is_token_folder(document: Document) -> bool:
    return any((document.path / name).is_file() for name in ("dataset.json", "all__inputs.npy"))


def _tokens(path: Path) -> ArrayFile:
    file = ArrayFile(path, axes=(2,))
    if file.dtype.kind not in "iu":
        raise InputError(f"{path}: holds {file.dtype}, not integer tokens")
    return file


def _boundaries(path: Path, end: int) -> np.ndarray:
    bounds = ArrayFile(path, axes=(1,))[:].astype(np.int64)
    if bounds[0] != 0 or bounds[-1] != end or (np.diff(bounds) <= 0).any():
        raise InputError(f"{path}: must rise from 0 to {end}, to agree with the other arrays")
    return bounds


def _puzzle_names(folder: Path) -> list[str]:
    """Read identifiers.json, which lies in the root."""
    path = folder.absolute().parent / "identifiers.json"
    if not path.is_file():
        return []
    try:
        names = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read as JSON ({error})") from error
    return list(map(str, names)) if isinstance(names, list) else []


def _puzzles(path: Path, bounds: np.ndarray, stated_count: int) -> Puzzles:
    identifiers = ArrayFile(path, axes=(1,))[:]
    sizes = np.diff(bounds)
    if len(identifiers) == len(sizes):
        identifiers = identifiers.repeat(sizes)
    elif len(identifiers) != bounds[-1]:
        raise InputError(f"{path}: has {len(identifiers):,} values for {len(sizes):,} puzzles")
    if identifiers.dtype.kind not in "iu" or identifiers.min() < 0:
        raise InputError(f"{path}: must hold whole numbers from 0")
    count = max(stated_count, int(identifiers.max()) + 1)
    names = _puzzle_names(path.parent) if count > 1 else []
    places = np.arange(bounds[-1]) - bounds[:-1].repeat(sizes)
    return Puzzles(identifiers.astype(np.int64), places, None, count, names)


def _read_set(folder: Path, name: str, facts: _Facts, *, needs_labels: bool) -> Part:
    inputs = _tokens(folder / f"{name}__inputs.npy")
    count, cells = inputs.shape
    labels: Rows = unlabelled(count)
    if needs_labels:
        labels = _tokens(folder / f"{name}__labels.npy")
        if labels.shape != inputs.shape:
            raise InputError(
                f"{labels.path}: has shape {labels.shape}, but the inputs {inputs.shape}"
            )
    if facts.cells not in (None, cells):
        raise InputError(
            f"{folder / 'dataset.json'}: seq_len is {facts.cells}, but inputs have {cells} cells"
        )
    of_groups = folder / f"{name}__group_indices.npy"
    of_puzzles = folder / f"{name}__puzzle_indices.npy"
    of_identifiers = folder / f"{name}__puzzle_identifiers.npy"
    bounds = np.arange(count + 1)
    if of_groups.exists() or (of_identifiers.exists() and of_puzzles.exists()):
        bounds = _boundaries(of_puzzles, count)
    groups = bounds[_boundaries(of_groups, len(bounds) - 1)] if of_groups.exists() else None
    puzzles = None
    if of_identifiers.exists():
        puzzles = _puzzles(of_identifiers, bounds, facts.identifiers)
    return Part(inputs, labels, groups=groups, ignored=facts.ignored, puzzles=puzzles)


def _one_part(sets: dict[str, Part]) -> Part:
    parts = list(sets.values())
    sizes = [len(part) for part in parts]
    if len({part.inputs.shape[1] for part in parts}) > 1:
        raise InputError(f"the sets {', '.join(sets)} differ in their number of cells")
    known = [part.puzzles for part in parts if part.puzzles]
    if 0 < len(known) < len(parts):
        raise InputError(f"only some of the sets {', '.join(sets)} have puzzle identifiers")
    known = known or [Puzzles(np.zeros(n, np.int64), np.zeros(n, np.int64), None, 1) for n in sizes]
    puzzles = Puzzles(
        identifiers=np.concatenate([each.identifiers for each in known]),
        places=np.concatenate([each.places for each in known]),
        sets=np.array(list(sets), object).repeat(sizes),
        count=max(each.count for each in known),
        names=known[0].names,
    )
    firsts = np.cumsum([0, *sizes[:-1]])
    ends = [part.bounds[1:] + first for part, first in zip(parts, firsts, strict=True)]
    return Part(
        joined([part.inputs for part in parts]),
        joined([cast(Rows, part.labels) for part in parts]),
        groups=np.concatenate([[0], *ends]),
        ignored=parts[0].ignored,
        puzzles=puzzles,
    )


def _check_tokens(part: Part, tokens: int, stem: Path, *, needs_labels: bool) -> None:
    def is_token(values: np.ndarray) -> np.ndarray:
        return (values >= 0) & (values < tokens)

    def is_ignored(labels: np.ndarray) -> np.ndarray:
        return (labels == part.ignored) | (labels == TORCH_IGNORED)

    expected = f"a token from 0 to {tokens - 1}"
    check_values(part.inputs, f"{stem}__inputs.npy", is_token, expected)
    if not needs_labels:
        return
    labels = cast(Rows, part.labels)
    check_values(labels, f"{stem}__labels.npy", lambda v: is_token(v) | is_ignored(v), expected)
    for first, chunk in chunks(labels):
        has_none = is_ignored(chunk).all(1)
        if has_none.any():
            raise InputError(
                f"{stem}__labels.npy: example {first + has_none.argmax()} has no label"
            )


def read_tokens(document: Document, request: Request) -> DataSet:
    """Read one split's folder. For inputs alone, all__inputs.npy is enough."""
    folder = document.path
    facts = _Facts()
    if request.needs_labels or (folder / "dataset.json").exists():
        facts = _Facts.read(folder / "dataset.json")
    sets = {n: _read_set(folder, n, facts, needs_labels=request.needs_labels) for n in facts.sets}
    part = _one_part(sets) if len(sets) > 1 else sets[facts.sets[0]]
    part = request.first_of(part)
    if facts.tokens is not None:
        stem = folder / "+".join(sets)
        _check_tokens(part, facts.tokens, stem, needs_labels=request.needs_labels)
    return DataSet(document.name, None, facts.tokens, [part])


def _write_set(part: Part, folder: Path, name: str) -> int:
    """Write one set's arrays, and return the number of its puzzles."""
    for kind, rows in (("inputs", part.inputs), ("labels", cast(Rows, part.labels))):
        is_small = rows[:1].dtype == np.uint8 or all(
            0 <= chunk.min() <= chunk.max() < 256 for _, chunk in chunks(rows)
        )
        write_array(folder / f"{name}__{kind}.npy", rows, np.uint8 if is_small else np.int64)
    identifiers = np.zeros(len(part))
    starts = np.arange(len(part))
    if part.puzzles and part.puzzles.count > 1:
        identifiers = part.puzzles.identifiers
        starts = np.union1d(np.flatnonzero(part.puzzles.places == 0), part.bounds[:-1])
    bounds = np.append(starts, len(part))
    write_array(folder / f"{name}__puzzle_identifiers.npy", identifiers[starts], np.int32)
    write_array(folder / f"{name}__puzzle_indices.npy", bounds, np.int32)
    write_array(folder / f"{name}__group_indices.npy", bounds.searchsorted(part.bounds), np.int32)
    return len(starts)


def _sets(part: Part) -> dict[str, Part]:
    if part.puzzles is None or part.puzzles.sets is None:
        return {"all": part}
    names = part.puzzles.sets[part.bounds[:-1]]
    return {
        name: part.select_groups(np.flatnonzero(names == name)) for name in dict.fromkeys(names)
    }


def write_tokens(data: DataSet, root: Path, split: str) -> None:
    """Write one split below `root`, with every key that upstream's trainers ask for."""
    (part,) = data.parts
    sets = _sets(part)
    puzzles = sum(_write_set(each, root / split, name) for name, each in sets.items())
    facts = {
        "format": 1,
        "pad_id": 0,
        "ignore_label_id": part.ignored,
        "blank_identifier_id": 0,
        "vocab_size": data.classes,
        "seq_len": part.inputs.shape[1],
        "num_puzzle_identifiers": data.puzzle_count,
        "total_groups": len(part.bounds) - 1,
        "mean_puzzle_examples": len(part) / puzzles,
        "total_puzzles": puzzles,
        "total_samples": len(part),
        "sets": list(sets),
    }
    write_text(root / split / "dataset.json", json.dumps(facts))
    names = part.puzzles.names if part.puzzles else []
    if names or data.puzzle_count == 1:
        write_text(root / "identifiers.json", json.dumps(list(names) or ["<blank>"]))
