"""Reading checkpoints of EqR, TRM and HRM, and of nano-trm's TRM.

The weights show most sizes. The rest, such as the head count and J, come from the run's settings,
which upstream calls its `arch`. Those are kept under upstream's names until the model is built.
"""

import dataclasses
import math
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from imr_fast.checkpoints.safe_pickle import sections_in, unwrap
from imr_fast.checkpoints.weights import ForeignCheckpoint, Tensors, assemble, shape_of
from imr_fast.errors import InputError, check_count, check_known, check_number
from imr_fast.files import mentions, read_json, read_yaml
from imr_fast.models.eqr import HRM, EqR, HRMConfig

Arch = dict[str, Any]

# Upstream's name for each of our weights.
WEIGHTS = {
    "embedding": "embed_tokens.embedding_weight",
    "prefix": "puzzle_emb.weights",
    "head": "lm_head.weight",
    "halt_weight": "q_head.weight",
    "halt_bias": "q_head.bias",
    "start": "H_init and L_init",
}
POSITION_TABLES = {"learned": "embed_pos.embedding_weight", "fixed": "absolute_pos_embedding"}
_SWIGLU = {"gate_up": "mlp.gate_up_proj", "down": "mlp.down_proj"}
LAYER_WEIGHTS = {
    "mixer": {"mix_in": "mlp_t.gate_up_proj", "mix_out": "mlp_t.down_proj", **_SWIGLU},
    "attention": {"mix_in": "self_attn.qkv_proj", "mix_out": "self_attn.o_proj", **_SWIGLU},
}
BUFFERS = (WEIGHTS["prefix"], POSITION_TABLES["fixed"], "H_init", "L_init")

# Our name for each of upstream's settings.
SETTINGS = {
    "hidden_size": "width",
    "L_layers": "layers",
    "H_layers": "high_layers",
    "L_cycles": "low_updates",
    "num_heads": "heads",
    "expansion": "expansion",
    "rms_norm_eps": "eps",
    "rope_theta": "rope_base",
    "board_width": "grid_width",
    "puzzle_emb_len": "prefix",
    "puzzle_emb_ndim": "prefix_size",
    "num_puzzle_identifiers": "puzzles",
    "vocab_size": "tokens",
    "seq_len": "cells",
    "lambda_": "damping",
    "noise_scale": "noise",
    "H_init_std": "high_start_sd",
    "L_init_std": "low_start_sd",
}
# Settings that are read, but are no keyword of our models.
_ALSO_READ = (
    *("name", "H_cycles", "halt_max_steps", "no_ACT_continue"),
    *("mlp_t", "pos_encodings", "board_height"),
)
# Settings of training, or of the rule for stopping, which change no arithmetic.
_NO_ARITHMETIC = re.compile(
    "short_name|loss|batch_size|forward_dtype|halt_.*|act_.*|disable_act_halt|_.*|N_supervision"
    "|learning_rate.*|lr.*|weight_decay|warmup_steps|use_muon|max_grid_size|pad_value|output_dir"
)
# What these mean depends on other settings, so an override of them goes through the arch.
_DERIVED = ("prefix", "puzzle_emb_len", "puzzle_emb_ndim", "high_layers", "H_layers", "rope_theta")
_EQR_ONLY = ("lambda_", "noise_scale", "H_init_std", "L_init_std")
_UNSUPPORTED = {
    "causal": "causal attention",
    "input_seq_len": "output queries",
    "use_conv_swiglu": "a convolution in the swiglu",
    "use_board_swiglu": "a convolution in the swiglu",
    "attn_gate_type": "gated attention",
}
_OTHER_NETWORKS = {
    "singlez": "TRM's single-state variant",
    "hier6": "TRM's variant with six low states",
    "transformers?_baseline|hrm_act_v2|Model_ACTV2": "the baseline with no inner recurrence",
}
# The run's own file comes first. The others are often some other program's.
SETTINGS_FILES = (
    *("all_config.yaml", "config.yaml", "config.json"),
    *("hparams.yaml", ".hydra/config.yaml"),
)

# nano-trm has the same network under other names.
_NANO_WEIGHTS = {
    "input_embedding": "embed_tokens",
    "lenet": "L_level",
    "z_H_init": "H_init",
    "z_L_init": "L_init",
}
_NANO_SETTINGS = {
    "num_layers": "L_layers",
    "ffn_expansion": "expansion",
    "N_supervision_val": "halt_max_steps",
    "puzzle_emb_dim": "puzzle_emb_ndim",
    "num_puzzles": "num_puzzle_identifiers",
    "use_mlp_t": "mlp_t",
    "use_mlp": "mlp_t",
    "pos_emb_type": "pos_encodings",
}
_NANO_ROPE_2D = "2d"

_THEIRS = {ours: theirs for theirs, ours in SETTINGS.items()}
_FIELDS = [field.name for field in dataclasses.fields(HRMConfig)]


def import_eqr(file: ForeignCheckpoint) -> EqR | None:
    """Return the file's model, or None if it holds no EqR, TRM or HRM."""
    known = (WEIGHTS["embedding"], "input_embedding.embedding_weight", WEIGHTS["halt_weight"])
    tensors = file.weights(known, BUFFERS, _in_trms_layout)
    if tensors is None:
        return None
    shape_of(tensors, WEIGHTS["embedding"], 2)
    # A run's whole config is no override. It takes the place of the checkpoint's own.
    overrides = {} if "arch" in file.overrides else file.overrides
    arch = _read_arch(file, tensors, _in_their_names(overrides))
    file.note(readout="last", task=_trained_task(arch), dtype=_trained_dtype(tensors, arch))

    given = _in_our_names({key: overrides[key] for key in overrides if key not in _DERIVED})
    sizes = _read_sizes(file, tensors, arch, given)
    kind = HRM if "high_layers" in sizes else EqR
    model = assemble(lambda: kind(**sizes), tensors, partial(upstream_name, sizes))
    if model.config.rope_2d and arch.get("pos_encodings") != _NANO_ROPE_2D:
        _pair_across_halves(model)
    if "H_cycles" in arch:
        cycles = arch["H_cycles"]
        outer_steps = arch.get("halt_max_steps", 16)
        check_count("H_cycles", cycles, 1)
        check_count("halt_max_steps", outer_steps, 1)
        depths = (cycles, cycles * outer_steps)
        model.model_info = dataclasses.replace(model.model_info, upstream_depths=depths)
    return model


def translate(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the constructor's keywords for a user's overrides of one of our own checkpoints."""
    if "H_cycles" in overrides:
        raise InputError("config: H_cycles is no part of a model here; set the depth instead")
    check_known(overrides, [*_FIELDS, *SETTINGS], "config: this model has no setting")
    return _in_our_names(overrides)


# The weights


def upstream_name(sizes: Mapping[str, Any], name: str) -> str:
    """Return upstream's name for one of the weights of a model with these sizes."""
    if name == "positions":
        return POSITION_TABLES[sizes["position_table"]]
    if name in WEIGHTS:
        return WEIGHTS[name]
    _, index, matrix = name.split(".")
    layer = f"L_level.layers.{index}"
    if int(index) >= sizes["layers"]:
        layer = f"H_level.layers.{int(index) - sizes['layers']}"
    return f"{layer}.{LAYER_WEIGHTS[sizes['mixing']][matrix]}.weight"


def _in_trms_layout(tensors: Tensors) -> Tensors:
    """Rename nano-trm's weights, and drop the rows that a trainer keeps of its last batch."""
    renamed = {}
    for key, tensor in tensors.items():
        first, dot, rest = key.partition(".")
        if first == "q_head" and tensor.shape[:1] == (1,):  # nano-trm has no second output
            tensor = F.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, 1))
        if key not in ("puzzle_emb.local_weights", "puzzle_emb.local_ids"):
            renamed[_NANO_WEIGHTS.get(first, first) + dot + rest] = tensor
    return renamed


def _count_layers(tensors: Tensors, level: str) -> int:
    return len({key.split(".")[2] for key in tensors if key.startswith(f"{level}_level.layers.")})


def _pair_across_halves(model: EqR) -> None:
    """Reorder the rows of q and k for 2-D RoPE.

    Upstream pairs the values within each half of a head, and our kernels across the two halves.
    """
    config = model.config
    for name, weight in model.named_parameters():
        if name.endswith("mix_in"):
            quarters = weight.detach()[: 2 * config.width].view(2 * config.heads, 2, 2, -1)
            quarters.copy_(quarters.transpose(1, 2).clone())


# The settings


def _read_arch(file: ForeignCheckpoint, tensors: Tensors, given: Arch) -> Arch:
    """Return the run's settings with the user's laid over them, if they are supported."""
    arch = _stated_arch(file)
    if arch is None:
        arch = _assumed_arch(file, tensors, given)
    elif "num_layers" in arch and "ffn_expansion" in arch:
        arch = _from_nano_trm(file, arch)
    arch = {"mlp_t": any(".mlp_t." in key for key in tensors)} | arch | given
    _check_supported(file, arch)
    # HRM's own class has no such settings. The one in EqR's code derives from its TRM.
    if _count_layers(tensors, "H") and not str(arch.get("name")).endswith("@HRMModel"):
        arch = {"no_ACT_continue": False, "puzzle_emb_len": 0} | arch
    return arch


def _stated_arch(file: ForeignCheckpoint) -> Arch | None:
    """Look in the user's config, then in the checkpoint, and then in the files beside it."""
    if "arch" in file.overrides:
        return _find_arch(dict(file.overrides), "config")
    arch = _find_arch(file.content)
    if arch is not None:
        return arch
    for name in SETTINGS_FILES:
        path = file.beside(name)
        if path and (name == SETTINGS_FILES[0] or holds_arch(path)):
            read = read_json if path.suffix == ".json" else read_yaml
            return _find_arch(read(path), path)
    return None


def holds_arch(path: Path) -> bool:
    """Tell whether a file holds the settings of one of these models."""
    return mentions(path, b"L_cycles")


def _find_arch(content: Any, where: object = None) -> Arch | None:
    """Return the outermost dictionary called "arch", or that gives J. A named config needs one."""
    for label, section in sections_in(content):
        if "L_cycles" in section or label.rpartition("/")[2] == "arch":
            return {str(key): unwrap(value) for key, value in section.items()}
    if where:
        raise InputError(f"{where} has no 'arch' section, which gives the head count and J")
    return None


def _assumed_arch(file: ForeignCheckpoint, tensors: Tensors, given: Arch) -> Arch:
    """For a file with no settings. Only EqR's recipes are few enough to be assumed whole."""
    is_mixer = any(".mlp_t." in key for key in tensors)
    usual: Arch = {"num_heads": 8, "L_cycles": 6 if is_mixer else 4}
    lacking = [key for key in usual if key not in given]
    if lacking and "L_init" in tensors:
        raise InputError(
            f"the checkpoint needs its run's {SETTINGS_FILES[0]} beside it, or a config that gives "
            f"{' and '.join(lacking)}"
        )
    if WEIGHTS["prefix"] in tensors and not _count_layers(tensors, "H"):
        usual["puzzle_emb_len"] = 16
    if not is_mixer and not tensors.keys() & POSITION_TABLES.values():
        usual["pos_encodings"] = "rope"
    if "L_init" not in tensors:
        usual["lambda_"] = 0.95
    assumed = ", ".join(f"{key} {value}" for key, value in usual.items() if key not in given)
    if assumed:
        file.assume(
            f"the checkpoint has no config, so its settings are taken to be those of upstream's "
            f"recipes: {assumed}. If they were others, put the run's {SETTINGS_FILES[0]} beside it"
        )
    return usual | {"L_layers": _count_layers(tensors, "L")}


def _from_nano_trm(file: ForeignCheckpoint, settings: Arch) -> Arch:
    arch = {_NANO_SETTINGS.get(key, key): value for key, value in settings.items()}
    arch["name"] = "nano_trm"
    if "pos_encodings" not in arch and not arch.get("mlp_t"):
        file.assume("the checkpoint gives no pos_emb_type, so its attention is taken to have RoPE")
    encoding = arch.get("pos_encodings", "1d")
    if encoding not in ("1d", _NANO_ROPE_2D) or not arch.get("rope_theta", True):
        arch["pos_encodings"] = "none"
    elif encoding == "1d":
        arch["pos_encodings"] = "rope"
    return arch


def _module_of(arch: Arch) -> str:
    """Return "trm" for a name such as recursive_reasoning.trm@TinyRecursiveReasoningModel_ACTV1."""
    return str(arch.get("name") or "").partition("@")[0].rpartition(".")[2]


def _check_supported(file: ForeignCheckpoint, arch: Arch) -> None:
    name = str(arch.get("name") or "")
    for pattern, network in _OTHER_NETWORKS.items():
        if re.search(pattern, name, re.IGNORECASE):
            raise InputError(f"arch.name is {name!r}, {network}, which is not supported")
    for key, feature in _UNSUPPORTED.items():
        if arch.get(key):
            raise InputError(f"arch.{key} asks for {feature}, which is not supported")
    for key in ("num_heads", "L_cycles", "L_layers"):
        if key not in arch:
            raise InputError(f"its config does not give arch.{key}")
    known = {*SETTINGS, *_ALSO_READ, *_UNSUPPORTED}
    strange = [key for key in arch if key not in known and not _NO_ARITHMETIC.fullmatch(str(key))]
    if _module_of(arch) not in ("", "eqr", "trm", "nano_trm", "hrm", "hrm_act_v1"):
        strange.append(f"name {name!r}")
    if strange:
        file.assume(
            f"the code of EqR, TRM and HRM knows no arch.{', arch.'.join(map(str, strange))}. If "
            "the checkpoint is from a fork that does, the results here may not be that fork's"
        )


def _in_their_names(overrides: Mapping[str, Any]) -> Arch:
    """Return those of the overrides that upstream has a name for."""
    check_known(
        [key for key in overrides if not _NO_ARITHMETIC.fullmatch(str(key))],
        [*_FIELDS, *SETTINGS, *_ALSO_READ, *_UNSUPPORTED],
        "config: this model has no setting",
    )
    named = {_THEIRS.get(key, key): value for key, value in overrides.items()}
    return {key: value for key, value in named.items() if key in SETTINGS or key not in _FIELDS}


def _in_our_names(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the overrides that a constructor has a keyword for."""
    named = {SETTINGS.get(key, key): value for key, value in overrides.items()}
    if len(named) < len(overrides):
        raise InputError("config: a setting is given twice, under our name and upstream's")
    return {key: value for key, value in named.items() if key in _FIELDS}


def _trained_dtype(tensors: Tensors, arch: Arch) -> str:
    """Where the settings do not say it, the stored start has it. Upstream's default is bfloat16."""
    if arch.get("forward_dtype") in ("float32", "float64", "bfloat16", "float16"):
        return arch["forward_dtype"]
    if "H_init" in tensors:
        return str(tensors["H_init"].dtype).removeprefix("torch.")
    return "bfloat16"


def _trained_task(arch: Arch) -> str | None:
    """nano-trm's Sudoku has three special tokens, where all the others have two."""
    sudokus = [(side**2, side + 3) for side in (4, 6, 9)]
    if _module_of(arch) == "nano_trm" and (arch.get("seq_len"), arch.get("vocab_size")) in sudokus:
        return "sudoku-nano-trm"
    return None


# From both to our sizes


def _read_sizes(
    file: ForeignCheckpoint, tensors: Tensors, arch: Arch, given: dict[str, Any]
) -> dict[str, Any]:
    """Return the constructor's keywords. `given` are the user's, under our names."""
    tokens, width = tensors[WEIGHTS["embedding"]].shape
    sizes = {
        "tokens": tokens,
        "cells": None,
        "width": width,
        "layers": arch["L_layers"],
        "mixing": "mixer" if arch["mlp_t"] else "attention",
        "heads": arch["num_heads"],
        "low_updates": arch["L_cycles"],
        "eps": arch.get("rms_norm_eps", 1e-5),
        **_prefix_sizes(tensors, arch, width),
        **_position_sizes(tensors, arch),
        **_dynamics_sizes(file, tensors, arch, given),
    }
    if _count_layers(tensors, "H"):
        sizes["high_layers"] = arch.get("H_layers", _count_layers(tensors, "H"))
    check_count("L_layers", sizes["layers"], 1)
    check_count("puzzle_emb_len", sizes["prefix"], 0)

    def shape(name: str) -> torch.Size:
        return shape_of(tensors, upstream_name(sizes, name), 2)

    sizes["channel_inner"] = shape("layers.0.down")[1]
    if sizes["mixing"] == "mixer":
        positions, sizes["position_inner"] = shape("layers.0.mix_out")
        sizes["cells"] = positions - sizes["prefix"]
    elif sizes.get("position_table"):
        sizes["cells"] = shape("positions")[0] - sizes["prefix"]
    # An override of what the weights show is tried, and so refused unless it agrees.
    if "expansion" in given:
        sizes |= {"channel_inner": None, "position_inner": None}
    return sizes | given


def _prefix_sizes(tensors: Tensors, arch: Arch, width: int) -> dict[str, Any]:
    if WEIGHTS["prefix"] not in tensors:
        if arch.get("puzzle_emb_len") and arch.get("puzzle_emb_ndim"):
            raise InputError(f"weight {WEIGHTS['prefix']} is missing")
        return {"prefix": 0}
    puzzles, size = shape_of(tensors, WEIGHTS["prefix"], 2)
    return {
        # Upstream reads a length of 0 as the positions that the vector fills.
        "prefix": arch.get("puzzle_emb_len", 16) or math.ceil(size / max(width, 1)),
        "puzzles": puzzles,
        "prefix_size": None if size == width else size,
    }


def _position_sizes(tensors: Tensors, arch: Arch) -> dict[str, Any]:
    shown = next((kind for kind, key in POSITION_TABLES.items() if key in tensors), "rope")
    encoding = arch.get("pos_encodings", shown)
    base = arch.get("rope_theta", 10_000.0)
    if encoding in ("none", None):
        return {"rope_base": None}
    if encoding in ("learned", "fixed", "absolute"):
        return {"rope_base": None, "position_table": encoding.replace("absolute", "fixed")}
    if encoding not in ("rope", "rope2d", _NANO_ROPE_2D):
        raise InputError(f"position encoding {encoding!r} is not supported")
    if encoding == "rope" or arch["mlp_t"]:
        return {"rope_base": base}
    if encoding == _NANO_ROPE_2D:  # its two axes take the faster half of the 1-D frequencies
        check_number("rope_theta", base, 1)
        return {"rope_base": math.sqrt(base), "rope_2d": True}
    columns = arch.get("board_height") and arch.get("board_width")
    return {"rope_base": base, "rope_2d": True, "grid_width": columns}


def _dynamics_sizes(
    file: ForeignCheckpoint, tensors: Tensors, arch: Arch, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the damping, the noise and the start. H_init and L_init become one weight, or go."""
    module = _module_of(arch)
    is_trm_code = bool(re.match("[th]rm|nano_trm", module))
    has_start = bool(tensors.keys() & {"H_init", "L_init"})
    stated = {SETTINGS[key]: arch[key] for key in _EQR_ONLY if key in arch}
    if module == "eqr" or not (is_trm_code or has_start):
        tensors.pop("H_init", None)
        tensors.pop("L_init", None)
        return stated
    if shape_of(tensors, "H_init", 1) != shape_of(tensors, "L_init", 1):
        raise InputError("H_init and L_init differ in size")
    tensors[WEIGHTS["start"]] = torch.stack([tensors.pop("H_init"), tensors.pop("L_init")])
    if is_trm_code:
        unread = [_THEIRS[name] for name in stated if name not in given]
        if unread:
            file.assume(
                f"upstream's {module} does not read arch.{', arch.'.join(unread)}, and so neither "
                "is it read here; pass it as config to apply it"
            )
        stated = {}
    halt_margin = not arch.get("no_ACT_continue", True)
    return {"damping": 1.0, "noise": 0.0, "stored_start": True, "halt_margin": halt_margin} | stated
