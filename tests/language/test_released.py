"""Real models from the Hub. These tests skip where it cannot be reached."""

import math

import pytest
import torch
import torch.nn.functional as F

import imr_fast
from tests.language.small import from_the_hub

TEXTS = [
    "The ferry leaves the harbour at seven, and reaches the island a little before noon.",
    "Water boils sooner on a mountain.",
    "She counted the stairs again.",
]


@pytest.mark.parametrize(
    ("name", "layers"),
    [("distilbert/distilgpt2", (2, 4)), ("HuggingFaceTB/SmolLM2-135M-Instruct", (14, 16))],
)
def test_depth_one_has_the_stock_models_perplexity(name, layers):
    transformers = pytest.importorskip("transformers")
    folder = from_the_hub(name)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    sequences = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"]
    with torch.no_grad():
        rows = [torch.tensor(tokens) for tokens in sequences]
        losses = [
            F.cross_entropy(stock(x[None]).logits[0, :-1], x[1:], reduction="none") for x in rows
        ]
    expected = math.exp(torch.cat(losses).mean())

    model = imr_fast.loop_decoder(stock, layers=layers)
    report = imr_fast.run_evaluation(model, TEXTS, depth=1, token_examples=1)
    assert report["perplexity"]["mean"] == pytest.approx([expected], rel=1e-4)
    assert "".join(report["tokens"][0]["text"]) == TEXTS[0][:-1]

    padded = model([tokens[:-1] for tokens in sequences], depth=1).last_logits
    losses = [
        F.cross_entropy(z[: len(x) - 1], x[1:], reduction="none")
        for z, x in zip(padded, rows, strict=True)
    ]
    assert math.exp(torch.cat(losses).mean()) == pytest.approx(expected, rel=1e-4)
