"""Generating with a cache, and evaluating with a large vocabulary, against plain PyTorch.

The weights are random, and there are four layers, of which two are looped. So the head is a larger
share of the work than in a real model.
"""

import sys

import pytest
import torch
import torch.nn.functional as F

import imr_fast
from benchmarks.peak_memory import growth

transformers = pytest.importorskip("transformers")

VOCABULARY = 50_257
SEQUENCES, LENGTH, DEPTH = 64, 256, 4
PROMPT, NEW_TOKENS = 64, 64


def looped_gpt2(width):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=width, n_head=4, n_layer=4)
    return imr_fast.loop_decoder(transformers.GPT2LMHeadModel(config), layers=(1, 3))


@torch.no_grad()
def plain_features(model, tokens, depth):
    """Yield the input of the head at each depth, from the library's layers alone."""
    body = model.decoder
    encoded = body.h[0](body.wte(tokens) + body.wpe(torch.arange(tokens.shape[1])))
    state = encoded
    for _ in range(depth):
        state = body.h[2](body.h[1]((state + encoded) / 2))
        yield body.ln_f(body.h[3](state))


@torch.no_grad()
def plain_generate(model, tokens, readout):
    """Run the whole sequence for each new token, and the head on its last place only."""
    for _ in range(NEW_TOKENS):
        features = torch.stack([each[:, -1] for each in plain_features(model, tokens, DEPTH)])
        chosen = features.mean(0) if readout == "mean" else features[-1]
        tokens = torch.cat([tokens, model.lm_head(chosen).argmax(-1, keepdim=True)], 1)
    return tokens


@torch.no_grad()
def plain_evaluation(model, inputs, targets):
    """Return (depth, readout, figure): the perplexity and the token accuracy.

    It keeps a running sum of the logits, so it applies the head only once at each depth.
    """
    sums = torch.zeros(DEPTH, 2, 2, dtype=torch.float64)
    for x, target in zip(inputs.split(1), targets, strict=True):
        total = 0
        for done, features in enumerate(plain_features(model, x, DEPTH)):
            last = model.lm_head(features[0])
            total = total + last
            for place, logits in enumerate((total / (done + 1), last)):
                sums[done, place, 0] += F.cross_entropy(logits, target, reduction="sum")
                sums[done, place, 1] += (logits.argmax(-1) == target).sum()
    means = sums / targets.numel()
    means[..., 0].exp_()
    return means


def examples():
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(VOCABULARY, (SEQUENCES, LENGTH + 1), generator=generator)
    return tokens[:, :-1], tokens[:, 1:]


@pytest.mark.parametrize("readout", ["mean", "last"])
def test_generation(race, readout):
    model = looped_gpt2(768)
    prompt = examples()[0][:1, :PROMPT]

    def cached():
        options = {"new_tokens": NEW_TOKENS, "depth": DEPTH, "readout": readout}
        return imr_fast.generate(model, prompt, **options)

    def plain():
        return plain_generate(model, prompt, readout)

    assert torch.equal(cached(), plain())
    case = f"Generating {NEW_TOKENS} tokens after {PROMPT}, depth {DEPTH}, {readout} readout"
    rivals = {"plain, recomputing": plain}
    race(case, "generate", cached, NEW_TOKENS * DEPTH, target=4, rounds=2, rivals=rivals)


def test_evaluation(race):
    model = looped_gpt2(256)
    found = {}

    def ours():
        found["ours"] = imr_fast.run_evaluation(model, examples(), task="text", depth=DEPTH)

    def plain():
        found["plain"] = plain_evaluation(model, *examples())

    case = f"Evaluating {SEQUENCES} sequences of {LENGTH} tokens, {VOCABULARY:,} classes"
    updates = SEQUENCES * DEPTH
    race(case, "run_evaluation", ours, updates, target=1 / 1.2, rounds=1, rivals={"plain": plain})
    for place, readout in enumerate(("mean", "last")):
        expected = found["plain"][:, place, 0].tolist()
        assert found["ours"]["perplexity"][readout] == pytest.approx(expected, rel=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_evaluation_memory(record_memory):
    model = looped_gpt2(256)
    data = examples()
    peak = growth("cpu", lambda: imr_fast.run_evaluation(model, data, task="text", depth=DEPTH))
    case = f"Evaluating {SEQUENCES} sequences of {LENGTH} tokens, beside the weights"
    record_memory(case, peak, 2e9, "the limit", 1)
