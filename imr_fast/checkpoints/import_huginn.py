"""Reading a language model from a folder in the Hub's layout: config.json and safetensors files.

Huginn and the retrofitted Llamas become our own `Huginn`. An ordinary decoder is read by
`transformers`, and looped. The Python files that such a folder may hold are never run.
"""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from imr_fast.core.tensors import accumulate_dtype
from imr_fast.errors import InputError, check_count, check_known, check_number, naming
from imr_fast.files import begins_with, path_of, read_json
from imr_fast.models.generation import DEFAULT_MAX_LENGTH, LanguageModel, import_transformers
from imr_fast.models.huginn import Huginn, HuginnConfig, RopeScaling
from imr_fast.models.looped_decoder import loop_decoder

MODEL_TYPE = "huginn_raven"
INDEX = "model.safetensors.index.json"
EMBEDDING = "transformer.wte.weight"
HEAD = "lm_head.weight"
DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float64": torch.float64,
}
# Upstream's code has other choices for these. No weight would show that one was made.
FIXED_SETTINGS = {
    "architecture_class_name": "RecurrentGPT",
    "block_class_name": "SandwichBlock",
    "mlp_class_name": "GatedMLP",
    "norm_class_name": "RMSNorm_llama",
    "nonlin_name": "SiLU",
    "injection_type": "linear",
    "state_init": "like-init",
    "initial_state_mode": "random",
    "bias": False,
    "test_time_noise": 0,
}
_HUB_NAME = re.compile(r"(?:hf://)?(?P<owner>\w[\w.-]*)/(?P<name>\w[\w.-]*)/?")
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")


def is_language_model(source: str | os.PathLike[str]) -> bool:
    """Tell whether `source` is a folder in the Hub's layout, or the name of one on the Hub."""
    config = path_of(source) / "config.json"
    return begins_with(config, b'"model_type"', 2**20) or _hub_name(source) is not None


def load_language_model(
    source: str | os.PathLike[str], overrides: Mapping[str, Any], dtype: torch.dtype | None = None
) -> LanguageModel:
    """Read a Huginn or a retrofit, or read an ordinary decoder and loop it.

    Args:
        source: A folder, or a name on the Hub.
        overrides: `depth`, `max_length` and `dtype`; for a decoder also `layers` and `inject`.
        dtype: That of the weights, unless `overrides` names one; by default float32.
    """
    settings = dict(overrides)
    if "dtype" in settings:
        check_known([settings["dtype"]], DTYPES, "config: there is no dtype")
        dtype = DTYPES[settings.pop("dtype")]
    dtype = dtype or torch.float32
    hub_name = _hub_name(source)
    with naming(source):
        folder = path_of(source) if hub_name is None else _download(hub_name, ["config.json"])
        config = read_json(folder / "config.json")
        is_huginn = config.get("model_type") == MODEL_TYPE
        _check_settings(config, settings, is_huginn=is_huginn)
        if hub_name is not None:  # only now, so that a refusal does not wait for gigabytes
            folder = _download(hub_name, ["config.json", INDEX, "model*.safetensors"])
        read = _read_huginn if is_huginn else _read_decoder
        model = read(folder, config, settings, dtype)
    model.source = hub_name or str(folder.resolve())
    return model.eval()


def _hub_name(source: str | os.PathLike[str]) -> str | None:
    """Return owner/name, unless `source` is more likely a path, even a mistyped one."""
    match = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if match is None or match["name"].endswith(_FILE_SUFFIXES):
        return None
    if not str(source).startswith("hf://") and Path(match["owner"]).exists():
        return None
    return f"{match['owner']}/{match['name']}"


def _download(hub_name: str, patterns: list[str]) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(hub_name, allow_patterns=patterns))
    except Exception as error:  # the client's errors differ from release to release
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"no such checkpoint here, and the Hub gave no model of that name ({cause})"
        ) from error


def _check_settings(
    config: Mapping[str, Any], settings: Collection[str], *, is_huginn: bool
) -> None:
    """Refuse what config.json and the caller's settings already show to be unreadable."""
    known = ["depth", "max_length"] if is_huginn else ["depth", "max_length", "layers", "inject"]
    check_known(settings, known, "config: this model has no setting")
    kind = config.get("model_type")
    if is_huginn:
        if "olmo" in str(config.get("auto_map")).lower():
            raise _other_layout("is a retrofitted OLMo")
        for name, usual in FIXED_SETTINGS.items():
            if config.get(name, usual) != usual:
                raise _other_layout(f"has {name} {config[name]!r}, and not {usual!r}")
    elif not isinstance(kind, str) or kind not in import_transformers().CONFIG_MAPPING:
        raise InputError(
            f"the model type {kind!r} is neither {MODEL_TYPE} nor one that transformers has, and "
            "a model's own code is never run"
        )
    elif "layers" not in settings:
        raise InputError(
            f"is an ordinary {kind}, so say which of its layers to loop: --config 'layers=[2,4]', "
            "or in Python config={'layers': (2, 4)}, loops layers 2 and 3"
        )


def _other_layout(cause: str) -> InputError:
    return InputError(
        f"{cause}; of the model type {MODEL_TYPE}, only Huginn and the retrofitted Llamas are read"
    )


def _read_decoder(
    folder: Path, config: Mapping[str, Any], settings: dict[str, Any], dtype: torch.dtype
) -> LanguageModel:
    try:
        stock, loading = import_transformers().AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"cannot be read as a {config['model_type']} decoder ({cause})") from error
    if loading["missing_keys"]:  # the library would go on with random values
        raise InputError(f"weight {min(loading['missing_keys'])} is missing")
    return loop_decoder(stock, **settings)


def _read_huginn(
    folder: Path, config: Mapping[str, Any], settings: dict[str, Any], dtype: torch.dtype
) -> Huginn:
    files = _files_by_weight(folder)
    files.pop("freqs_cis", None)  # RoPE's table, which follows from the config
    if any("q_norm" in key for key in files):
        raise _other_layout("normalises its queries (q_norm), as a retrofitted OLMo does")
    try:
        sizes = _huginn_config(config, is_retrofit=not any(".norm_3." in key for key in files))
        usual = {
            "depth": config["mean_recurrence"],
            "max_length": min(DEFAULT_MAX_LENGTH, config["block_size"]),
        }
    except KeyError as error:
        raise InputError(f"config.json has no {error.args[0]}") from error
    except TypeError as error:
        raise InputError(f"config.json is damaged ({error})") from error
    with torch.device("meta"):
        model = Huginn(sizes, **(usual | settings))

    wanted = model.state_dict()
    keys = {name: f"transformer.{name}" for name in wanted}  # upstream's, by ours
    is_tied = HEAD not in files and config.get("tie_embeddings", True)
    keys[HEAD] = EMBEDDING if is_tied else HEAD
    missing = sorted(set(keys.values()) - files.keys())
    if missing:
        raise InputError(f"weight {missing[0]} is missing")
    extra = sorted(files.keys() - keys.values())
    if extra:
        raise _other_layout(f"has a weight {extra[0]}")

    weights = {}
    for name, key in keys.items():
        own_dtype = accumulate_dtype(dtype) if name == HEAD else dtype
        weights[name] = _read_weight(files[key], key, wanted[name].shape, own_dtype)
    model.load_state_dict(weights, assign=True)
    return model


def _huginn_config(config: Mapping[str, Any], *, is_retrofit: bool) -> HuginnConfig:
    """Translate upstream's config.json."""

    def count(name: str, default: int | None = None) -> int:
        value = config[name] if default is None else config.get(name, default)
        check_count(f"config.json: {name}", value, 0 if name.startswith("n_layers") else 1, 2**20)
        return value

    def number(section: Mapping[str, Any], name: str) -> float:
        check_number(f"config.json: {name}", section[name])
        return float(section[name])

    width = count("n_embd")
    heads = count("n_heads" if "n_heads" in config else "num_attention_heads")
    key_value_heads = count("num_key_value_heads", heads)
    if heads % key_value_heads or (config["qk_bias"] and key_value_heads != heads):
        raise _other_layout(f"has {heads} heads and num_key_value_heads {key_value_heads}")
    return HuginnConfig(
        is_retrofit=is_retrofit,
        vocab_size=count("padded_vocab_size", count("vocab_size")),
        width=width,
        mlp_width=count("intermediate_size"),
        heads=heads,
        key_value_heads=key_value_heads,
        head_size=count("head_dim", width // heads),
        prelude_layers=count("n_layers_in_prelude"),
        core_layers=count("n_layers_in_recurrent_block"),
        coda_layers=count("n_layers_in_coda"),
        qk_bias=bool(config["qk_bias"]),
        norm_eps=number(config, "norm_eps"),
        rope_base=number(config, "rope_theta" if is_retrofit else "rope_base"),
        rope_scaling=_rope_scaling(config.get("rope_scaling"), is_retrofit=is_retrofit),
        embed_scale=number(config["init_values"], "embed_scale"),
        start_std=number(config["init_values"], "std"),
    )


def _rope_scaling(scaling: Any, *, is_retrofit: bool) -> RopeScaling | None:
    if not scaling:
        return None
    kind = dict(scaling).get("rope_type") or scaling["type"]
    if kind == "default":
        return None
    if kind != "llama3" or not is_retrofit:
        raise _other_layout(f"has rope_scaling of the type {kind!r}")
    return RopeScaling(**{field.name: scaling[field.name] for field in fields(RopeScaling)})


def _files_by_weight(folder: Path) -> dict[str, Path]:
    """Return the file that holds each weight: one of the index's shards, or the only file."""
    names = {"model.safetensors"}
    if (folder / INDEX).is_file():
        weight_map = read_json(folder / INDEX).get("weight_map")
        if not isinstance(weight_map, dict):
            raise InputError(f"{INDEX} has no weight_map")
        names = set(map(str, weight_map.values()))
    files: dict[str, Path] = {}
    for name in sorted(names):
        if Path(name).name != name or not (folder / name).is_file():
            raise InputError(f"has no file {name}; weights are read only from safetensors files")
        with _opened(folder / name) as file:
            files |= dict.fromkeys(file.keys(), folder / name)
    return files


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if begins_with(path, b"version https://git-lfs"):
        raise InputError(f"{path.name} is a Git LFS pointer, not the weights; run `git lfs pull`")
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path.name} is damaged or incomplete ({error})") from error


def _read_weight(path: Path, key: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Map one weight into memory, or convert it if it is stored in another dtype.

    Each weight has a private mapping of its own. So one that is converted frees its pages at once,
    and a tied head shares the embedding's memory only until it is tuned.
    """
    with _opened(path) as file:
        weight = file.get_tensor(key)
    if weight.shape != shape:
        raise InputError(
            f"weight {key} has shape {tuple(weight.shape)}, and config.json implies {tuple(shape)}"
        )
    if weight.dtype not in DTYPES.values():
        raise InputError(f"weight {key} holds {weight.dtype}; quantised weights are not read")
    return weight.to(dtype)
