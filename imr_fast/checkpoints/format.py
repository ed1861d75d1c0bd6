"""Our checkpoint: one safetensors file with a JSON header. docs/formats.md describes it."""

import contextlib
import dataclasses
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from imr_fast import migrate
from imr_fast.checkpoints.import_huginn import is_language_model, load_language_model
from imr_fast.checkpoints.safe_pickle import TensorFile
from imr_fast.checkpoints.weights import Tensors, assemble, assume, fill
from imr_fast.core.identity import model_identity
from imr_fast.core.model import (
    Provenance,
    Trainable,
    check_saveable,
    info_of,
    newly_owned_keys,
    provenance_of,
    roles_of,
    set_provenance,
    trainable,
    untie_head,
)
from imr_fast.errors import InputError, naming
from imr_fast.files import check_format, checkpoint_header, path_of, write_bytes
from imr_fast.models import FAMILIES, kind_of
from imr_fast.models.base import Model
from imr_fast.names import name_of

FORMAT = 2
MODULE = "module"  # the kind of a model whose code is the user's
HEAD = "head"  # the kind of a file that holds only the head of a large model

Sections = dict[str, Tensors]  # "model" and "ema", and training's "optimizer" and "slots"


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """What one of our files holds, in the newest format.

    Attributes:
        kind: The name of a built-in family, or MODULE, or HEAD.
        config: A family's sizes; a module's class, for messages; or where a head's base came from.
        provenance: How the model was trained, and is to be read.
        sections: The tensors, by section and name.
        run: The trainer's own record, if a trainer wrote the file.
        model_sha256: The identity of the model with its averaged weights.
        base_sha256: For a head, the identity of the model that it belongs on.
        lacks_closures: Whether it is from before a module owned all that its parts close over.
    """

    kind: str
    config: dict[str, Any]
    provenance: Provenance
    sections: Sections
    run: dict[str, Any] | None = None
    model_sha256: str | None = None
    base_sha256: str | None = None
    lacks_closures: bool = False

    def weights(self, *, ema: bool) -> Tensors:
        """Return the model's weights; with `ema`, the averaged ones wherever there are any."""
        averaged = self.sections.get("ema", {}) if ema else {}
        return self.sections.get("model", {}) | averaged

    def is_of_another_module(self, filled: nn.Module, *, ema: bool) -> bool:
        """Tell whether a user's module differs from the saved one, though it has its weights."""
        if self.kind != MODULE or not self.model_sha256 or (self.sections.get("ema") and not ema):
            return False
        if any(isinstance(layer, LazyModuleMixin) for layer in filled.modules()):
            return False  # such a layer gets its class and its sizes only in its first call
        dtypes = {weight.dtype for weight in self.weights(ema=ema).values()}
        is_rounded = dtypes != {weight.dtype for weight in filled.state_dict().values()}
        return not is_rounded and model_identity(filled) != self.model_sha256


# Writing


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a model to one safetensors file that `load` can read.

    The file keeps how the model was trained. Of a language model it holds only the head, and names
    the rest. An earlier file at the path survives a failed write.

    Args:
        model: A built-in model, an `ImR`, or another Reasoner that is an nn.Module.
        path: The file. Its folder is made if need be.
    """
    write_checkpoint(path_of(path), trainable(model))


def storable_weights(model: Trainable) -> Tensors:
    """Return the weights that a checkpoint of the model holds, or refuse a model that has none."""
    check_saveable(model)
    weights = model.state_dict(keep_vars=True)
    for name, value in weights.items():
        if not isinstance(value, Tensor):
            raise InputError(f"the model's state holds {name}, and a checkpoint takes only tensors")
    if info_of(model).head_only:
        head = roles_of(model)["head"]
        weights = {name: weight for name, weight in weights.items() if weight in head}
    return {name: weight.detach() for name, weight in weights.items()}


def write_checkpoint(
    path: Path,
    model: Trainable,
    *,
    sections: Sections | None = None,
    run: dict[str, Any] | None = None,
    base_sha256: str | None = None,
) -> None:
    """Write the model atomically, with a trainer's further `sections` and its JSON record `run`.

    Args:
        base_sha256: The identity of a language model's base, if the caller has it at hand.
    """
    provenance = dict(vars(provenance_of(model)))
    trained_on = provenance.pop("trained_on")
    sections = {"model": storable_weights(model), "trained_on": trained_on, **(sections or {})}
    tensors = {
        # Each name gets a copy, so tied weights need no mark.
        f"{section}/{name}": tensor.detach().to("cpu", copy=True).contiguous()
        for section, content in sections.items()
        for name, tensor in content.items()
    }
    header = {"format": FORMAT, **_describe(model), "provenance": provenance}
    if header["kind"] == HEAD:
        base_sha256 = base_sha256 or model_identity(model, head=False)
        header["base_sha256"] = base_sha256
    with _standing_in(model, sections.get("ema", {})):
        header["model_sha256"] = model_identity(model, base_sha256=base_sha256)
    if run is not None:
        header["run"] = run
    header["crc32"] = _checksum(tensors)
    header["header_crc32"] = _header_checksum(header, tensors)
    write_bytes(path, safetensors.torch.save(tensors, {"imr_fast": json.dumps(header)}))


def _describe(model: Any) -> dict[str, Any]:
    if info_of(model).head_only:
        return {"kind": HEAD, "config": model.base}
    if not isinstance(model, Model):
        return {"kind": MODULE, "config": {"class": name_of(model)}}
    config = dataclasses.asdict(model.config)
    if "noise" in config:
        config["noise"] = model.noise  # which a user may have set since
    return {"kind": kind_of(model), "config": config}


@contextlib.contextmanager
def _standing_in(model: nn.Module, weights: Tensors) -> Iterator[None]:
    """Let the model hold other values for a while, without writing to its own."""
    tensors = model.state_dict(keep_vars=True)
    own = {name: tensors[name].data for name in weights}
    try:
        for name, values in weights.items():
            tensors[name].data = values.to(own[name])
        yield
    finally:
        for name, values in own.items():
            tensors[name].data = values


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(name for name, tensor in tensors.items() if tensor.numel()):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def _header_checksum(header: dict[str, Any], tensors: Mapping[str, Tensor]) -> int:
    """Return a checksum of all but the tensors' values."""
    stated = {key: value for key, value in header.items() if key != "header_crc32"}
    layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    return zlib.crc32(json.dumps([stated, layout], sort_keys=True).encode())


# Reading


def read_run_record(path: Path) -> dict[str, Any]:
    """Return the trainer's record without reading any tensor. It is empty if there is none."""
    with _trusting_the_header(path):
        return dict(migrate.upgrade_checkpoint(_stored_header(path)).get("run", {}))


def read_checkpoint(path: Path) -> Checkpoint:
    """Read one of our files, of any format so far, and verify its checksums."""
    header = _stored_header(path)
    with naming(path):
        tensors = TensorFile(path).content
    of_header = _header_checksum(header, tensors)
    is_intact = header.get("header_crc32", of_header) == of_header
    if not is_intact or header.get("crc32") != _checksum(tensors):
        raise InputError(f"{path}: the checkpoint is damaged (its checksum does not match)")
    sections: Sections = {}
    for key, tensor in tensors.items():
        section, _, name = key.partition("/")
        sections.setdefault(section, {})[name] = tensor
    with _trusting_the_header(path):
        header = migrate.upgrade_checkpoint(header)
        known = header["provenance"] | {"trained_on": sections.pop("trained_on", {})}
        known["assumptions"] = tuple(known.get("assumptions", ()))
        return Checkpoint(
            kind=str(header["kind"]),
            config=dict(header["config"]),
            provenance=Provenance(**known),
            sections=sections,
            run=header.get("run"),
            model_sha256=header.get("model_sha256"),
            base_sha256=header.get("base_sha256"),
            lacks_closures=header.get("lacks_closures", False),
        )


def _stored_header(path: Path) -> dict[str, Any]:
    header = checkpoint_header(path)
    if header is None:
        raise InputError(f"{path}: is a safetensors file, but imr_fast did not write it")
    check_format(header.get("format"), FORMAT, path)
    return header


@contextlib.contextmanager
def _trusting_the_header(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path}: the checkpoint's header is damaged ({error!r})") from error


def build_model(
    checkpoint: Checkpoint, *, ema: bool, overrides: Mapping[str, Any] | None = None
) -> Trainable:
    """Return the checkpoint's model. It takes over the tensors, so build only one from each read.

    Args:
        overrides: Keywords of the model's constructor, in place of the stored ones.
    """
    config = checkpoint.config
    if checkpoint.kind == MODULE:
        raise InputError(
            f"holds the weights of a {config.get('class')!r}, but not its code, and nothing that a "
            "file names is imported. Pass a module of that architecture as model=..., or on the "
            "command line --model package.module:factory"
        )
    if checkpoint.kind == HEAD:
        return fill_model(_load_base(config, overrides or {}), checkpoint, ema=ema)
    if checkpoint.kind not in FAMILIES:
        raise InputError(f"the checkpoint holds an unknown kind of model, {checkpoint.kind!r}")
    kind = FAMILIES[checkpoint.kind].model
    sizes = {**config, **(overrides or {})}
    try:
        model = assemble(lambda: kind(**sizes), checkpoint.weights(ema=ema))
    except TypeError as error:
        raise InputError(f"the checkpoint's sizes are damaged ({error})") from error
    set_provenance(model, checkpoint.provenance)
    return model


def _load_base(base: dict[str, Any], overrides: Mapping[str, Any]) -> Trainable:
    source = base.get("source")
    if not isinstance(source, str) or not is_language_model(source):
        where = f"{source}, which is not here" if source else "a model that was built in Python"
        raise InputError(f"holds only a head, and its base is {where}. Pass the base as model=...")
    return load_language_model(source, {**base.get("overrides", {}), **overrides})


def fill_model(model: Trainable, checkpoint: Checkpoint, *, ema: bool) -> Trainable:
    """Copy the checkpoint's weights and provenance into a model of its architecture."""
    weights = checkpoint.weights(ema=ema)
    kept: list[str] = []
    if checkpoint.kind == HEAD:
        if model_identity(model, head=False) != checkpoint.base_sha256:
            raise InputError(
                "holds a head that was tuned on another base: this model's weights or settings "
                f"are not those of {checkpoint.config.get('source') or 'that one'} at the time"
            )
        kept = list(model.state_dict().keys() - storable_weights(model).keys())
    elif checkpoint.lacks_closures:
        kept = [name for name in newly_owned_keys(model) if name not in weights]
    if checkpoint.provenance.head_tuned:
        untie_head(model)
    fill(model, weights, kept)
    set_provenance(model, checkpoint.provenance)
    if checkpoint.lacks_closures and kept:
        assume(model, migrate.NOT_STORED.format(", ".join(kept)))
    return model
