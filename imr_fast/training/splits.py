"""The training, validation and test data of a run."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from imr_fast.core.task import Task
from imr_fast.data.dataset import DataSet, Part
from imr_fast.errors import InputError
from imr_fast.tasks.overlap import distinct, signatures
from imr_fast.tasks.sources import load_data, splits_of
from imr_fast.training.settings import Settings

Splits = Callable[[Settings, Mapping[str, DataSet], str], tuple[DataSet, DataSet]]


def _only_part(data: DataSet) -> Part:
    if len(data.parts) > 1:
        sizes = ", ".join(str(part.size) for part in data.parts)
        raise InputError(f"{data.name}: holds sizes {sizes}; to train, name the folder of one")
    return data.parts[0]


def _without_some_examples(part: Part, most: int) -> tuple[Part, Part]:
    """A puzzle that is held out whole would have no embedding. So each keeps its first example,
    and up to a fifth of all leave, with their augmentations."""
    assert part.puzzles is not None
    groups = np.arange(len(part.bounds) - 1).repeat(np.diff(part.bounds))
    keys = groups * (part.puzzles.places.max() + 1) + part.puzzles.places
    firsts = np.unique(keys, return_index=True)[1]
    later = np.random.default_rng(0).permutation(firsts[part.puzzles.places[firsts] > 0])
    held = later[: min(most, max(1, len(firsts) // 5))]
    kept = np.flatnonzero(~np.isin(keys, keys[held]))
    return part.select(kept, kept.searchsorted(part.bounds)), part.select(held)


def training_splits(
    settings: Settings, in_memory: Mapping[str, DataSet], source: str | None = None
) -> tuple[DataSet, DataSet]:
    """The training data, and the candidates for validation. `source` stands for `settings.data`."""
    source = source or settings.data
    wanted, held = settings.train_examples, settings.validation_examples
    has_own = "data" not in in_memory and "validation" in splits_of(source)
    elsewhere = settings.validation_data and type(source)(settings.validation_data)
    elsewhere = elsewhere or (source if has_own else None)
    limit = wanted if elsewhere or not wanted else wanted + held
    if (train := in_memory.get("data")) is None:
        train = load_data(source, "train", limit)
    else:
        train = train.with_parts(_only_part(train).first(limit))
    part = _only_part(train)
    if "validation_data" in in_memory:
        return train, in_memory["validation_data"]
    if elsewhere is not None:
        splits = splits_of(elsewhere)
        split = "validation" if "validation" in splits or not splits else "train"
        # More than needed from a pool, since the training puzzles may be among them.
        extra = 0 if split == "validation" else len(part.bounds) - 1
        return train, load_data(elsewhere, split, held + extra)

    some = part.select_groups(np.arange(len(part.bounds) - 1)[:wanted]) if part.puzzles else part
    if some.puzzles and some.puzzles.count > 1 and some.puzzles.places.any():
        kept, others = _without_some_examples(some, held)
        return train.with_parts(kept), train.with_parts(others)

    # Hold out a fifth of the puzzles, or more if training does not ask for them.
    count = len(part.bounds) - 1
    if count < 2:
        raise InputError(f"{source}: has too few puzzles to hold one out; give validation_data")
    held = min(held, max(1, count // 5, count - (wanted or count)))
    order = np.random.default_rng(0).permutation(count)
    validation = train.with_parts(part.select_groups(order[:held]))
    return train.with_parts(part.select_groups(np.sort(order[held:][:wanted]))), validation


def remembering() -> Splits:
    """`training_splits` for runs that have the same data, which is then read only once."""
    known: dict[tuple[type, str], tuple[DataSet, DataSet]] = {}

    def splits(settings: Settings, in_memory: Mapping[str, DataSet], source: str) -> Any:
        if (key := (type(source), source)) not in known:
            known[key] = training_splits(settings, in_memory, source)
        return known[key]

    return splits


def for_validation(candidates: DataSet, train: DataSet | None, task: Task, limit: int) -> DataSet:
    """One member of each group, less those that are among the `train` puzzles."""
    part = _only_part(candidates)
    part = part.select(part.bounds[:-1])
    theirs = None if train is None else signatures(task, distinct(task, train.parts[0]))
    if theirs is None or (ours := signatures(task, part)) is None:
        return candidates.with_parts(part.first(limit))
    if not len(fresh := np.flatnonzero(~np.isin(ours, theirs))):
        raise InputError(f"{candidates.name}: every validation puzzle is also a training puzzle")
    return candidates.with_parts(part.select(fresh[:limit]))
