"""The built-in tasks, and telling which one some data is."""

import math

from torch import Tensor

from imr_fast import names, randomness
from imr_fast.core.task import Task
from imr_fast.data.dataset import DataSet, Part
from imr_fast.errors import InputError
from imr_fast.tasks.builtin import RuledTask
from imr_fast.tasks.mazes.task import MazeImages, MazeTokens, Pixels
from imr_fast.tasks.prefix_sums import PrefixSums
from imr_fast.tasks.sudoku.task import Sudoku
from imr_fast.tasks.tokens.task import Classes

TASKS: dict[str | None, type[Task]] = {
    task._name: task for task in (Sudoku, MazeTokens, MazeImages, Pixels, PrefixSums, Classes)
}
Asked = Task | type[Task] | str | None


def name_of(task: Task) -> str:
    return task._name or (Classes._name if type(task) is Task else names.name_of(task))


def named(asked: Asked) -> Task | None:
    """None for "auto". A package.module:name is imported, so it must not come from a file."""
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


def _examples(part: Part) -> list[tuple[Tensor, Tensor]]:
    with randomness.seeded(0):
        x, target = part.batch(part.sample())
    return list(zip(x, target, strict=True)) if isinstance(x, Tensor) else []


def choose(task: Task | None, data: DataSet, model: object = None) -> tuple[Task, str]:
    """The task to use, and a phrase that says why."""
    if getattr(model, "_puzzles", 1) > 1:
        if isinstance(task, RuledTask):
            raise InputError(f"the task {task._name} takes no puzzle identifiers; pass classes")
        if task is None:
            return Classes(), "task classes, since the model has an embedding for each puzzle"
    if task is not None:
        if isinstance(task, RuledTask):
            examples = _examples(data.parts[0])
            if not (examples and task.has_shape(*examples[0])):
                raise InputError(f"{data.name}: does not have the shape and tokens of {task.title}")
        return task, f"task {name_of(task)}, as given"
    if data.task is not None:
        return TASKS[data.task](), f"task {data.task}"
    examples = [example for part in data.parts for example in _examples(part)]
    for name, kind in TASKS.items():
        task = kind()
        if isinstance(task, RuledTask) and examples and all(task.obeys(*e) for e in examples):
            return task, f"assumed task {name}, since the data obeys the rules of {task.title}"
    name = getattr(model, "_task", None)
    name = name if isinstance(name, str) and name in TASKS else Classes._name
    return TASKS[name](), f"assumed task {name}, since the data is neither Sudoku nor mazes"


def as_in_release_1(data: DataSet) -> str | None:
    """Its runs recorded no task. One that is resumed keeps the guess from shapes that it had."""
    shape = data.parts[0].inputs.shape
    side = math.isqrt(shape[-1])
    is_sudoku = shape[1:] == (side * side,) and side in (4, 6, 9) and data.classes == side + 2
    return Sudoku._name if is_sudoku else None
