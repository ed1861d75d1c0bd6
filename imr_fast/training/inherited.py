"""The data of a fine-tuning that names none: the kind that its checkpoint was trained on."""

from typing import Any

from imr_fast.checkpoints.loading import training_record
from imr_fast.errors import InputError
from imr_fast.files import path_of
from imr_fast.tasks.sources import as_name
from imr_fast.training.settings import Settings
from imr_fast.training.supplied import IN_MEMORY

_SOURCES = ("data", "validation_data", "test_data")
# With the same counts, the same puzzles are held out of a file again.
_COUNTS = ("train_examples", "validation_examples", "test_examples")


def inherited_data(settings: Settings) -> dict[str, Any]:
    """Nothing for an upstream checkpoint, whose kind the preset knows."""
    if settings.method != "finetune" or settings.init is None:
        return {}
    earlier = training_record(settings.init).get("settings")
    if not isinstance(earlier, dict) or earlier.get("data") in (None, settings.data):
        return {}
    data = str(earlier["data"])
    if not (as_name(data) or data.startswith("hf://") or path_of(data).exists()):
        what = "data in memory" if data == IN_MEMORY else f"{data}, which is not here"
        raise InputError(f"{settings.init}: was trained on {what}; name the data with --data")
    return {name: earlier[name] for name in (*_SOURCES, *_COUNTS) if name in earlier}
