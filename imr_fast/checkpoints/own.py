"""Our checkpoint format: one safetensors file. docs/formats.md describes it."""

import dataclasses
import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from imr_fast.checkpoints.weights import assemble
from imr_fast.errors import InputError
from imr_fast.files import check_format, write_bytes
from imr_fast.models.base import Model
from imr_fast.models.deep_thinking import DeepThinking
from imr_fast.models.eqr import EqR

FORMAT = 1
_KINDS: dict[str, type[Model]] = {"eqr": EqR, "dt": DeepThinking}

Sections = dict[str, dict[str, Tensor]]  # "model", then "ema" and training's own if present


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def write(path: Path, model: nn.Module, sections: Sections, notes: dict[str, Any]) -> None:
    """Write the model with further `sections` of tensors and JSON `notes`, atomically."""
    kind = next((name for name, cls in _KINDS.items() if isinstance(model, cls)), None)
    if kind is None:
        raise InputError(
            f"save takes an EqR or a DeepThinking, not a {type(model).__name__}; "
            "store any other module through its state_dict()"
        )
    config = dataclasses.asdict(model.config)  # type: ignore[call-overload]
    if "noise" in config:
        config["noise"] = model.noise
    tensors = {
        f"{section}/{name}": tensor.detach().to("cpu", copy=True).contiguous()
        for section, content in {"model": model.state_dict(), **sections}.items()
        for name, tensor in content.items()
    }
    header = {
        "format": FORMAT,
        "kind": kind,
        "config": config,
        "crc32": _checksum(tensors),
        **notes,
    }
    write_bytes(path, safetensors.torch.save(tensors, {"imr_fast": json.dumps(header)}))


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a model that `load` can read. An earlier file survives a failed write."""
    while not isinstance(model, Model) and isinstance(
        inner := getattr(model, "_orig_mod", None) or getattr(model, "module", None), nn.Module
    ):
        model = inner  # out of torch.compile's and DDP's wrappers
    write(Path(path), model, {}, {})


def read(path: Path) -> tuple[Sections, dict[str, Any]]:
    """The tensors and the header of a checkpoint."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("imr_fast", "null"))
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise InputError(f"{path}: the checkpoint is damaged or incomplete ({error})") from error
    if not isinstance(header, dict):
        raise InputError(f"{path}: is a safetensors file, but imr_fast did not write it")
    check_format(header.get("format"), FORMAT, path)
    if header.get("crc32") != _checksum(tensors):
        raise InputError(f"{path}: the checkpoint is damaged (its checksum does not match)")
    sections: Sections = {}
    for key, tensor in tensors.items():
        section, _, name = key.partition("/")
        sections.setdefault(section, {})[name] = tensor
    return sections, header


def restore(sections: Sections, header: dict[str, Any], ema: bool) -> Model:
    kind, config = header.get("kind"), header.get("config")
    if not isinstance(kind, str) or kind not in _KINDS or not isinstance(config, dict):
        raise InputError(f"the checkpoint holds an unknown kind of model, {kind!r}")
    tensors = sections.get("model", {}) | (sections.get("ema", {}) if ema else {})
    try:
        return assemble(lambda: _KINDS[kind](**config), tensors)
    except TypeError as error:
        raise InputError(f"the checkpoint's sizes are damaged ({error})") from error
