"""The training, validation and test data of a run."""

import numpy as np

from imr_fast.data.dataset import DataSet, Part, chunks
from imr_fast.data.generated import signatures
from imr_fast.data.sources import load_data, splits_of
from imr_fast.errors import InputError
from imr_fast.training.settings import Settings


def _only_part(data: DataSet) -> Part:
    if len(data.parts) > 1:
        sizes = ", ".join(str(part.size) for part in data.parts)
        raise InputError(f"{data.name}: holds sizes {sizes}; to train, name the folder of one")
    return data.parts[0]


def _signatures(data: DataSet, part: Part) -> np.ndarray:
    return np.concatenate([signatures(data.kind, rows) for _, rows in chunks(part.inputs)])


def _without(validation: DataSet, train: DataSet, limit: int) -> DataSet:
    """One member of each validation group that is not a training puzzle."""
    seen, part = train.parts[0], _only_part(validation)
    if train.kind == "sudoku":  # a group's other members are symmetric to its first
        seen = seen.select(seen.bounds[:-1])
    part = part.select(part.bounds[:-1])
    fresh = np.flatnonzero(~np.isin(_signatures(validation, part), _signatures(train, seen)))
    if not len(fresh):
        raise InputError(f"{validation.name}: every validation puzzle is also a training puzzle")
    return validation.with_parts(part.select(fresh[:limit]))


def training_splits(settings: Settings) -> tuple[DataSet, DataSet]:
    """The training and the validation data. No test data is read."""
    source, wanted, held = settings.data, settings.train_examples, settings.validation_examples
    elsewhere = settings.validation_data or (source if "validation" in splits_of(source) else None)
    train = load_data(source, "train", wanted if elsewhere or not wanted else wanted + held)
    part = _only_part(train)
    if elsewhere is not None:
        splits = splits_of(elsewhere)
        split = "validation" if "validation" in splits or not splits else "train"
        # More than needed from a pool, since the training puzzles may be among them.
        extra = 0 if split == "validation" else len(part.bounds) - 1
        return train, _without(load_data(elsewhere, split, held + extra), train, held)

    # Hold out a fifth of the puzzles, or more if training does not ask for them.
    count = len(part.bounds) - 1
    if count < 2:
        raise InputError(f"{source}: has too few puzzles to hold one out; give validation_data")
    held = min(held, max(1, count // 5, count - (wanted or count)))
    order = np.random.default_rng(0).permutation(count)
    validation = train.with_parts(part.select_groups(order[:held]))
    train = train.with_parts(part.select_groups(np.sort(order[held:][:wanted])))
    return train, _without(validation, train, held)


def test_source(settings: Settings) -> str | None:
    """Where the final evaluation reads; None if only the validation puzzles are held out."""
    if settings.test_data is not None:
        splits_of(settings.test_data)  # a wrong path is refused now, not after training
        return settings.test_data
    return settings.data if "test" in splits_of(settings.data) else None
