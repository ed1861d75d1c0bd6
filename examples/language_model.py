"""Loop two layers of SmolLM2-135M, and see what the mean readout does to its perplexity.

It needs the extra `text`, and downloads 270 MB once. The text is from Python's own manual.
"""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM

import imr_fast

DEPTHS = (1, 2, 4, 8, 16)


def main(
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    layers: tuple[int, int] = (14, 16),
    passages: int = 16,
) -> dict[float, dict[str, list[float]]]:
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    texts = [" ".join(topics[topic].split()[:80]) for topic in sorted(topics)[::4][:passages]]

    curves = {}
    print("inject  readout", *(f"{f'depth {depth}':>9}" for depth in DEPTHS))
    for inject in (0.0, 0.5):
        model = imr_fast.loop_decoder(stock, layers=layers, inject=inject)
        report = imr_fast.run_evaluation(
            model, texts, depth=DEPTHS[-1], score_depths=DEPTHS, token_examples=1
        )
        curves[inject] = report["perplexity"]
        for readout, curve in report["perplexity"].items():
            print(f"{inject:6}  {readout:7}", *(f"{curve[depth - 1]:9.1f}" for depth in DEPTHS))

    (trace,) = report["tokens"]
    tokens = zip(trace["text"], trace["last_changing"], strict=True)
    print("\nAfter the tokens in brackets, the last state's prediction keeps changing:")
    print("".join(f"[{token}]" if changing else token for token, changing in tokens))

    prompt = model.tokenizer("A function in Python is")
    from_mean = imr_fast.generate(model, prompt, new_tokens=20, depth=8, readout="mean")
    from_last = imr_fast.generate(model, prompt, new_tokens=20, depth=8, readout="last")
    print("\nmean:", model.tokenizer.decode(from_mean[0]))
    print("last:", model.tokenizer.decode(from_last[0]))
    return curves


if __name__ == "__main__":
    main()
