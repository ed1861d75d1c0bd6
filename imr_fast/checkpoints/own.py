"""Our checkpoint format: one safetensors file. docs/formats.md describes it."""

import contextlib
import dataclasses
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from imr_fast.core.reasoner import Trainable, trainable
from imr_fast.errors import InputError
from imr_fast.files import check_format, path_of, write_bytes
from imr_fast.models import FAMILIES, kind_of
from imr_fast.models.base import Model
from imr_fast.models.weights import assemble, fill
from imr_fast.names import name_of

FORMAT = 1
FOREIGN = "module"  # the kind of a model whose code is not ours
TRAINED_ON = "trained_on"  # the section of tasks/overlap.py's hashes

Sections = dict[str, dict[str, Tensor]]  # "model", then "ema" and training's own if present


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(name for name, tensor in tensors.items() if tensor.numel()):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def _header_checksum(header: dict[str, Any], tensors: Mapping[str, Tensor]) -> int:
    """Of all but the tensors' values. Release 1's files have none."""
    stated = {key: value for key, value in header.items() if key != "header_crc32"}
    layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    return zlib.crc32(json.dumps([stated, layout], sort_keys=True).encode())


def _describe(model: Trainable) -> tuple[str, dict[str, Any]]:
    if isinstance(model, Model):
        config = dataclasses.asdict(model.config)
        return str(kind_of(model)), config | ({"noise": model.noise} if "noise" in config else {})
    return FOREIGN, {"class": name_of(model)}  # only ever used in messages


def storable(model: Trainable) -> dict[str, Tensor]:
    weights = model.state_dict()
    if odd := [name for name, value in weights.items() if not isinstance(value, Tensor)]:
        raise InputError(f"the model's state holds {odd[0]}, and a checkpoint takes only tensors")
    return weights


def write(path: Path, model: Trainable, sections: Sections, notes: dict[str, Any]) -> None:
    """Write the model with further `sections` of tensors and JSON `notes`, atomically."""
    (kind, config), weights = _describe(model), storable(model)
    seen = getattr(model, "_trained_on", {})
    # Each name gets a copy, so tied weights need no mark.
    tensors = {
        f"{section}/{name}": tensor.detach().to("cpu", copy=True).contiguous()
        for section, content in {"model": weights, TRAINED_ON: seen, **sections}.items()
        for name, tensor in content.items()
    }
    header = {
        "format": FORMAT,
        "kind": kind,
        "config": config,
        "crc32": _checksum(tensors),
        **notes,
    }
    header["header_crc32"] = _header_checksum(header, tensors)
    write_bytes(path, safetensors.torch.save(tensors, {"imr_fast": json.dumps(header)}))


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a model that `load` can read. An earlier file survives a failed write."""
    write(path_of(path), trainable(model), {}, {})


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise InputError(f"{path}: the checkpoint is damaged or incomplete ({error})") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    with _opened(path) as file:
        return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


def is_ours(path: Path) -> bool:
    """Of a safetensors file."""
    with _opened(path) as file:
        return "imr_fast" in (file.metadata() or {})


def read_header(path: Path) -> dict[str, Any]:
    with _opened(path) as file:
        header = json.loads((file.metadata() or {}).get("imr_fast", "null"))
    if not isinstance(header, dict):
        raise InputError(f"{path}: is a safetensors file, but imr_fast did not write it")
    check_format(header.get("format"), FORMAT, path)
    return header


def read(path: Path) -> tuple[Sections, dict[str, Any]]:
    """The tensors and the header of a checkpoint."""
    header = read_header(path)
    tensors = {key: tensor.clone() for key, tensor in read_tensors(path).items()}
    of_header = _header_checksum(header, tensors)
    if (
        header.get("crc32") != _checksum(tensors)
        or header.get("header_crc32", of_header) != of_header
    ):
        raise InputError(f"{path}: the checkpoint is damaged (its checksum does not match)")
    sections: Sections = {}
    for key, tensor in tensors.items():
        section, _, name = key.partition("/")
        sections.setdefault(section, {})[name] = tensor
    return sections, header


def _weights(sections: Sections, ema: bool) -> dict[str, Tensor]:
    return sections.get("model", {}) | (sections.get("ema", {}) if ema else {})


def restore(
    sections: Sections,
    header: dict[str, Any],
    ema: bool,
    overrides: Mapping[str, Any] | None = None,
) -> Model:
    kind, config = header.get("kind"), header.get("config")
    if kind == FOREIGN and isinstance(config, dict):
        raise InputError(
            f"holds the weights of a {config.get('class')!r}, but not its code, and nothing that a "
            "file names is imported. Pass a module of that architecture as model=..., or on the "
            "command line --model package.module:factory"
        )
    if not isinstance(kind, str) or kind not in FAMILIES or not isinstance(config, dict):
        raise InputError(f"the checkpoint holds an unknown kind of model, {kind!r}")
    config = config | FAMILIES[kind].translate(overrides or {})
    try:
        model = assemble(lambda: FAMILIES[kind].model(**config), _weights(sections, ema))
    except TypeError as error:
        raise InputError(f"the checkpoint's sizes are damaged ({error})") from error
    vars(model)["_trained_on"] = sections.get(TRAINED_ON, {})
    return model


def restore_into(model: Trainable, sections: Sections, ema: bool) -> Trainable:
    fill(model, _weights(sections, ema))
    vars(model)["_trained_on"] = sections.get(TRAINED_ON, {})
    return model
