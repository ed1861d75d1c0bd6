"""Telling which examples a model was trained on, by a hash of each input."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast.core.model import provenance_of
from imr_fast.core.task import Task
from imr_fast.data.dataset import DataSet, Part, chunks
from imr_fast.data.hashing import plain_signatures
from imr_fast.tasks.builtin import RuledTask

MOST = 2**20  # examples whose hashes go into a checkpoint

Seen = Mapping[str, Tensor]  # sorted int64 hashes, by their kind


def _kind(task: Task) -> str:
    return task.name if isinstance(task, RuledTask) and task.has_symmetric_groups else "plain"


def signatures(task: Task, part: Part) -> np.ndarray | None:
    """Hash each input, alike for the symmetries of one puzzle. Return None for a pytree."""
    if not part.is_one_array:
        return None
    if part.lengths is not None:  # without the padding, which depends on the other examples
        hashes = [
            plain_signatures(part.inputs[row : row + 1][:, :length])
            for row, length in enumerate(part.lengths)
        ]
    else:
        hash_rows = task.signatures if isinstance(task, RuledTask) else plain_signatures
        hashes = [hash_rows(rows) for _, rows in chunks(part.inputs)]
    found = np.concatenate(hashes).view(np.int64)
    return found + part.puzzles.identifiers if part.is_identified and part.puzzles else found


def distinct(task: Task, part: Part) -> Part:
    """Leave out the members of a group that have the first one's hash."""
    return part if _kind(task) == "plain" else part.select(part.bounds[:-1])


def seen_after(earlier: Seen, task: Task, part: Part) -> Seen:
    """Return the hashes that a model which knew `earlier` knows once it is trained on `part`."""
    part = distinct(task, part)
    new = signatures(task, part) if len(part) <= MOST else None
    if new is None:
        return earlier
    known = earlier.get(_kind(task), torch.zeros(0, dtype=torch.int64))
    return {**earlier, _kind(task): torch.from_numpy(np.union1d(known.numpy(), new))}


def count_seen(model: Any, task: Task, data: DataSet) -> int | None:
    """Count the examples that the model was trained on. Return None where nothing tells."""
    seen = provenance_of(model).trained_on.get(_kind(task))
    if seen is None:
        return None
    found = [signatures(task, part) for part in data.parts]
    known = [each for each in found if each is not None]
    return int(np.isin(np.concatenate(known), seen.numpy()).sum()) if known else None
