"""What a call hands the trainer beside plain settings: its own model, task and data.

Only the call can name code. Settings from a file keep such a name as text, for messages.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from torch import nn

from imr_fast import names, randomness, tasks
from imr_fast.core.reasoner import Trainable, trainable
from imr_fast.core.task import Task
from imr_fast.data.dataset import DataSet
from imr_fast.data.memory import from_memory
from imr_fast.errors import InputError
from imr_fast.training.presets import PRESETS
from imr_fast.training.settings import Settings

IN_MEMORY = "<in memory>"
_SOURCES = {"data": "train", "validation_data": "validation", "test_data": "test"}
_OWN_DEPTHS = ("depth", "grad_steps", "burn_in", "lean")


@dataclass
class Supplied:
    model: Trainable | None = None
    task: Task | None = None
    data: dict[str, DataSet] = field(default_factory=dict)  # by the setting's name

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """What takes the place of the default preset's values."""
        found: dict[str, Any] = {}
        for source, split in _SOURCES.items():
            if source in self.data:
                found[f"{split}_examples"] = len(self.data[source])
        if self.model is None:
            return found
        own = {name: getattr(self.model, name, None) for name in _OWN_DEPTHS}
        found |= {name: value for name, value in own.items() if isinstance(value, int)}
        found["lean"] = False if found.get("lean") is False else None
        depth = given.get("depth", found.get("depth"))
        if isinstance(depth, int):
            usual = PRESETS["quickstart"] | found
            found["grad_steps"] = min(depth, usual["grad_steps"])
            found["test_depth"] = max(128, 2 * depth)
        return found | {"noise": 0.0, "train_examples": None, "test_examples": None}

    def check_complete(self, settings: Settings) -> None:
        """Refuse settings that name what the call did not bring."""
        for source in _SOURCES:
            if getattr(settings, source) == IN_MEMORY and source not in self.data:
                raise InputError(f"the run's {source} was given in memory; pass {source}=... again")
        if names.is_code(settings.task) and self.task is None:
            raise not_imported("task", settings.task)


def not_imported(what: str, name: str) -> InputError:
    return InputError(
        f"the {what} is {name!r}, and nothing that a file names is imported. Pass it as "
        f"{what}=..., or on the command line --{what} package.module:name"
    )


def take(called: Mapping[str, Any], seed: int) -> tuple[dict[str, Any], Supplied]:
    """The call's settings with text in place of each object, and the objects."""
    values, supplied = dict(called), Supplied()
    for source in _SOURCES:
        if not isinstance(values.get(source), str | PathLike | None):
            supplied.data[source], values[source] = from_memory(values[source]), IN_MEMORY
    if names.is_code(model := values.get("model", "")):
        with randomness.seeded(seed):
            supplied.model = trainable(names.build(str(model), nn.Module))
    elif not isinstance(model, str):
        supplied.model = trainable(model)
        values["model"] = names.name_of(supplied.model)
    if (task := values.pop("task", None)) is not None:
        supplied.task = tasks.named(task)
        is_text = isinstance(task, str) or supplied.task is None
        values["task"] = task if is_text else tasks.name_of(supplied.task or Task())
    return values, supplied
