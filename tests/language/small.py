"""Small language models with random weights, and a tokenizer for them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import imr_fast

FIXTURES = Path(__file__).parents[1] / "fixtures" / "language"
VOCABULARY = 96
TRAINED_TO_LOOP = ["huginn", "retrofitted-llama"]
KINDS = [*TRAINED_TO_LOOP, "gpt2", "llama"]

_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
_GPT2 = {"n_embd": 32, "n_layer": 4, "n_head": 4, "n_positions": 48}
SIZES = {
    "gpt2": _GPT2,
    "gptj": _GPT2 | {"rotary_dim": 4},
    "gpt_neox": _LLAMA,
    "opt": _LLAMA | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 4},
    "qwen3": _LLAMA,
    "olmo2": _LLAMA,
    "granite": _LLAMA | {"logits_scaling": 4.0, "embedding_multiplier": 3.0},
    "cohere": _LLAMA,
    "gemma2": _LLAMA,
    "gemma3_text": _LLAMA
    | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
}


def stock_model(kind, **changes):
    transformers = pytest.importorskip("transformers")
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    settings = tokens | {"initializer_range": 0.2} | SIZES[kind] | changes
    config = transformers.AutoConfig.for_model(kind, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def language_model(kind):
    if kind in TRAINED_TO_LOOP:
        return imr_fast.load(FIXTURES / kind)
    return imr_fast.loop_decoder(stock_model(kind), layers=(1, 3))


def sequences(*lengths):
    generator = torch.Generator().manual_seed(len(lengths))
    return [torch.randint(3, VOCABULARY, (n,), generator=generator).tolist() for n in lengths]


def shifted(token_lists):
    return [(tokens[:-1], tokens[1:]) for tokens in token_lists]


def copy_of(kind, folder="model", **changes):
    """Copy a fixture, with some entries of its config.json changed, or removed for None."""
    folder = Path(shutil.copytree(FIXTURES / kind, folder))
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {name: value for name, value in config.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def add_tokenizer(folder, *, opens_texts=False):
    """Store a tokenizer that has a token for each letter, digit and common sign."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, decoders, models, processors

    characters = ["<unk>", "<s>", "</s>", "\n", "é", *map(chr, range(32, 123))]
    numbers = {character: number for number, character in enumerate(characters)}
    tokenizer = Tokenizer(models.BPE(numbers, [], unk_token="<unk>"))
    tokenizer.decoder = decoders.Fuse()
    if opens_texts:
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
    wrapped.save_pretrained(folder)
    return folder


def from_the_hub(name):
    """Return the folder of a model on the Hub, or skip the test."""
    import huggingface_hub

    try:
        patterns = ["config.json", "model.safetensors", "tokenizer*.json"]
        return huggingface_hub.snapshot_download(name, allow_patterns=patterns)
    except Exception as error:  # the client's errors differ from release to release
        pytest.skip(f"needs {name}, and the Hub cannot be reached ({type(error).__name__})")
