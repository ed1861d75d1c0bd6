"""The training, validation and test data of a run."""

from collections.abc import Mapping

import numpy as np

from imr_fast.core.task import Task
from imr_fast.data.dataset import DataSet, Part, chunks
from imr_fast.data.splitting import plain_signatures
from imr_fast.errors import InputError
from imr_fast.tasks.builtin import RuledTask
from imr_fast.tasks.sources import load_data, splits_of
from imr_fast.training.settings import Settings


def _only_part(data: DataSet) -> Part:
    if len(data.parts) > 1:
        sizes = ", ".join(str(part.size) for part in data.parts)
        raise InputError(f"{data.name}: holds sizes {sizes}; to train, name the folder of one")
    return data.parts[0]


def training_splits(
    settings: Settings, in_memory: Mapping[str, DataSet]
) -> tuple[DataSet, DataSet]:
    """The training data, and the candidates for validation. No test data is read."""
    source, wanted, held = settings.data, settings.train_examples, settings.validation_examples
    has_own = "data" not in in_memory and "validation" in splits_of(source)
    elsewhere = settings.validation_data or (source if has_own else None)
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

    # Hold out a fifth of the puzzles, or more if training does not ask for them.
    count = len(part.bounds) - 1
    if count < 2:
        raise InputError(f"{source}: has too few puzzles to hold one out; give validation_data")
    held = min(held, max(1, count // 5, count - (wanted or count)))
    order = np.random.default_rng(0).permutation(count)
    validation = train.with_parts(part.select_groups(order[:held]))
    return train.with_parts(part.select_groups(np.sort(order[held:][:wanted]))), validation


def for_validation(candidates: DataSet, train: DataSet | None, task: Task, limit: int) -> DataSet:
    """One member of each group, less those that are among the `train` puzzles."""
    part = _only_part(candidates)
    part = part.select(part.bounds[:-1])
    if train is None or not isinstance(part.inputs[:1], np.ndarray):
        return candidates.with_parts(part.first(limit))
    seen, signatures = train.parts[0], plain_signatures
    if isinstance(task, RuledTask):
        signatures = task.signatures
        seen = seen.select(seen.bounds[:-1]) if task.has_symmetric_groups else seen
    ours, theirs = (
        np.concatenate([signatures(rows) for _, rows in chunks(p.inputs)]) for p in (part, seen)
    )
    if not len(fresh := np.flatnonzero(~np.isin(ours, theirs))):
        raise InputError(f"{candidates.name}: every validation puzzle is also a training puzzle")
    return candidates.with_parts(part.select(fresh[:limit]))


def test_source(settings: Settings, in_memory: Mapping[str, DataSet]) -> DataSet | str | None:
    """What the final evaluation reads; None if only the validation puzzles are held out."""
    if "test_data" in in_memory:
        return in_memory["test_data"]
    if settings.test_data is not None:
        splits_of(settings.test_data)  # a wrong path is refused now, not after training
        return settings.test_data
    has_own = "data" not in in_memory and "test" in splits_of(settings.data)
    return settings.data if has_own else None
