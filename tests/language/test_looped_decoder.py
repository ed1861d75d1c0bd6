"""Looping the layers of a decoder of transformers."""

import pytest
import torch

import imr_fast
from imr_fast.errors import InputError
from tests.language.small import SIZES, copy_of, sequences, stock_model

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("kind", sorted(SIZES.keys() - {"gemma2"}))
def test_depth_one_is_the_stock_model_on_unequal_lengths(kind):
    stock = stock_model(kind)
    batch = sequences(11, 3, 7)
    out = imr_fast.loop_decoder(stock, layers=(1, 3))(batch, depth=1)
    for row, tokens in enumerate(batch):
        expected = stock(torch.tensor([tokens])).logits[0]
        torch.testing.assert_close(out.mean_logits[row, : len(tokens)], expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("layers", "inject"), [((1, 3), 0.0), ((0, 2), 0.5), ((2, 4), 0.2)])
def test_deeper_states_follow_the_equation(layers, inject):
    stock = stock_model("gpt2")
    body = stock.transformer
    x = torch.tensor(sequences(9))
    first, end = layers

    def run(blocks, hidden):
        return torch.nn.Sequential(*blocks)(hidden)

    encoded = run(body.h[:first], body.wte(x) + body.wpe(torch.arange(9)))
    state = encoded
    logits = []
    for _ in range(3):
        state = run(body.h[first:end], (1 - inject) * state + inject * encoded)
        logits.append(stock.lm_head(body.ln_f(run(body.h[end:], state))))

    out = imr_fast.loop_decoder(stock, layers=layers, inject=inject)(x, depth=3)
    torch.testing.assert_close(out.last_logits, logits[-1], atol=2e-5, rtol=0)
    torch.testing.assert_close(out.mean_logits, sum(logits) / 3, atol=2e-5, rtol=0)


def test_train_mode_brings_no_dropout():
    model = imr_fast.loop_decoder(stock_model("gpt2").train(), layers=(1, 3)).train()
    x = sequences(9)
    assert torch.equal(model(x).mean_logits, model(x).mean_logits)


def test_a_folder_is_looped_by_its_config():
    stock = stock_model("llama")
    stock.save_pretrained("llama")
    x = sequences(9)
    expected = imr_fast.loop_decoder(stock, layers=(1, 3), inject=0.25)(x).mean_logits
    model = imr_fast.load("llama", config="layers=[1,3],inject=0.25")
    torch.testing.assert_close(model(x).mean_logits, expected)
    with pytest.raises(InputError, match="say which of its layers to loop"):
        imr_fast.load("llama")


def test_a_type_that_needs_its_own_code_is_refused():
    folder = copy_of("huginn", model_type="some_new_loop")
    with pytest.raises(InputError, match=r"'some_new_loop'.* own code is never run"):
        imr_fast.load(folder, config={"layers": (0, 1)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": (2, 2)}, "left out as in a slice"),
        ({"layers": (1, 5)}, "from 2 to 4"),
        ({"layers": (-1, 2)}, "first looped layer"),
        ({"layers": 2}, r"must be \(first, end\)"),
        ({"layers": (1, 2), "inject": 1.5}, "inject must be from 0 to 1"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(InputError, match=message):
        imr_fast.loop_decoder(stock_model("llama"), **options)


def test_models_that_looping_would_get_wrong_are_refused():
    with pytest.raises(InputError, match="with its language head"):
        imr_fast.loop_decoder(stock_model("llama").model, layers=(1, 3))
    with pytest.raises(InputError, match="final_logit_softcapping"):
        imr_fast.loop_decoder(stock_model("gemma2"), layers=(1, 3))
    with pytest.raises(InputError, match="does not give its own logits"):
        imr_fast.loop_decoder(stock_model("llama", is_causal=False), layers=(1, 3))


def test_more_tokens_than_positions_are_refused():
    model = imr_fast.loop_decoder(stock_model("gpt2"), layers=(1, 3))
    with pytest.raises(InputError, match="49 tokens, and this model has positions for 48"):
        model(sequences(49))
