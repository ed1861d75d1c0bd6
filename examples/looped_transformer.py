"""A looped Transformer that fills each blank with the digit before it.

Attention reaches only two positions back, so a digit travels that far in an update. The model
trains on 10 positions, and solves longer inputs by running deeper.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import imr_fast

DIGITS, WIDTH, HEADS, REACH = 6, 32, 2, 2


class Step(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, state: Tensor, encoded: Tensor) -> Tensor:
        h, places = state + encoded, torch.arange(state.shape[1], device=state.device)
        back = places[:, None] - places
        # The slope tells the positions in reach apart, whatever the length.
        bias = torch.where((back >= 0) & (back <= REACH), -back.to(h), -torch.inf)
        q, k, v = self.qkv(h).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)
        h = F.layer_norm(h + self.out(mixed), [WIDTH])
        return F.layer_norm(h + self.mlp(h), [WIDTH])


def model() -> imr_fast.ImR:
    head, encode = nn.Linear(WIDTH, DIGITS), nn.Embedding(DIGITS, WIDTH)
    return imr_fast.ImR(Step(), head, encode=encode, start=torch.zeros_like, depth=6, grad_steps=6)


def problems(count: int, length: int) -> tuple[Tensor, Tensor]:
    """0 is a blank. The first position never is."""
    x = torch.randint(1, DIGITS, (count, length))
    x[:, 1:] *= torch.rand(count, length - 1) < 2 / length
    latest = torch.where(x > 0, torch.arange(length), 0).cummax(1).values
    return x, x.gather(1, latest)


def main(steps: int = 600, examples: int = 200) -> dict[str, Any]:
    torch.manual_seed(0)
    data = problems(5000, 10)
    run = imr_fast.run_training(model=model(), data=data, steps=steps, lean=False, evaluate=False)

    # Shorter inputs are padded, with targets that are not scored.
    x, target = problems(examples, 32)
    lengths = torch.tensor([8, 16, 24, 32]).repeat(examples // 4)
    target[torch.arange(32) >= lengths[:, None]] = -1
    out = run.folder / "longer"
    report = imr_fast.run_evaluation(
        run.model, (x, target), depth=128, groups={"length": lengths}, out=out
    )
    for length, figures in report["by_length"].items():
        curve = figures["accuracy"]["mean"]
        print(f"length {length}: {curve[5]:.0%} solved at depth 6, and {curve[-1]:.0%} at 128")
    print(f"Report: {out / 'report.html'}")
    return report


if __name__ == "__main__":
    main()
