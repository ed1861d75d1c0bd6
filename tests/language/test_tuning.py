"""Tuning a language model's head, its checkpoints, and the commands."""

import json
import runpy
from pathlib import Path

import pytest
import safetensors.torch
import torch

import imr_fast
from imr_fast.errors import InputError
from tests.helpers import ROOT
from tests.language.small import add_tokenizer, copy_of, language_model, shifted, stock_model

TEXTS = [f"{number} is a number{'.' * (number % 5)}" for number in range(30)]
SHORT = {"steps": 12, "warmup": 1, "lr": 0.01, "depth": 3, "device": "cpu", "evaluate": False}


def counting(starts):
    return shifted([list(range(start, start + 6 + start % 4)) for start in starts])


def perplexity(model, data):
    return imr_fast.run_evaluation(model, data, depth=3)["perplexity"]["mean"][-1]


def beside_head(model):
    return {k: v.clone() for k, v in model.state_dict().items() if not k.startswith("lm_head")}


@pytest.mark.parametrize("kind", ["huginn", "gpt2"])  # both tie their heads
def test_tuning_lowers_the_perplexity_and_changes_only_the_head(kind):
    model = language_model(kind)
    train, validation = counting(range(0, 40, 2)), counting(range(1, 40, 8))
    probe = {"x": validation[0][0], "seeds": torch.tensor([1]), "depth": 3}
    before, weights, state = perplexity(model, validation), beside_head(model), model(**probe).state

    options = SHORT | {"data": train, "validation_data": validation, "out": "run"}
    run = imr_fast.run_training(model=model, method="finetune", **options)
    assert perplexity(run.model, validation) < 0.8 * before
    torch.testing.assert_close(beside_head(run.model), weights, rtol=0, atol=0)
    assert torch.equal(run.model(**probe).state, state)
    for path in ("run/best.safetensors", "run/last.safetensors"):
        names = " ".join(safetensors.torch.load_file(path))
        assert "lm_head" in names and "wte" not in names and "attn" not in names


def test_the_stock_model_is_left_as_it_was():
    stock = stock_model("gpt2")
    weights = {name: weight.clone() for name, weight in stock.state_dict().items()}
    model = imr_fast.loop_decoder(stock, layers=(1, 3))
    imr_fast.run_training(model=model, method="finetune", data=counting(range(20)), **SHORT)
    torch.testing.assert_close(stock.state_dict(), weights, rtol=0, atol=0)
    assert stock.lm_head.weight is stock.transformer.wte.weight


def test_a_head_finds_its_base_and_refuses_another():
    stock_model("llama").save_pretrained("base")
    model = imr_fast.load("base", config={"layers": (1, 3), "inject": 0.3, "depth": 5})
    with torch.no_grad():
        model.lm_head.weight.mul_(2)
    imr_fast.save(model, "head.safetensors")
    x = [4, 5, 6]
    assert torch.equal(imr_fast.load("head.safetensors")(x).mean_logits, model(x).mean_logits)

    other_loop = imr_fast.load("base", config={"layers": (1, 3)})
    for other in (other_loop, language_model("llama")):
        with pytest.raises(InputError, match="base"):
            imr_fast.load("head.safetensors", model=other)


def test_the_commands_from_a_file_of_text_to_generated_text(command):
    folder = add_tokenizer(copy_of("huginn"), opens_texts=True)
    Path("texts.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    printed = command("evaluate", folder, "--data", "texts.jsonl", "--out", "report")
    assert "perplexity" in printed.lower()
    before = json.loads(Path("report/report.json").read_text())
    assert before["depth"] == 6

    flags = ["--steps", 60, "--lr", 0.05, "--depth", 2, "--out", "run"]
    command("finetune", folder, "--data", "texts.jsonl", *flags)
    assert perplexity(imr_fast.load("run"), "texts.jsonl") < before["perplexity"]["mean"][2] / 4

    tuned = imr_fast.load("run")
    options = {"new_tokens": 5, "generator": torch.Generator().manual_seed(0)}
    expected = imr_fast.generate(tuned, tuned.tokenizer("7 is a"), **options)[0, 1:]
    printed = command("generate", "run", "7 is a", "--new-tokens", 5)
    assert printed.strip() == tuned.tokenizer.decode(expected).strip()


def test_the_commands_loop_an_ordinary_decoder(command):
    stock_model("gpt2").save_pretrained("gpt2")
    add_tokenizer("gpt2")
    Path("text.txt").write_text(" ".join(TEXTS))
    flags = ["--config", "layers=[1,3]", "--data", "text.txt", "--steps", 2, "--out", "run"]
    command("finetune", "gpt2", *flags)
    assert imr_fast.load("run").config.layers == (1, 3)
    printed = command("generate", "gpt2", "7 is a", "--config", "layers=[1,3]", "--new-tokens", 2)
    assert printed.startswith("7 is a")


def test_generate_refuses_a_model_of_puzzles(command):
    assert "no language model" in command("generate", "dt-maze-small", "Once", status=2)


def test_the_example_on_a_small_model(capsys):
    stock_model("llama").save_pretrained("llama")
    main = runpy.run_path(str(ROOT / "examples" / "language_model.py"))["main"]
    curves = main(add_tokenizer("llama"), layers=(1, 3), passages=1)
    assert curves[0.0]["last"][0] == pytest.approx(curves[0.5]["mean"][0])
    assert curves[0.0]["last"][-1] != pytest.approx(curves[0.5]["last"][-1])
    assert "mean: A function in Python is" in capsys.readouterr().out
