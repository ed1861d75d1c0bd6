"""EqR's head on both readouts after one update, and their scores against classes.

A variant builds a function of no arguments from a Tally.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from imr_fast.core import flags
from imr_fast.core.loop import Scores
from imr_fast.core.state import wide
from imr_fast.kernels.check.scratch import Scratch, Trial
from imr_fast.kernels.variants import Choice, Lazy, Operation, Tiles, Variant

MOST_CLASSES = 64  # mirrors csrc/cpu/api.h


class Sizes(NamedTuple):
    positions: int
    width: int
    classes: int


class Tally(NamedTuple):
    high: Tensor  # (batch, prefix + cells, width)
    total: Tensor  # its running sum. While the burn-in lasts, the scoring sets it to `high`
    head: Tensor  # (classes, width), in the dtype of the sum
    target: Tensor  # (batch, cells); negative where a cell is not scored
    predictions: Tensor  # (batch, cells, 2) int32: the newest of each readout, or -1
    terms: Tensor  # (batch,): in the sum before row 0; negative while the burn-in lasts
    row: Tensor  # (1,): the row of `scores` for this update, which is zero
    scores: Scores


def _plain(tally: Tally) -> None:
    high, total, head, target, before, terms, row, scores = tally
    count = (terms + row + 1).clamp(min=1)[:, None, None]
    total.copy_(torch.where(count > 1, total, high))
    both = torch.stack([total / count, high.to(total.dtype)], 2)[:, -target.shape[1] :]
    with torch.autocast(high.device.type, enabled=False):
        logits = both @ head.T
    target, now = target[..., None].expand_as(before), logits.argmax(-1)
    chosen = logits.log_softmax(-1).gather(-1, target.clamp(0, len(head) - 1)[..., None])[..., 0]
    loss = torch.where(target < len(head), -chosen, torch.inf).where(target >= 0, 0)
    wrong = ((target >= 0) & (now != target)).sum(1, dtype=torch.int32)
    changed = ((target >= 0) & (before >= 0) & (now != before)).any(1)
    found = flags.of(wrong > 0, changed, logits[:, :, 0].sum((1, 2)).isfinite())
    for rows, values in zip(scores, (found, wrong, loss.sum(1, dtype=torch.float64)), strict=True):
        rows.index_copy_(0, row, values[None])
    before.copy_(now)


def _reference(_: Tiles, tally: Tally) -> Callable[[], None]:
    return partial(_plain, tally)


def _one_kernel(_: Tiles, tally: Tally) -> Callable[[], None]:
    return partial(Lazy("scoring.kernel:score"), tally)


def _trial(choice: Choice, scratch: Scratch) -> Trial:
    positions, width, classes = scratch.sizes
    high = scratch.states()
    total, head = scratch.states().to(wide(high.dtype)), scratch.weight(classes, width).detach()
    cells = torch.arange(max(1, positions - 2), device=high.device)
    kinds = torch.arange(len(high), device=high.device) % 2
    # The first example is within its burn-in, and has no earlier predictions.
    target = (cells + kinds[:, None]) % (classes + 1) - 1
    before = (kinds[:, None, None] - 1).expand(-1, len(cells), 2).int().contiguous()
    scores, row = Scores.zeros(high, 3, len(high)), torch.ones_like(cells[:1])
    run = choice.build(Tally(high, total, head, target, before, 4 * kinds - 2, row, scores))

    def results() -> list[Tensor]:
        run()
        by_example = (values.movedim(1, 0).double().contiguous() for values in reversed(scores))
        return [*by_example, before.double() + 1, total]

    return Trial(run, results)


SCORING = Operation(
    "scoring",
    (Variant("one_kernel", "triton", _one_kernel), Variant("reference", "reference", _reference)),
    _trial,
)


def operations(sizes: Sizes, gradient: bool) -> list[Operation]:
    return [] if gradient else [SCORING]
