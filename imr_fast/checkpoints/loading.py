"""Reading a checkpoint, and telling its format by its content."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, overload

import torch
from torch import nn

from imr_fast.checkpoints import own
from imr_fast.checkpoints.archive import read_archive
from imr_fast.checkpoints.finding import IN_OUR_RUN, Source, beside, locate
from imr_fast.core.reasoner import Trainable, trainable
from imr_fast.errors import InputError, naming
from imr_fast.files import begins_with, path_of
from imr_fast.models import FAMILIES
from imr_fast.models.base import Model, check_device
from imr_fast.models.family import Upstream
from imr_fast.models.overrides import Overrides, overrides_of

M = TypeVar("M", bound=nn.Module)
_ZIP = b"PK\x03\x04"


def is_upstream(path: Path) -> bool:
    """Whether the file is another project's, or else ours. What is no checkpoint is refused."""
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith(_ZIP):
        return True
    if start[8:9] == b"{":
        return not own.is_ours(path)
    if not start:
        cause = "the file is empty"
    elif start.startswith(b"version https://git-lfs"):
        cause = "this is a Git LFS pointer, not the checkpoint; run `git lfs pull`"
    elif b"<html" in start.lower() or b"<!doctype" in start.lower():
        cause = "this is a web page, not a checkpoint; download the raw file"
    elif start.startswith(b"\x80"):
        cause = "this is a bare pickle or a checkpoint from before torch 1.6; save it again"
    else:
        cause = "this is not a checkpoint, or it is damaged"
    raise InputError(f"{path}: {cause}")


def _content(path: Path) -> dict[str, Any]:
    content = read_archive(path) if begins_with(path, _ZIP, 4) else own.read_tensors(path)
    return content if isinstance(content, dict) else {}


def _import_upstream(path: Path, source: Source, ema: bool, overrides: dict[str, Any]) -> Model:
    file = Upstream(_content(path), partial(beside, source, path), ema, overrides)
    for family in FAMILIES.values():
        if (model := family.read(file)) is not None:
            return model
    raise InputError(
        "imr_fast did not write it, and it is not a checkpoint of EqR, TRM, HRM or Deep Thinking"
    )


@overload
def load(
    source: Source,
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    ema: bool = True,
    config: Overrides = None,
    model: None = None,
) -> Model: ...
@overload
def load(
    source: Source,
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    ema: bool = True,
    config: Overrides = None,
    model: M,
) -> M: ...
def load(
    source: Source,
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    ema: bool = True,
    config: Overrides = None,
    model: nn.Module | None = None,
) -> nn.Module:
    """Read our checkpoint or an upstream one, and return its model in eval mode.

    Nothing named in the file is imported or called.

    Args:
        device: By default the CPU, or where `model` is.
        dtype: That of the arithmetic; by default float32, or that of `model`. A built-in model's
            parameters stay float32 under a 16-bit one.
        ema: Take the averaged weights where the file has them.
        config: Settings that override the checkpoint's, under our names or upstream's, such as
            {"L_cycles": 4} or {"group_norm": True}; or a YAML file of them.
        model: A module to fill and return. Your own model's checkpoint needs one.
    """
    place = None if device is None else check_device(device)
    path, inner = locate(source), None if model is None else trainable(model)
    stored, overrides = None if is_upstream(path) else own.read(path), overrides_of(config)
    if path.name not in IN_OUR_RUN and path_of(source) in path.parents:
        warnings.warn(f"{source}: taking the checkpoint {path.name}", stacklevel=2)
    upstream = partial(_import_upstream, path, source, ema, overrides)
    with naming(path):
        if inner is None:
            inner = own.restore(*stored, ema, overrides) if stored else upstream()
            dtype = dtype or torch.float32
        elif overrides:
            raise InputError("config cannot change a model that is passed in; build it that way")
        else:
            own.restore_into(inner, stored[0] if stored else _sections(upstream()), ema)
    if dtype is not None:
        getattr(inner, "compute_in", inner.to)(dtype)
    return (inner if model is None else model).to(place).eval()


def _sections(model: Trainable) -> own.Sections:
    return {"model": model.state_dict()}


def training_record(source: Source) -> dict[str, Any]:
    """What the trainer noted in a checkpoint. Empty for any other."""
    path = locate(source)
    run = None if is_upstream(path) else own.read_header(path).get("run")
    return run if isinstance(run, dict) else {}


def adam_moments(source: Source) -> dict[str, torch.Tensor]:
    """The Adam state in a checkpoint, by weight: all of ours, and the head's of an upstream one."""
    path = locate(source)
    if not is_upstream(path):
        sections, header = own.read(path)
        from_adam = header.get("run", {}).get("settings", {}).get("optimizer") == "adam"
        return sections.get("optimizer", {}) if from_adam else {}
    with naming(path):
        content = _content(path)
        return {
            k: v for family in FAMILIES.values() for k, v in family.head_moments(content).items()
        }
