"""Telling which examples a model was trained on, by a hash of each input."""

import numpy as np
import torch
from torch import Tensor

from imr_fast.core.task import Task
from imr_fast.data.dataset import DataSet, Part, chunks
from imr_fast.data.splitting import plain_signatures
from imr_fast.tasks.builtin import RuledTask

MOST = 2**20  # examples whose hashes go into a checkpoint

Seen = dict[str, Tensor]  # sorted int64 hashes, by their kind


def _kind(task: Task) -> str:
    return str(task._name) if isinstance(task, RuledTask) and task.has_symmetric_groups else "plain"


def signatures(task: Task, part: Part) -> np.ndarray | None:
    """Equal for the task's symmetries of one puzzle. None unless the inputs are one array."""
    if part.labels is None or not isinstance(part.inputs[:1], np.ndarray):
        return None
    of_rows = task.signatures if isinstance(task, RuledTask) else plain_signatures
    found = np.concatenate([of_rows(rows) for _, rows in chunks(part.inputs)]).view(np.int64)
    return found + part.puzzles.identifiers if part.is_identified and part.puzzles else found


def distinct(task: Task, part: Part) -> Part:
    """Without the members of a group that have the first one's hash."""
    return part if _kind(task) == "plain" else part.select(part.bounds[:-1])


def seen_after(earlier: Seen, task: Task, part: Part) -> Seen:
    """Of a model that knew `earlier`, once it is trained on `part`."""
    part = distinct(task, part)
    if len(part) > MOST or (new := signatures(task, part)) is None:
        return earlier
    known = earlier.get(_kind(task), torch.zeros(0, dtype=torch.int64))
    return earlier | {_kind(task): torch.from_numpy(np.union1d(known.numpy(), new))}


def count_seen(model: object, task: Task, data: DataSet) -> int | None:
    """None where nothing tells."""
    if (seen := getattr(model, "_trained_on", {}).get(_kind(task))) is None:
        return None
    found = [signatures(task, part) for part in data.parts]
    known = [each for each in found if each is not None]
    return int(np.isin(np.concatenate(known), seen.numpy()).sum()) if known else None
