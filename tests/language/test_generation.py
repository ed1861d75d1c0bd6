"""Generating text with a cache for each recurrence."""

import pytest
import torch

import imr_fast
from imr_fast.errors import InputError
from tests.language.small import KINDS, language_model, sequences, stock_model


def recomputed(model, prompt, count, readout, **options):
    tokens = list(prompt)
    for _ in range(count):
        logits = getattr(model([tokens], **options), f"{readout}_logits")
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


@pytest.mark.parametrize("readout", ["mean", "last"])
@pytest.mark.parametrize("kind", [*KINDS, "mistral", "gemma3_text", "gpt_neox"])
def test_the_cache_gives_the_tokens_of_recomputing_each_prompt_alone(kind, readout):
    model = language_model(kind)
    prompts = sequences(7, 2)
    seeds = torch.tensor([5, 6])
    found = imr_fast.generate(model, prompts, new_tokens=8, depth=3, readout=readout, seeds=seeds)
    assert found.shape == (2, 15)
    for row, prompt in enumerate(prompts):
        expected = recomputed(model, prompt, 8, readout, depth=3, seeds=seeds[row : row + 1])
        assert found[row].tolist() == [-1] * (7 - len(prompt)) + expected


@pytest.mark.parametrize("layers", [(0, 2), (2, 4)])
def test_a_loop_at_either_end_with_a_burn_in(layers):
    model = imr_fast.loop_decoder(stock_model("llama"), layers=layers)
    (prompt,) = sequences(5)
    found = imr_fast.generate(model, prompt, new_tokens=8, depth=4, burn_in=2)
    assert found[0].tolist() == recomputed(model, prompt, 8, "mean", depth=4, burn_in=2)


@pytest.mark.parametrize("kind", ["huginn", "mistral"])
def test_a_long_prompt_is_read_in_pieces(kind):
    model = language_model(kind)
    prompts = sequences(140, 3)
    seeds = torch.tensor([5, 6])
    found = imr_fast.generate(model, prompts, new_tokens=3, depth=2, seeds=seeds)
    for row, prompt in enumerate(prompts):
        expected = recomputed(model, prompt, 3, "mean", depth=2, seeds=seeds[row : row + 1])
        assert found[row, -3:].tolist() == expected[-3:]


def test_each_token_passes_through_the_layers_once():
    model = language_model("huginn")
    lengths = []
    model.adapter.register_forward_hook(lambda _, given, out: lengths.append(out.shape[1]))
    imr_fast.generate(model, sequences(5), new_tokens=3, depth=2)
    assert lengths == [5, 5, 1, 1, 1, 1]


def test_samples_follow_the_tempered_distribution_of_the_likeliest():
    model = language_model("llama")
    prompts = torch.tensor(sequences(2)).expand(2000, -1)
    best = model(prompts[:1], depth=2).mean_logits[0, -1].topk(4)

    def sample():
        options = {"temperature": 0.3, "top_k": 4, "generator": torch.Generator().manual_seed(1)}
        return imr_fast.generate(model, prompts, new_tokens=1, depth=2, **options)[:, -1]

    shares = (sample()[:, None] == best.indices).float().mean(0)
    assert shares.sum().item() == pytest.approx(1)
    torch.testing.assert_close(shares, (best.values / 0.3).softmax(0), atol=0.04, rtol=0)
    assert torch.equal(sample(), sample())


def test_a_stop_token_ends_its_sequence_alone():
    model = language_model("llama")
    free = imr_fast.generate(model, sequences(4, 4), new_tokens=5)[:, 4:]
    stop = int(free[0, 1])
    assert stop not in free[1] and stop != free[0, 0]
    found = imr_fast.generate(model, sequences(4, 4), new_tokens=5, stop=[stop])[:, 4:]
    assert found.tolist() == [[*free[0, :2].tolist(), -1, -1, -1], free[1].tolist()]


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ([[4, 5], []], {}, "a prompt is empty"),
        ([4, 96], {}, "token 96 is outside"),
        ("Once upon", {}, r"model\.tokenizer\(text\)"),
        ([4.5], {}, "whole numbers"),
        ([4], {"readout": "both"}, "mean or last"),
        ([4], {"new_tokens": 0}, "new_tokens"),
        ([4], {"temperature": -1}, "temperature"),
    ],
)
def test_bad_arguments(tokens, options, message):
    with pytest.raises(InputError, match=message):
        imr_fast.generate(language_model("huginn"), tokens, **options)


def test_a_model_of_puzzles_is_refused():
    with pytest.raises(InputError, match="not a DeepThinking"):
        imr_fast.generate(imr_fast.DeepThinking(4), [1, 2])
