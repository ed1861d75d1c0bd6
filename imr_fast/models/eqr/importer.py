"""Checkpoints of the EqR code, and of TRM, which has the same network."""

import contextlib
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from imr_fast.errors import InputError
from imr_fast.models.eqr.model import EqR
from imr_fast.models.family import Beside
from imr_fast.models.inert import unwrap
from imr_fast.models.weights import assemble, shape_of, tensors_in

_WRAPPERS = ("_orig_mod.", "module.", "model.", "inner.")
_NAMES = {
    "embedding": "embed_tokens.embedding_weight",
    "prefix": "puzzle_emb.weights",
    "head": "lm_head.weight",
    "halt_weight": "q_head.weight",
    "halt_bias": "q_head.bias",
    "start": "H_init and L_init",
}
_SETTINGS = "all_config.yaml"
# What EqR has beyond TRM, with upstream's name and default.
_OWN = {
    "damping": ("lambda_", 0.95),
    "noise": ("noise_scale", 0.01),
    "high_start_sd": ("H_init_std", 1.0),
    "low_start_sd": ("L_init_std", 1.0),
}
_SWIGLU = {"gate_up": "mlp.gate_up_proj", "down": "mlp.down_proj"}
_LAYER_NAMES = {
    "mixer": {"mix_in": "mlp_t.gate_up_proj", "mix_out": "mlp_t.down_proj", **_SWIGLU},
    "attention": {"mix_in": "self_attn.qkv_proj", "mix_out": "self_attn.o_proj", **_SWIGLU},
}


def _upstream_name(mixing: str, name: str) -> str:
    if name in _NAMES:
        return _NAMES[name]
    _, index, matrix = name.split(".")
    return f"L_level.layers.{index}.{_LAYER_NAMES[mixing][matrix]}.weight"


def _arch(config: Any, where: str) -> dict[str, Any]:
    config = unwrap(config)
    arch = unwrap(config.get("arch")) if isinstance(config, dict) else None
    if not isinstance(arch, dict):
        raise InputError(f"{where} has no 'arch' section, which gives the head count and J")
    arch = {key: unwrap(value) for key, value in arch.items()}
    for key in ("num_heads", "L_cycles", "L_layers"):
        if key not in arch:
            raise InputError(f"{where} does not give arch.{key}")
    return arch


def _build(tensors: dict[str, Tensor], arch: dict[str, Any], **sizes: Any) -> EqR:
    tokens, width = shape_of(tensors, _NAMES["embedding"], 2)
    prefix = 0
    if _NAMES["prefix"] in tensors:
        if (rows := shape_of(tensors, _NAMES["prefix"], 2)[0]) != 1:
            raise InputError(
                f"it has {rows} puzzle embeddings; only one shared prefix is supported"
            )
        prefix = arch.get("puzzle_emb_len") or 1  # upstream reads 0 as "what the vector fills"
    elif arch.get("puzzle_emb_len") and arch.get("puzzle_emb_ndim"):
        raise InputError(f"weight {_NAMES['prefix']} is missing")
    encoding = arch.get("pos_encodings", "rope")
    if encoding not in ("rope", "rope2d", "none", None):
        raise InputError(f"position encoding {encoding!r} is not supported")

    mixing = "mixer" if arch.get("mlp_t") else "attention"
    rename = partial(_upstream_name, mixing)
    cells = None
    if mixing == "mixer":
        positions, sizes["position_inner"] = shape_of(tensors, rename("layers.0.mix_out"), 2)
        cells = positions - prefix if isinstance(prefix, int) else None
    sizes |= {
        "tokens": tokens,
        "cells": cells,
        "width": width,
        "layers": arch["L_layers"],
        "mixing": mixing,
        "heads": arch["num_heads"],
        "prefix": prefix,
        "low_updates": arch["L_cycles"],
        "channel_inner": shape_of(tensors, rename("layers.0.down"), 2)[1],
        "rope_base": arch.get("rope_theta", 10_000.0) if encoding in ("rope", "rope2d") else None,
        "eps": arch.get("rms_norm_eps", 1e-5),
    }
    if is_2d := encoding == "rope2d" and mixing == "attention":
        sizes |= {
            "rope_2d": True,
            "grid_width": arch.get("board_height") and arch.get("board_width"),
        }
    model = assemble(lambda: EqR(**sizes), tensors, rename)
    for name, weight in model.named_parameters() if is_2d else ():
        if name.endswith("mix_in"):
            # Upstream pairs within each half of a head, and our kernels across the two halves.
            quarters = weight.detach()[: 2 * width].view(2 * model.config.heads, 2, 2, -1)
            quarters.copy_(quarters.transpose(1, 2).clone())
    return model


def _weights(section: Any, label: str) -> dict[str, Tensor]:
    """Without the rows that a trainer keeps of its last batch."""
    cached = ("puzzle_emb.local_weights", "puzzle_emb.local_ids")
    return {k: v for k, v in tensors_in(section, label, _WRAPPERS).items() if k not in cached}


def _yaml_arch(path: Path) -> dict[str, Any]:
    try:
        return _arch(yaml.safe_load(path.read_bytes()), str(path))
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"the checkpoint needs a readable {path} ({error})") from error


def _missing_arch(tensors: dict[str, Tensor], beside: Beside) -> dict[str, Any]:
    """For a file with no config: the one beside it, or else that of upstream's recipes."""
    path = None
    with contextlib.suppress(InputError):  # the Hub has no such file
        path = beside(_SETTINGS)
    if path is not None and path.exists():
        return _yaml_arch(path)
    is_mixer = any(".mlp_t." in key for key in tensors)
    layers = {key.split(".")[2] for key in tensors if key.startswith("L_level.layers.")}
    arch = {"num_heads": 8, "L_cycles": 6 if is_mixer else 4}
    arch |= {"puzzle_emb_len": 16} if _NAMES["prefix"] in tensors else {}
    warnings.warn(
        f"the checkpoint has no config, so its settings are taken to be those of EqR's recipes: "
        f"{', '.join(f'{k} {v}' for k, v in arch.items())}, lambda_ 0.95. If they were others, "
        f"put the run's {_SETTINGS} beside it",
        stacklevel=2,
    )
    return arch | {"mlp_t": is_mixer, "L_layers": len(layers)}


def _import_eqr(content: dict[str, Any], ema: bool, beside: Beside) -> EqR:
    tensors = _weights(content["model"], "'model'")
    if ema and (averaged := content.get("ema")):
        shadow = averaged.get("shadow", averaged) if isinstance(averaged, dict) else averaged
        shadow = _weights(shadow, "'ema'")
        if missing := sorted(tensors.keys() - shadow.keys() - {_NAMES["prefix"]}):
            raise InputError(f"weight {missing[0]} is missing from 'ema'")
        tensors |= shadow
    shape_of(tensors, _NAMES["embedding"], 2)
    config = content.get("config")
    arch = _missing_arch(tensors, beside) if config is None else _arch(config, "its 'config'")
    return _build(tensors, arch, **{ours: arch.get(*theirs) for ours, theirs in _OWN.items()})


def _import_trm(content: dict[str, Any], settings: Path) -> EqR:
    tensors = _weights(content, "the file")
    if shape_of(tensors, "H_init", 1) != shape_of(tensors, "L_init", 1):
        raise InputError("H_init and L_init differ in size")
    tensors[_NAMES["start"]] = torch.stack([tensors.pop("H_init"), tensors.pop("L_init")])
    return _build(tensors, _yaml_arch(settings), damping=1.0, noise=0.0, stored_start=True)


def read(content: dict[str, Any], ema: bool, beside: Beside) -> EqR | None:
    if "model" in content:
        return _import_eqr(content, ema, beside)
    if any(str(key).endswith("H_init") for key in content):
        return _import_trm(content, beside(_SETTINGS))
    if any(str(key).endswith(_NAMES["embedding"]) for key in content):
        return _import_eqr({"model": content}, ema, beside)
    return None
