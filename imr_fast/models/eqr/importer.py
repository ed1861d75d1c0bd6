"""Checkpoints of the EqR code, and of TRM, which has the same network."""

import re
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from imr_fast.errors import InputError, check_count
from imr_fast.models.eqr import arch as arches
from imr_fast.models.eqr.arch import Arch
from imr_fast.models.eqr.model import EqR
from imr_fast.models.family import Upstream
from imr_fast.models.overrides import read_yaml
from imr_fast.models.weights import assemble, shape_of, tensors_in

Tensors = dict[str, Tensor]

_WRAPPERS = ("_orig_mod.", "module.", "model.", "inner.")
_NAMES = {
    "embedding": "embed_tokens.embedding_weight",
    "prefix": "puzzle_emb.weights",
    "head": "lm_head.weight",
    "halt_weight": "q_head.weight",
    "halt_bias": "q_head.bias",
    "start": "H_init and L_init",
}
_TABLES = {"learned": "embed_pos.embedding_weight", "fixed": "absolute_pos_embedding"}
_SETTINGS = "all_config.yaml"
_BEYOND_TRM = ("lambda_", "noise_scale", "H_init_std", "L_init_std")
# What these mean depends on other settings, so they are read from the arch alone.
_DERIVED = ("prefix", "puzzle_emb_len", "puzzle_emb_ndim", "high_layers", "H_layers", "rope_theta")
_SWIGLU = {"gate_up": "mlp.gate_up_proj", "down": "mlp.down_proj"}
_LAYER_NAMES = {
    "mixer": {"mix_in": "mlp_t.gate_up_proj", "mix_out": "mlp_t.down_proj", **_SWIGLU},
    "attention": {"mix_in": "self_attn.qkv_proj", "mix_out": "self_attn.o_proj", **_SWIGLU},
}


def _upstream_name(sizes: Mapping[str, Any], name: str) -> str:
    if name == "positions":
        return _TABLES[sizes["position_table"]]
    if name in _NAMES:
        return _NAMES[name]
    _, index, matrix = name.split(".")
    is_high = int(index) >= sizes["layers"]
    level, number = ("H", int(index) - sizes["layers"]) if is_high else ("L", index)
    return f"{level}_level.layers.{number}.{_LAYER_NAMES[sizes['mixing']][matrix]}.weight"


def _weights(section: Any, label: str) -> Tensors:
    """Without the rows that a trainer keeps of its last batch."""
    cached = ("puzzle_emb.local_weights", "puzzle_emb.local_ids")
    return {k: v for k, v in tensors_in(section, label, _WRAPPERS).items() if k not in cached}


def tensors_of(file: Upstream) -> Tensors | None:
    """From EqR's trainer or a bare state dict. None if the file is neither."""
    content = file.content
    if "model" not in content:
        is_bare = any(str(key).endswith((_NAMES["embedding"], "H_init")) for key in content)
        return _weights(content, "the file") if is_bare else None
    tensors = _weights(content["model"], "'model'")
    if file.ema and (averaged := content.get("ema")):
        shadow = averaged.get("shadow", averaged) if isinstance(averaged, dict) else averaged
        shadow = _weights(shadow, "'ema'")
        buffers = {_NAMES["prefix"], _TABLES["fixed"], "H_init", "L_init"}
        if missing := sorted(tensors.keys() - shadow.keys() - buffers):
            raise InputError(f"weight {missing[0]} is missing from 'ema'")
        tensors |= shadow
    return tensors


def layers_in(tensors: Tensors, level: str) -> int:
    return len({key.split(".")[2] for key in tensors if key.startswith(f"{level}_level.layers.")})


def _unstated_arch(tensors: Tensors, given: Arch) -> Arch:
    """For a file with no config. Only EqR's recipes are few enough to be assumed."""
    is_mixer = any(".mlp_t." in key for key in tensors)
    shown: Arch = {"mlp_t": is_mixer, "L_layers": layers_in(tensors, "L")}
    assumed = {"num_heads": 8, "L_cycles": 6 if is_mixer else 4}
    if not (assumed := {key: value for key, value in assumed.items() if key not in given}):
        return shown
    if "L_init" in tensors:
        raise InputError(
            f"the checkpoint needs its run's {_SETTINGS} beside it, or a config that gives "
            f"{' and '.join(assumed)}"
        )
    assumed |= {"puzzle_emb_len": 16} if _NAMES["prefix"] in tensors else {}
    warnings.warn(
        f"the checkpoint has no config, so its settings are taken to be those of EqR's recipes: "
        f"{', '.join(f'{k} {v}' for k, v in assumed.items())}, lambda_ 0.95. If they were others, "
        f"put the run's {_SETTINGS} beside it",
        stacklevel=2,
    )
    return shown | assumed


def _overrides(file: Upstream) -> Mapping[str, Any]:
    """A run's whole config is none: it takes the place of the checkpoint's own."""
    return {} if "arch" in file.overrides else file.overrides


def arch_of(file: Upstream, tensors: Tensors) -> Arch:
    given = arches.in_their_names(_overrides(file))
    if "arch" in file.overrides:
        stated = arches.section(dict(file.overrides), "config")
    elif file.content.get("config") is not None:
        stated = arches.section(file.content["config"], "its 'config'")
    elif path := file.beside(_SETTINGS):
        stated = arches.section(read_yaml(path), str(path))
    else:
        stated = _unstated_arch(tensors, given)
    arches.check_supported(stated | given)
    return stated | given


def _prefix(tensors: Tensors, arch: Arch, width: int) -> dict[str, Any]:
    if _NAMES["prefix"] not in tensors:
        if arch.get("puzzle_emb_len") and arch.get("puzzle_emb_ndim"):
            raise InputError(f"weight {_NAMES['prefix']} is missing")
        return {"prefix": 0}
    puzzles, size = shape_of(tensors, _NAMES["prefix"], 2)
    # Upstream reads 0 as "what the vector fills".
    length = arch.get("puzzle_emb_len", 16) or -(-size // width)
    return {"prefix": length, "puzzles": puzzles, "prefix_size": None if size == width else size}


def _positions(tensors: Tensors, arch: Arch) -> dict[str, Any]:
    found = next((kind for kind, key in _TABLES.items() if key in tensors), "rope")
    encoding = arch.get("pos_encodings", found)
    encoding = "fixed" if encoding == "absolute" else encoding
    if encoding in ("rope", "rope2d"):
        sizes = {"rope_base": arch.get("rope_theta", 10_000.0)}
        if encoding == "rope2d" and not arch.get("mlp_t"):
            columns = arch.get("board_height") and arch.get("board_width")
            sizes |= {"rope_2d": True, "grid_width": columns}
        return sizes
    if encoding not in ("none", None, *_TABLES):
        raise InputError(f"position encoding {encoding!r} is not supported")
    return {"rope_base": None, "position_table": encoding if encoding in _TABLES else None}


def _dynamics(tensors: Tensors, arch: Arch, given: Mapping[str, Any]) -> dict[str, Any]:
    """It takes the stored starting vectors out of `tensors`, or puts them in as one."""
    module = arches.module_of(arch)
    own = {arches.OURS[key]: arch[key] for key in _BEYOND_TRM if key in arch}
    if module == "eqr" or not (tensors.keys() & {"H_init", "L_init"} or re.match("[th]rm", module)):
        tensors.pop("H_init", None), tensors.pop("L_init", None)
        return own
    if shape_of(tensors, "H_init", 1) != shape_of(tensors, "L_init", 1):
        raise InputError("H_init and L_init differ in size")
    tensors[_NAMES["start"]] = torch.stack([tensors.pop("H_init"), tensors.pop("L_init")])
    if re.match("[th]rm", module):
        if unread := [key for key in _BEYOND_TRM if arches.OURS[key] in own.keys() - given]:
            warnings.warn(
                f"upstream's {module} does not read arch.{', arch.'.join(unread)}, and so neither "
                "is it read here; pass it as config to apply it",
                stacklevel=2,
            )
        own = {}
    sizes = {"damping": 1.0, "noise": 0.0, "stored_start": True}
    return sizes | {"halt_margin": not arch.get("no_ACT_continue", True)} | own


def build(kind: type[EqR], file: Upstream, tensors: Tensors, arch: Arch, **sizes: Any) -> EqR:
    tokens, width = shape_of(tensors, _NAMES["embedding"], 2)
    given = arches.in_our_names({k: v for k, v in _overrides(file).items() if k not in _DERIVED})
    sizes |= _prefix(tensors, arch, width) | _positions(tensors, arch)
    sizes |= _dynamics(tensors, arch, given)
    sizes |= {
        "tokens": tokens,
        "cells": None,
        "width": width,
        "layers": arch["L_layers"],
        "mixing": "mixer" if arch.get("mlp_t") else "attention",
        "heads": arch["num_heads"],
        "low_updates": arch["L_cycles"],
        "eps": arch.get("rms_norm_eps", 1e-5),
    }
    check_count("L_layers", sizes["layers"], 1)
    check_count("puzzle_emb_len", sizes["prefix"], 0)
    rename = partial(_upstream_name, sizes)
    sizes["channel_inner"] = shape_of(tensors, rename("layers.0.down"), 2)[1]
    if sizes["mixing"] == "mixer":
        positions, sizes["position_inner"] = shape_of(tensors, rename("layers.0.mix_out"), 2)
        sizes["cells"] = positions - sizes["prefix"]
    elif sizes.get("position_table"):
        sizes["cells"] = shape_of(tensors, rename("positions"), 2)[0] - sizes["prefix"]
    # An override of what the weights show is tried, and so refused unless it agrees.
    if "expansion" in given:
        sizes |= {"channel_inner": None, "position_inner": None}
    sizes |= given
    model = assemble(lambda: kind(**sizes), tensors, rename)
    for name, weight in model.named_parameters() if sizes.get("rope_2d") else ():
        if name.endswith("mix_in"):
            # Upstream pairs within each half of a head, and our kernels across the two halves.
            quarters = weight.detach()[: 2 * width].view(2 * model.config.heads, 2, 2, -1)
            quarters.copy_(quarters.transpose(1, 2).clone())
    if "H_cycles" in arch:
        cycles, steps = arch["H_cycles"], arch.get("halt_max_steps", 16)
        check_count("H_cycles", cycles, 1)
        check_count("halt_max_steps", steps, 1)
        model._upstream_depths = cycles, cycles * steps
    return model


def read(file: Upstream) -> EqR | None:
    if (tensors := tensors_of(file)) is None:
        return None
    shape_of(tensors, _NAMES["embedding"], 2)
    return build(EqR, file, tensors, arch_of(file, tensors))
