"""Finding a checkpoint, and telling its format by its content."""

import os
from pathlib import Path
from typing import Any, TypeVar, overload

import torch
from torch import nn

from imr_fast.checkpoints import own
from imr_fast.checkpoints.archive import read_archive
from imr_fast.core.reasoner import Trainable, trainable
from imr_fast.errors import InputError, naming
from imr_fast.files import download, path_of
from imr_fast.models import FAMILIES
from imr_fast.models.base import Model, check_device

M = TypeVar("M", bound=nn.Module)
Source = str | os.PathLike[str]
BUNDLED = {path.stem: path for path in sorted(Path(__file__).parent.glob("bundled/*.safetensors"))}
_IN_A_RUN = ("best.safetensors", "last.safetensors")


def locate(source: Source) -> Path:
    """The file behind a path, a run folder, hf://owner/repo/file or a bundled model's name."""
    if isinstance(source, str) and (name := source.removesuffix(":")) in BUNDLED:
        if Path(source).is_file() or any(Path(source, each).is_file() for each in _IN_A_RUN):
            raise InputError(
                f"{source}: is both a bundled model and a path here; write ./{name} for the path, "
                f"or {name}: for the bundled model"
            )
        return BUNDLED[name]
    if str(source).startswith("hf://"):
        return download(str(source))
    path = path_of(source)
    if path.is_dir():
        for name in _IN_A_RUN:
            if (path / name).is_file():
                return path / name
        raise InputError(f"{path}: is a folder with no best.safetensors or last.safetensors")
    if not path.is_file():
        raise InputError(f"{path}: no such checkpoint (bundled: {', '.join(BUNDLED)})")
    return path


def is_upstream(path: Path) -> bool:
    """Whether the file is torch's zip archive, or else ours. Anything else is refused."""
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith(b"PK\x03\x04"):
        return True
    if start[8:9] == b"{":
        return False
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


def _import_upstream(path: Path, source: Source, ema: bool) -> Model:
    def beside(name: str) -> Path:
        if str(source).startswith("hf://"):
            download(f"{str(source).rpartition('/')[0]}/{name}")
        return path.with_name(name)

    content = read_archive(path)
    for family in FAMILIES.values() if isinstance(content, dict) else ():
        if (model := family.read(content, ema, beside)) is not None:
            return model
    raise InputError("this is not a checkpoint of EqR, TRM or Deep Thinking")


@overload
def load(
    source: Source,
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    ema: bool = True,
    model: None = None,
) -> Model: ...
@overload
def load(
    source: Source,
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    ema: bool = True,
    model: M,
) -> M: ...
def load(
    source: Source,
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    ema: bool = True,
    model: nn.Module | None = None,
) -> nn.Module:
    """Read our checkpoint or an upstream one, and return its model in eval mode.

    Nothing named in the file is imported or called.

    Args:
        device: By default the CPU, or where `model` is.
        dtype: That of the arithmetic; by default float32, or that of `model`. A built-in model's
            parameters stay float32 under a 16-bit one.
        ema: Take the averaged weights where the file has them.
        model: A module to fill and return. Your own model's checkpoint needs one.
    """
    place = None if device is None else check_device(device)
    path, inner = locate(source), None if model is None else trainable(model)
    stored = None if is_upstream(path) else own.read(path)
    with naming(path):
        if inner is None:
            inner = own.restore(*stored, ema) if stored else _import_upstream(path, source, ema)
            dtype = dtype or torch.float32
        else:
            sections = stored[0] if stored else _sections(_import_upstream(path, source, ema))
            own.restore_into(inner, sections, ema)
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
        content = read_archive(path)
        return {
            k: v for family in FAMILIES.values() for k, v in family.head_moments(content).items()
        }
