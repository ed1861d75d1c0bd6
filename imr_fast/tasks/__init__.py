"""The built-in tasks, and telling which one some data is."""

from typing import Any

from torch import Tensor

from imr_fast import names
from imr_fast.core.model import info_of
from imr_fast.core.noise import seeded
from imr_fast.core.task import Task
from imr_fast.data.dataset import DataSet, Part
from imr_fast.errors import InputError
from imr_fast.tasks.builtin import BuiltinTask, Classes, RuledTask, traits, validity
from imr_fast.tasks.mazes.task import MazeImages, MazeTokens, Pixels
from imr_fast.tasks.prefix_sums import PrefixSums
from imr_fast.tasks.sudoku.task import NanoTrmSudoku, Sudoku
from imr_fast.tasks.text import Text

__all__ = ["TASKS", "BuiltinTask", "Pixels", "choose", "name_of", "named", "traits", "validity"]

TASKS: dict[str | None, type[BuiltinTask]] = {
    task.name: task
    for task in (Sudoku, NanoTrmSudoku, MazeTokens, MazeImages, Pixels, PrefixSums, Classes, Text)
}
Asked = Task | type[Task] | str | None


def name_of(task: Task) -> str:
    """Return a built-in task's name, or package.module:Class for a user's."""
    if isinstance(task, BuiltinTask):
        return task.name
    return Classes.name if type(task) is Task else names.name_of(task)


def named(asked: Asked) -> Task | None:
    """Return the task that a caller asks for, or None for "auto".

    A package.module:name is imported, so it must not come from a file.
    """
    if isinstance(asked, type) and issubclass(asked, Task):
        return asked()
    if asked is None or isinstance(asked, Task):
        return asked
    if names.is_code(asked):
        return names.build(asked, Task)
    if not isinstance(asked, str) or asked not in ("auto", *TASKS):
        raise InputError(
            f"task must be an imr_fast.Task, package.module:name, or one of "
            f"auto, {', '.join(map(str, TASKS))}; not {asked!r}"
        )
    return None if asked == "auto" else TASKS[asked]()


def _sample(part: Part) -> tuple[Any, Tensor]:
    with seeded(0):
        return part.batch(part.sample())


def choose(task: Task | None, data: DataSet, model: Any = None) -> tuple[Task, str]:
    """Return the task to use, and a phrase that says why.

    It is the one that was asked for, or that the source names, or whose rules a sample obeys.
    """
    info = info_of(model)
    if info.puzzle_embeddings > 1:
        if isinstance(task, RuledTask):
            raise InputError(f"the task {task.name} takes no puzzle identifiers; pass classes")
        if task is None:
            return Classes(), "task classes, since the model has an embedding for each puzzle"
    if isinstance(task, RuledTask):
        x, target = _sample(data.parts[0])
        if not (isinstance(x, Tensor) and task.has_shape(x, target)):
            seen = f"is {data.format}, which " if data.format else ""
            raise InputError(
                f"{data.name}: {seen}does not have the shape and tokens of {task.title}"
            )
    if task is not None:
        return task, f"task {name_of(task)}, as given"
    if data.task is not None or info.task == Text.name:
        name = data.task or Text.name
        return TASKS[name](), f"task {name}"
    samples = [_sample(part) for part in data.parts]
    for kind in TASKS.values():
        task = kind()
        if isinstance(task, RuledTask) and all(
            isinstance(x, Tensor) and task.obeys(x, target) for x, target in samples
        ):
            return task, f"assumed task {task.name}, since the data obeys the rules of {task.title}"
    name = info.task or Classes.name
    return TASKS[name](), f"assumed task {name}, since the data is neither Sudoku nor mazes"
