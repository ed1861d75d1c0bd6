"""imr-fast generate: continue a text with a looped language model."""

from typing import Literal

import torch

from imr_fast.checkpoints.load import load
from imr_fast.cli import console
from imr_fast.cli.loading import Config, Device, named_dtype, overrides_in
from imr_fast.core.tensors import working_device
from imr_fast.errors import InputError, check_count
from imr_fast.models import generation


def generate(
    model: str,
    prompt: str,
    /,
    new_tokens: int = 64,
    depth: int | None = None,
    readout: Literal["mean", "last"] | None = None,
    burn_in: int | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    seed: int = 0,
    config: Config = (),
    device: Device = "auto",
    precision: Literal["float32", "bfloat16", "float16", "float64"] = "float32",
) -> None:
    """Continue a text with a looped language model, and print the text with its continuation.

    Args:
        model: A Huginn, a retrofitted Llama or an ordinary decoder, as a folder or a name on the
            Hub; or the run of a tuned head. An ordinary decoder needs the layers to loop, such as
            --config 'layers=[2,4]' for layers 2 and 3.
        prompt: The text to continue.
        new_tokens: The most tokens to add. The model may end the text earlier.
        depth: Recurrent updates for each token; by default the model's own.
        readout: The logits to decode; by default those that the head was tuned on, or the mean.
        burn_in: Updates left out of the mean; by default as in tuning, or else 0.
        temperature: 0 takes the likeliest token. Above 0, tokens are sampled.
        top_k: Sample from only this many of the likeliest tokens.
        seed: Seeds the samples and the random start.
        precision: The dtype of the weights and of the arithmetic.
    """
    check_count("seed", seed, 0, 2**63 - 1)
    place = working_device(device)
    lm = load(model, device=place, dtype=named_dtype(precision), config=overrides_in(config))
    if not isinstance(lm, generation.LanguageModel):
        raise InputError(f"{model}: is no language model; use imr-fast solve or imr-fast predict")
    tokenizer = lm.tokenizer
    (tokens,) = generation.generate(
        lm,
        [tokenizer(prompt)["input_ids"]],
        new_tokens=new_tokens,
        depth=depth,
        readout=readout,
        burn_in=burn_in,
        temperature=temperature,
        top_k=top_k,
        stop=[] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id],
        generator=torch.Generator().manual_seed(seed),
    )
    written = tokens[tokens != generation.PADDING].tolist()
    console.say(
        tokenizer.decode(written, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    )
