"""Prefix sums modulo 2, as Deep Thinking poses them: a bit is given as −0.5 or 0.5."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast.data.dataset import DataSet, Part
from imr_fast.data.splitting import draw
from imr_fast.errors import check_count
from imr_fast.tasks.builtin import RuledTask


class PrefixSums(RuledTask):
    _name, title = "prefix-sums", "prefix sums"
    class_axis, stability_window = 1, 101

    def has_shape(self, x: Tensor, target: Tensor) -> bool:
        return target.dim() == 1 and x.shape == (1, len(target)) and bool((x.abs() == 0.5).all())

    def is_valid(self, x: Tensor, prediction: Tensor) -> bool:
        return torch.equal((x[0] > 0).cumsum(0) % 2, prediction.long())

    def groups(self, x: Tensor, target: Tensor) -> dict[str, Any]:
        return {"size": len(target)}

    def draw(self, axes: Any, x: Tensor, prediction: Tensor, target: Tensor) -> None:
        """The input above the prediction, whose wrong bits are orange."""
        colours = torch.stack([x[0] > 0, prediction > 0])[..., None].repeat(1, 1, 3).float()
        colours[1, prediction != target] = torch.tensor([1.0, 0.6, 0.1])
        axes.imshow(colours.numpy(), aspect=len(target) / 8, interpolation="nearest")


def prefix_sums_set(split: str, count: int, *, bits: int = 32, seed: int = 0) -> DataSet:
    check_count("bits", bits, 1)
    check_count("seed", seed, 0)

    def make(number: int) -> np.ndarray:
        return np.random.default_rng([seed, bits, number]).integers(2, size=bits, dtype=np.uint8)

    drawn = np.stack([make(number) for number in draw(split, count, make)])
    sums = np.bitwise_xor.accumulate(drawn, 1)
    inputs = drawn[:, None].astype(np.float32) - 0.5
    return DataSet("prefix-sums", PrefixSums._name, 2, [Part(inputs, sums, bits)])
