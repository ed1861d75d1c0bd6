"""`load`: from any checkpoint to its model. A file is told by its content, not by its name."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, cast, overload

import torch
from torch import nn

from imr_fast.checkpoints import import_dt, import_eqr
from imr_fast.checkpoints.format import build_model, fill_model, read_checkpoint, read_run_record
from imr_fast.checkpoints.import_huginn import is_language_model, load_language_model
from imr_fast.checkpoints.safe_pickle import ZIP
from imr_fast.checkpoints.weights import (
    BUNDLED,
    IN_OUR_RUN,
    ForeignCheckpoint,
    Source,
    Tensors,
    assume,
    fill,
    locate,
    weights_for,
)
from imr_fast.core.model import Trainable, info_of, set_provenance, trainable
from imr_fast.core.tensors import check_device
from imr_fast.errors import InputError, naming
from imr_fast.files import checkpoint_header, parse_yaml, path_of, read_yaml
from imr_fast.models.base import Model

M = TypeVar("M", bound=nn.Module)
Overrides = Mapping[str, Any] | str | os.PathLike[str] | None

# Each returns the model in another project's file, or None if the file is not of its family.
IMPORTERS = (import_eqr.import_eqr, import_dt.import_dt)
# By the kind of one of our own files: from a user's overrides to the constructor's keywords.
TRANSLATORS = {"eqr": import_eqr.translate, "hrm": import_eqr.translate, "dt": import_dt.translate}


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
    """Read our checkpoint or another project's. Nothing that a file names is imported or called.

    Args:
        source: A file, a run's folder, hf://owner/repo/file, or a bundled model's name. A language
            model is a folder in the Hub's layout, or its name on the Hub.
        device: By default the CPU, or where `model` is.
        dtype: That of the arithmetic; by default float32, or that of `model`. The parameters of
            EqR, TRM, HRM and Deep Thinking stay float32 under a 16-bit one.
        ema: Take the averaged weights where there are any, in the file or beside it.
        config: Settings that override the checkpoint's, under our names or upstream's, such as
            {"L_cycles": 4} or {"group_norm": True}; or a YAML file of them.
        model: A module to fill, from our checkpoint or from its plain state dict in any wrapper.
            Your own model's checkpoint needs one.

    Returns:
        The model, in eval mode. It remembers the readout, burn-in and task that it was trained
        with, and all that loading had to guess. Each guess is also a warning.
    """
    place = None if device is None else check_device(device)
    overrides = overrides_of(config)
    if model is not None and overrides:
        raise InputError("config cannot change a model that is passed in; build it that way")
    if _is_language_model(source):
        if model is not None:
            raise InputError(f"{source}: is a whole language model, so load it without model=")
        return load_language_model(source, overrides, dtype).to(place)

    given = None if model is None else trainable(model)
    path = locate(source)
    if _is_ours(path):
        loaded = _load_ours(path, given, overrides, ema=ema)
    else:
        with naming(path):
            file = ForeignCheckpoint(source, path, ema=ema, overrides=overrides)
            loaded = _load_foreign(file, given)
    if path.name not in IN_OUR_RUN and path_of(source) in path.parents:
        assume(loaded, f"{source}: taking the checkpoint {path.name}")

    if dtype is None and given is None and isinstance(loaded, Model):
        dtype = torch.float32
    if dtype is not None and info_of(loaded).has_compute_in:
        cast(Model, loaded).compute_in(dtype)
    elif dtype is not None:
        loaded.to(dtype)
    return (loaded if model is None else model).to(place).eval()


def _is_language_model(source: Source) -> bool:
    """A TRM that was published in the Hub's layout has a config.json too."""
    if str(source).removesuffix(":") in BUNDLED or not is_language_model(source):
        return False
    return not import_eqr.holds_arch(path_of(source) / "config.json")


def _is_ours(path: Path) -> bool:
    """Tell our checkpoint from another project's, and refuse a file that is neither."""
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith(ZIP):
        return False
    if start[8:9] == b"{":  # safetensors: the length of its header, and then JSON
        return checkpoint_header(path) is not None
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


def _load_ours(
    path: Path, given: Trainable | None, overrides: dict[str, Any], *, ema: bool
) -> Trainable:
    checkpoint = read_checkpoint(path)
    with naming(path):
        if checkpoint.kind in TRANSLATORS:
            overrides = TRANSLATORS[checkpoint.kind](overrides)
        if given is None:
            return build_model(checkpoint, ema=ema, overrides=overrides)
        fill_model(given, checkpoint, ema=ema)
    if checkpoint.is_of_another_module(given, ema=ema):
        assume(
            given,
            f"{path.name}: the module differs from the saved one in its layers or in plain values, "
            "such as a number that it closes over. Only weights are stored, so its own are used",
        )
    return given


def _load_foreign(file: ForeignCheckpoint, given: Trainable | None) -> Trainable:
    model: Trainable | None = None
    if given is None or isinstance(given, Model):
        model = next(filter(None, (importer(file) for importer in IMPORTERS)), None)
    if given is not None:
        fill(given, weights_for(given, file) if model is None else model.state_dict())
        model = given
    if model is None:
        raise InputError(
            "imr_fast did not write it, and it is not a checkpoint of EqR, TRM, HRM or Deep "
            "Thinking. If it holds your own model's weights, pass that model as model=..., or "
            "on the command line --model package.module:factory"
        )
    set_provenance(model, file.provenance)
    return model


def is_inline(text: str) -> bool:
    """Tell whether the text holds settings, and does not name a file of them."""
    is_file = os.path.isfile(path_of(text))  # noqa: PTH113 (Path raises for a long name)
    return ("=" in text or text.startswith("{")) and not is_file


def overrides_of(given: Overrides) -> dict[str, Any]:
    """Return the settings in a mapping, in NAME=VALUE,NAME=VALUE, in JSON, or in a YAML file."""
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    if isinstance(given, str) and is_inline(given):
        text = given if given.startswith("{") else "{" + given.replace("=", ": ") + "}"
        return parse_yaml(text, f"config {given!r}")
    if not isinstance(given, str | os.PathLike) or not path_of(given).is_file():
        raise InputError(f"config {given!r} is neither NAME=VALUE, a mapping nor a YAML file")
    return read_yaml(path_of(given))


def training_record(source: Source) -> dict[str, Any]:
    """Return what our trainer noted in a checkpoint. It is empty for any other."""
    if _is_language_model(source):
        return {}
    path = locate(source)
    return read_run_record(path) if _is_ours(path) else {}


def adam_moments(source: Source) -> Tensors:
    """Return a checkpoint's Adam state by weight: all of ours, or a Deep Thinking head's."""
    if _is_language_model(source):
        return {}
    path = locate(source)
    if not _is_ours(path):
        with naming(path):
            return import_dt.head_moments(ForeignCheckpoint(source, path, ema=False, overrides={}))
    if read_run_record(path).get("settings", {}).get("optimizer") != "adam":
        return {}
    return read_checkpoint(path).sections.get("optimizer", {})
