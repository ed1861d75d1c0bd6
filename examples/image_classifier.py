"""A weight-tied image classifier: one looped convolution tells four noisy shapes apart."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

import imr_fast

SIDE, WIDTH = 12, 16
_Y, _X = torch.meshgrid(torch.arange(-2, 3), torch.arange(-2, 3), indexing="ij")
# A plus, a cross, a square and a diamond.
SHAPES = torch.stack(
    [_X * _Y == 0, _X.abs() == _Y.abs(), _X.abs().maximum(_Y.abs()) == 2, _X.abs() + _Y.abs() == 2]
)


class Shapes(Dataset[tuple[Tensor, int]]):
    def __init__(self, first: int, count: int) -> None:
        self.first, self.count = first, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        generator, label = torch.Generator().manual_seed(self.first + index), index % len(SHAPES)
        image = 0.3 * torch.randn(1, SIDE, SIDE, generator=generator)
        top, left = torch.randint(SIDE - 4, (2,), generator=generator).tolist()
        image[0, top : top + 5, left : left + 5] += SHAPES[label]
        return image, label


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.GroupNorm(4, WIDTH)

    def forward(self, state: Tensor, encoded: Tensor) -> Tensor:
        return self.norm(self.conv(state) + encoded).relu()


def pooled(outputs: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(WIDTH, outputs))


def model() -> imr_fast.ImR:
    return imr_fast.ImR(
        Block(),
        pooled(len(SHAPES)),
        encode=nn.Conv2d(1, WIDTH, 3, padding=1),
        start=torch.zeros_like,
        halt=pooled(1),
        depth=4,
        grad_steps=4,
    )


def top_two(logits: Tensor, target: Tensor) -> Tensor:
    return (logits.topk(2).indices == target[:, None]).any(1)


def main(steps: int = 600, examples: int = 400) -> dict[str, Any]:
    torch.manual_seed(0)
    run = imr_fast.run_training(model=model(), data=Shapes(0, 10_000), steps=steps, evaluate=False)
    report = imr_fast.run_evaluation(
        run.model,
        Shapes(10_000, examples),
        depth=32,
        metrics={"top two": top_two},
        groups={"shape": lambda x, target: target},
    )
    print(imr_fast.compare({"shapes": report}))
    return report


if __name__ == "__main__":
    main()
