"""The text task: its data, its perplexity, and the trace of each token."""

import gzip
import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import imr_fast
from imr_fast.errors import InputError
from tests.language.small import (
    KINDS,
    VOCABULARY,
    add_tokenizer,
    copy_of,
    language_model,
    sequences,
    shifted,
    stock_model,
)

TEXTS = ["A café, <b>open</b>.\nAll night.", "=1+1", 'He said "no" twice.']


@pytest.fixture
def model():
    """A looped Llama with a tokenizer. Its start is not random."""
    stock_model("llama").save_pretrained("llama")
    return imr_fast.load(add_tokenizer("llama"), config={"layers": (1, 3)})


def perplexity_of(model, pairs, depth, readout, burn_in=0):
    total = 0.0
    for x, target in pairs:
        out = model([x], depth=depth, burn_in=min(burn_in, depth - 1))
        logits = getattr(out, f"{readout}_logits")[0]
        total += F.cross_entropy(logits, torch.tensor(target), reduction="sum").item()
    return math.exp(total / sum(token >= 0 for _, target in pairs for token in target))


def perplexity(model, data, **options):
    return imr_fast.run_evaluation(model, data, depth=2, **options)["perplexity"]["mean"][-1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_padded_batch_gives_each_sequence_what_it_has_alone(kind):
    model = language_model(kind)
    batch = sequences(12, 4, 9)
    seeds = torch.tensor([3, 4, 5])
    options = {"depth": 3, "noise": 0.01}
    logits = model(batch, seeds=seeds, **options).mean_logits
    exponents = imr_fast.lyapunov(model, model.padded(batch), seeds=seeds, count=2, **options)
    for row, tokens in enumerate(batch):
        x = torch.tensor([tokens])
        own = options | {"seeds": seeds[row : row + 1]}
        alone = model(x, **own).mean_logits[0]
        torch.testing.assert_close(logits[row, : len(tokens)], alone, atol=2e-5, rtol=0)
        alone = imr_fast.lyapunov(model, x, count=2, **own)[0]
        torch.testing.assert_close(exponents[row], alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_model_takes_a_tokenizers_padded_output(model, side):
    batch = model.tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")
    logits = model(batch).mean_logits[1][batch["attention_mask"][1] == 1]
    torch.testing.assert_close(logits, model(model.tokenizer(TEXTS[1])).mean_logits[0])


@pytest.mark.parametrize("burn_in", [0, 3])
def test_the_perplexity_is_over_tokens_at_each_depth(burn_in):
    model = language_model("gpt2")
    pairs = shifted(sequences(30, 2, 29, 5))
    pairs[0][1][:4] = [-100] * 4
    report = imr_fast.run_evaluation(model, pairs, task="text", depth=10, burn_in=burn_in)
    for readout in ("mean", "last"):
        expected = [perplexity_of(model, pairs, depth, readout, burn_in) for depth in range(1, 11)]
        assert report["perplexity"][readout] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", ["huginn", "llama"])
def test_no_figure_depends_on_the_batch(kind):
    model = language_model(kind)
    pairs = shifted(sequences(20, 3, 19, 18))
    options = {"task": "text", "depth": 6, "lyapunov": True, "token_examples": 0}
    together = imr_fast.run_evaluation(model, pairs, **options)
    alone = imr_fast.run_evaluation(model, pairs, batch=1, **options)
    assert together["perplexity"]["mean"] == pytest.approx(alone["perplexity"]["mean"], rel=1e-5)
    for row, other in zip(together.rows, alone.rows, strict=True):
        assert (row.regime, row.mean_answer) == (other.regime, other.mean_answer)
        assert row.residual == pytest.approx(other.residual, abs=1e-4)
        assert row.lyapunov == pytest.approx(other.lyapunov, abs=1e-4)


def test_logits_are_made_in_pieces_and_only_at_the_scored_depths():
    model = imr_fast.loop_decoder(stock_model("llama", vocab_size=50_000), layers=(1, 3))
    pairs = shifted(sequences(*[201] * 3))
    rows = []
    model.lm_head.register_forward_hook(lambda _, given, out: rows.append(out[..., 0].numel()))
    options = {"depth": 8, "score_depths": (2,), "batch": 3, "token_examples": 0}
    curve = imr_fast.run_evaluation(model, pairs, **options)["perplexity"]["last"]
    assert [depth for depth, value in enumerate(curve, 1) if value is not None] == [2, 8]
    assert max(rows) < 200 and sum(rows) < 5 * 600
    assert curve[-1] == pytest.approx(perplexity_of(model, pairs, 8, "last"), rel=1e-5)


def test_every_form_of_the_same_texts_gives_the_same_perplexity(model):
    tokenizer = model.tokenizer
    tokens = tokenizer(TEXTS)["input_ids"]
    records = [{"id": 7, "text": text} for text in TEXTS]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    Path("a.jsonl").write_text("\n".join(lines), encoding="utf-8")
    Path("b.txt").write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    Path("c.json").write_text(json.dumps(TEXTS, indent=1))
    Path("d.jsonl").write_text("".join(f"{each}\n" for each in tokens))

    def collate(texts):
        return tokenizer(texts, padding=True, return_tensors="pt")

    inputs, targets = zip(*shifted(tokens), strict=True)
    padded = tokenizer.pad({"input_ids": list(inputs)}, return_tensors="pt")
    forms = [
        (padded, tokenizer.pad({"input_ids": list(targets)}, return_tensors="pt")["input_ids"]),
        TEXTS,
        records,
        tokens,
        shifted(tokens),
        tokenizer(TEXTS),
        tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt"),
        DataLoader(TEXTS, batch_size=2, collate_fn=collate),
        DataLoader(TEXTS, batch_size=2),
        (text for text in TEXTS),
        *("a.jsonl", "b.txt", Path("c.json"), "d.jsonl"),
    ]
    expected = perplexity_of(model, shifted(tokens), 2, "mean")
    found = [perplexity(model, form, token_examples=0) for form in forms]
    assert found == pytest.approx([expected] * len(forms), rel=1e-5)


def test_the_texts_of_a_parquet_file(model):
    parquet = pytest.importorskip("pyarrow.parquet")
    import pyarrow

    parquet.write_table(pyarrow.table({"text": ["", *TEXTS]}), "texts.parquet")
    assert perplexity(model, "texts.parquet") == pytest.approx(perplexity(model, TEXTS))


def test_two_pairs_are_not_taken_for_inputs_and_targets(model):
    pairs = shifted(sequences(6, 6))
    columns = [list(column) for column in zip(*pairs, strict=True)]
    forms = [pairs, tuple(pairs), [list(pair) for pair in pairs], iter(pairs), columns]
    found = [perplexity(model, form, token_examples=0) for form in [*forms, tuple(columns)]]
    assert found == pytest.approx([perplexity_of(model, pairs, 2, "mean")] * 6, rel=1e-5)


def test_labels_are_shifted_as_in_transformers(model):
    batch = model.tokenizer(TEXTS[:1], return_tensors="pt")
    batch["labels"] = batch["input_ids"].clone()
    batch["labels"][:, :9] = -100
    from transformers import AutoModelForCausalLM

    loss = AutoModelForCausalLM.from_pretrained("llama")(**batch).loss
    found = imr_fast.run_evaluation(model, batch, depth=1)["perplexity"]["last"]
    assert found == pytest.approx([loss.exp().item()], rel=1e-5)


@pytest.mark.parametrize("opens_texts", [False, True])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_long_text_is_cut_so_that_each_token_is_predicted_once(opens_texts, encoding):
    folder = add_tokenizer(copy_of("huginn"), opens_texts=opens_texts)
    model = imr_fast.load(folder, config={"max_length": 12})
    Path("text.txt").write_text(TEXTS[0], encoding=encoding, newline="\r\n")
    report = imr_fast.run_evaluation(model, "text.txt", depth=2)
    pieces = report["tokens"]
    assert "".join(t for piece in pieces for t in piece["target"]) == TEXTS[0][1 - opens_texts :]
    assert [len(piece["text"]) for piece in pieces] == [12, 12, 6 + opens_texts]
    assert all((piece["text"][0] == "<s>") == opens_texts for piece in pieces)
    assert any("at most 12 tokens" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "no token to predict"),
        ("a.txt", "one\ncafé".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.txt", gzip.compress(b"some text"), "gzip"),
        ("a.csv", b"id,text\n1,some text", "is a table"),
        ("a.jsonl", b'{"text": "one"}\n{"text": }', "line 2 is not valid JSON"),
        ("a.jsonl", b'{"question": "one", "answer": "two"}', "has question, answer"),
    ],
)
def test_a_file_that_is_no_text_is_named(model, name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        perplexity(model, name)


def test_pairs_that_cannot_be_next_tokens(model):
    batch = sequences(5, 5, 5)
    with pytest.raises(InputError, match="a target for each input token"):
        perplexity(model, [(tokens, tokens[1:]) for tokens in batch])
    report = imr_fast.run_evaluation(model, [(tokens, tokens) for tokens in batch], depth=1)
    assert any("Each target equals its input" in note for note in report["notes"])


def test_a_model_without_a_tokenizer_asks_for_tokens():
    with pytest.raises(InputError, match="tokenizer"):
        perplexity(language_model("huginn"), TEXTS)


def test_the_trace_shows_where_each_prediction_settled(model):
    (trace,) = imr_fast.run_evaluation(model, TEXTS[:1], depth=4)["tokens"]
    assert "".join(trace["text"]) == TEXTS[0][:-1]
    tokens = model.tokenizer(TEXTS[0][:-1])
    for readout in ("mean", "last"):
        outputs = [model(tokens, depth=depth) for depth in (1, 2, 3, 4)]
        predicted = torch.cat([getattr(out, f"{readout}_logits").argmax(-1) for out in outputs])
        same_from_here = (predicted == predicted[-1]).flip(0).cumprod(0)
        settled_at = 5 - same_from_here.sum(0)
        assert trace[f"{readout}_settled_at"] == settled_at.tolist()
        assert trace[f"{readout}_changing"] == (settled_at > 2).tolist()
        assert len(set(trace[f"{readout}_changing"])) == 2
        assert trace[f"{readout}_prediction"] == model.tokenizer.batch_decode(
            predicted[-1, :, None]
        )


def test_each_token_has_its_own_regime():
    """The logistic map, with a rate for each token: the exponents of 2.5 and of 4 are ∓ log 2."""
    rates = torch.tensor([2.5, 3.2, 4.0], dtype=torch.float64)
    model = imr_fast.ImR(
        lambda state, rate: rate * state * (1 - state),
        nn.Linear(1, VOCABULARY, dtype=torch.float64),
        encode=lambda x: rates[x][..., None],
        start=lambda rate: torch.full_like(rate, 0.3),
    )
    report = imr_fast.run_evaluation(model, [[0, 1, 2, 0]], task="text", depth=300, lyapunov=True)
    (trace,) = report["tokens"]
    assert trace["regime"] == ["fixed point", "cycle", "chaos"]
    assert trace["lyapunov"] == pytest.approx([-math.log(2), -0.916, math.log(2)], abs=0.03)
    assert trace["residual"][0] < 1e-6 < 0.1 < trace["residual"][1]


def test_the_page_leads_with_perplexity_and_keeps_text_as_text(model):
    imr_fast.run_evaluation(model, TEXTS, depth=4, lyapunov=True, out="report")
    page = Path("report/report.html").read_text(encoding="utf-8")
    assert page.lower().index("perplexity") < page.lower().index("accuracy")
    assert "&lt;" in page and "<b>open" not in page
