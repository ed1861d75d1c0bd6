"""ImR around a stock nn.TransformerEncoderLayer: learn to sort, then think for longer."""

import torch
from torch import Tensor, nn

import imr_fast

DIGITS, LENGTH, WIDTH = 6, 6, 32


class Step(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(DIGITS, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 64, dropout=0.0, batch_first=True)

    def forward(self, state: Tensor, x: Tensor) -> Tensor:
        return self.layer(state + self.embedding(x) + self.positions)


def problems(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Digits, the same digits in order, and a starting state."""
    x = torch.randint(DIGITS, (count, LENGTH))
    return x, x.sort().values, torch.zeros(count, LENGTH, WIDTH)


def main() -> float:
    torch.manual_seed(0)
    module = imr_fast.ImR(Step(), nn.Linear(WIDTH, DIGITS), depth=6, grad_steps=2)
    optimizer = torch.optim.AdamW(module.parameters(), lr=5e-3)
    for _ in range(300):
        x, target, state = problems(64)
        loss = nn.functional.cross_entropy(module(x, state).mean_logits.mT, target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    x, target, state = problems(200)
    out = module.eval()(x, state, depth=200, grad_steps=None)
    accuracy = (out.mean_logits.argmax(-1) == target).all(1).float().mean().item()
    print(f"sorted at depth 200: {accuracy:.0%}")
    return accuracy


if __name__ == "__main__":
    main()
