"""Deep Thinking on scratch tensors, for the check at first use."""

import itertools
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from imr_fast.core import flags
from imr_fast.core.noise import Noise
from imr_fast.kernels.check.scratch import Scratch, Trial
from imr_fast.kernels.variants import Choice

# Other rounding flips a few ReLUs, and each flip moves the gradient.
RELU_GRADIENT_SLACK = 5e-2


class Sizes(NamedTuple):
    """No kernel is compiled for an image's size, so one image stands for all."""

    width: int
    image: tuple[int, int] = (24, 23)

    @property
    def positions(self) -> int:
        return self.image[0] * self.image[1]


def _problem(scratch: Scratch) -> tuple[list[Tensor], Tensor, Tensor]:
    width, image = scratch.sizes
    state, x = (scratch.batch(*image, channels).permute(0, 3, 1, 2) for channels in (width, 3))
    pairs = [(width + 3, width), *[(width, width)] * 4, *itertools.pairwise((width, 32, 8, 2))]
    return [scratch.weight(outputs, inputs, 3, 3) for inputs, outputs in pairs], x.relu(), state


def looping(choice: Choice, scratch: Scratch) -> Trial:
    weights, x, state = _problem(scratch)
    kernels, is_open = choice.build(weights, x, Noise(0.0)), (x != 0).any(1)
    loop = kernels.loop(state)

    def path(logits: Tensor) -> Tensor:
        return is_open & (logits[:, 1] > logits[:, 0])

    def scores_rightly() -> Tensor:
        """Against the loop's own logits, since rounding moves a prediction."""
        first = path(loop.total)
        loop.advance(1)
        mean, last = path(loop.total), path(loop.last)
        terms = x.new_zeros(len(x), dtype=torch.int64)
        found = kernels.loop(state).score(2, last.long(), terms)
        if found is None:
            return x.new_ones(len(x), dtype=torch.float32)
        expected = flags.MEAN_WRONG * (mean != last).flatten(1).any(1)
        expected += flags.MEAN_CHANGED * (mean != first).flatten(1).any(1)
        expected += flags.LAST_CHANGED * (last != first).flatten(1).any(1)
        wrong = (mean != last).sum((1, 2))
        loss = (F.cross_entropy(loop.total / 2, last.long(), reduction="none") * is_open).sum(
            (1, 2)
        )
        close = (found.loss[1, :, 0] - loss).abs() <= 1e-3 * loss
        return (
            2.0 - (close & (found.flags[1] == expected) & (found.wrong[1, :, 0] == wrong)).float()
        )

    def of_third_head() -> Tensor:
        """Its logits are the opposite of the others'."""
        other, head = kernels.loop(state), weights[5:]
        if other.rule is None:
            return -loop.total
        other.add_heads([head, [*head[:2], -head[2]]])
        other.score(1, is_open.long(), x.new_zeros(len(x), dtype=torch.int64))
        return cast(Tensor, other.sums(2)[0])

    def results() -> list[Tensor]:
        loop.advance(1)
        return [loop.total.clone(), loop.state.clone(), of_third_head(), scores_rightly()]

    return Trial(lambda: loop.advance(4), results, replayable=False)


def stepping(choice: Choice, scratch: Scratch) -> Trial:
    weights, x, state = _problem(scratch)
    state.requires_grad_()
    with torch.enable_grad():
        kernels = choice.build(weights, x, Noise(0.0))
    trial = scratch.with_gradient(lambda: kernels.head(kernels.step(state, 0)), [state], weights)
    trial.slack = [0.0, *[RELU_GRADIENT_SLACK] * (1 + len(weights))]
    return trial
