"""The `arch` section of the configs of EqR, TRM and HRM, under their names and ours."""

import dataclasses
import re
import warnings
from collections.abc import Mapping
from typing import Any

from imr_fast.errors import InputError
from imr_fast.models.eqr.config import EqRConfig
from imr_fast.models.inert import unwrap
from imr_fast.models.overrides import check_names, number

Arch = dict[str, Any]

OURS = {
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
_THEIRS = {ours: theirs for theirs, ours in OURS.items()}
_ALSO_READ = ["name", "H_cycles", "halt_max_steps", "no_ACT_continue"]
_ALSO_READ += ["mlp_t", "pos_encodings", "board_height"]
# These belong to training, to the rule for stopping, or to `load`'s dtype.
_NO_ARITHMETIC = re.compile(
    "short_name|loss|batch_size|forward_dtype|halt_.*|act_.*|disable_act_halt|_.*"
)
_UNSUPPORTED = {"causal": "causal attention", "input_seq_len": "output queries"}
_OTHER_NETWORKS = {
    "singlez": "TRM's single-state variant",
    "hier6": "TRM's variant with six low states",
    "transformers?_baseline|hrm_act_v2|Model_ACTV2": "the baseline with no inner recurrence",
}
_KNOWN_MODULES = ("", "eqr", "trm", "hrm", "hrm_act_v1")
_FIELDS = [field.name for field in dataclasses.fields(EqRConfig)]


def section(config: Any, where: str) -> Arch:
    config = unwrap(config)
    arch = unwrap(config.get("arch")) if isinstance(config, dict) else None
    if not isinstance(arch, dict):
        raise InputError(f"{where} has no 'arch' section, which gives the head count and J")
    return {str(key): number(unwrap(value)) for key, value in arch.items()}


def module_of(arch: Arch) -> str:
    """Of a name such as recursive_reasoning.trm@TinyRecursiveReasoningModel_ACTV1."""
    return str(arch.get("name") or "").partition("@")[0].rpartition(".")[2]


def check_supported(arch: Arch) -> None:
    name = str(arch.get("name") or "")
    for pattern, network in _OTHER_NETWORKS.items():
        if re.search(pattern, name, re.IGNORECASE):
            raise InputError(f"arch.name is {name!r}, {network}, which is not supported")
    for key, feature in _UNSUPPORTED.items():
        if arch.get(key):
            raise InputError(f"arch.{key} asks for {feature}, which is not supported")
    if missing := [key for key in ("num_heads", "L_cycles", "L_layers") if key not in arch]:
        raise InputError(f"its config does not give arch.{missing[0]}")
    known = {*OURS, *_ALSO_READ, *_UNSUPPORTED}
    strange = [key for key in arch if key not in known and not _NO_ARITHMETIC.fullmatch(key)]
    strange += [f"name {name!r}"] * (module_of(arch) not in _KNOWN_MODULES)
    if strange:
        warnings.warn(
            f"the code of EqR, TRM and HRM knows no arch.{', arch.'.join(strange)}. If the "
            "checkpoint is from a fork that does, the results here may not be that fork's",
            stacklevel=2,
        )


def in_their_names(overrides: Mapping[str, Any]) -> Arch:
    """Those of the overrides that upstream has a name for."""
    named = {k: v for k, v in overrides.items() if not _NO_ARITHMETIC.fullmatch(str(k))}
    check_names(named, [*_FIELDS, *_THEIRS, *OURS, *_ALSO_READ, *_UNSUPPORTED])
    named = {_THEIRS.get(key, key): number(value) for key, value in overrides.items()}
    return {key: value for key, value in named.items() if key in OURS or key not in _FIELDS}


def in_our_names(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the constructor has a keyword for."""
    named = {OURS.get(key, key): number(value) for key, value in overrides.items()}
    if len(named) < len(overrides):
        raise InputError("config: a setting is given twice, under our name and upstream's")
    return {key: value for key, value in named.items() if key in _FIELDS or key in _THEIRS}


def translate(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """For a checkpoint of our own."""
    if "H_cycles" in overrides:
        raise InputError("config: H_cycles is no part of a model here; set the depth instead")
    check_names(overrides, [*_FIELDS, *_THEIRS, *OURS])
    return in_our_names(overrides)
