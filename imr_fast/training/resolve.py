"""From a preset, a YAML file and single overrides to the settings in force."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from imr_fast import yamls
from imr_fast.errors import InputError, check_known, naming
from imr_fast.files import check_format, path_of
from imr_fast.names import is_code
from imr_fast.training.presets import PRESETS
from imr_fast.training.settings import NAMES, SIZES, Settings, conform

FORMAT = 1
SETTINGS_FILE = "settings.yaml"

# These describe one start of a run, and are not stored with it.
_FOR_ONE_START = ("out", "resume", "overwrite")
# These leave the sequence of updates as it is, up to rounding, so a resumed run may change them.
_FREE = {
    *_FOR_ONE_START,
    *("steps", "device", "backend", "lean", "micro_batch", "checkpoint_every", "log_every"),
    *("validate_every", "evaluate", "test_data", "test_examples", "test_depth"),
    *("cuda_graph", "stability_window", "tensorboard", "wandb"),
    *("data", "validation_data", "init"),  # they may have moved; the data's digest is checked
    *("model", "task"),  # the checkpoint itself says which they must be
}


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        text = path_of(path).read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as YAML: {error}") from error
    content = yamls.parse(text, path)
    if "format" in content:  # a run's own file, where a newer setting is absent since it was off
        content.setdefault("warmup_stages", None)
    check_format(content.pop("format", FORMAT), FORMAT, Path(path))
    values = {name.replace("-", "_"): value for name, value in content.items()}
    with naming(path):
        check_known(values, NAMES, "unknown setting")
        return check_types(values)


def check_types(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: conform(name, value) for name, value in values.items()}


def stored_form(settings: Settings) -> dict[str, Any]:
    values = dataclasses.asdict(settings)
    return {name: value for name, value in values.items() if name not in _FOR_ONE_START}


def to_yaml(settings: Settings) -> str:
    return yaml.safe_dump({"format": FORMAT, **stored_form(settings)}, sort_keys=False)


def resolve(
    given: Mapping[str, Any],
    stored: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Settings:
    """`given` over its preset; or, for a run that is resumed, over its `stored` settings.

    `defaults` count where no preset is named.
    """
    check_known(given, NAMES, "unknown setting")
    if stored is None:
        preset = given.get("preset", "quickstart")
        if not isinstance(preset, str) or preset not in PRESETS:
            raise InputError(f"unknown preset {preset!r}; there are {', '.join(PRESETS)}")
        defaults = {} if "preset" in given else defaults or {}
        return Settings(**{"preset": preset, **PRESETS[preset], **defaults, **given})
    before, settings = Settings(**stored), Settings(**{**stored, **given})
    # A model that was loaded or supplied has its own sizes, whatever the settings say.
    is_built = not any(is_code(each.model) or each.init for each in (before, settings))
    free = _FREE - {"model"} if is_built else _FREE | set(SIZES)
    for name in NAMES:
        if name not in free and getattr(settings, name) != getattr(before, name):
            raise InputError(
                f"{settings.out}: the run has {name} = {getattr(before, name)!r}, and cannot be "
                f"resumed with {getattr(settings, name)!r}"
            )
    return settings
