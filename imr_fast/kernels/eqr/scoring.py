"""EqR's head on both readouts after one update, and their scores against classes.

A variant builds a function of no arguments from ScoringBuffers.
"""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from imr_fast.core.loop import Scores, flags_of
from imr_fast.core.tensors import accumulate_dtype
from imr_fast.kernels.check import Scratch, Trial
from imr_fast.kernels.eqr.ops import ScoringBuffers, cover
from imr_fast.kernels.registry import Choice, Operation, Tiles, Variant
from imr_fast.kernels.triton_utils import (
    LAST_CHANGED,
    LAST_WRONG,
    MEAN_CHANGED,
    MEAN_WRONG,
    NON_FINITE,
    launch,
)

LINES = tl.constexpr(32)
STEP = tl.constexpr(32)


def _plain(buffers: ScoringBuffers) -> None:
    high, total, head, target, before, terms, row, scores = buffers
    count = (terms + row + 1).clamp(min=1)[:, None, None]
    total.copy_(torch.where(count > 1, total, high))
    both = torch.stack([total / count, high.to(total.dtype)], 2)[:, -target.shape[1] :]
    with torch.autocast(high.device.type, enabled=False):
        logits = both @ head.T
    target = target[..., None].expand_as(before)
    now = logits.argmax(-1)
    chosen = logits.log_softmax(-1).gather(-1, target.clamp(0, len(head) - 1)[..., None])[..., 0]
    loss = torch.where(target < len(head), -chosen, torch.inf).where(target >= 0, 0)
    wrong = ((target >= 0) & (now != target)).sum(1, dtype=torch.int32)
    changed = ((target >= 0) & (before >= 0) & (now != before)).any(1)
    found = flags_of(wrong > 0, changed, logits[:, :, 0].sum((1, 2)).isfinite())
    for rows, values in zip(scores, (found, wrong, loss.sum(1, dtype=torch.float64)), strict=True):
        rows.index_copy_(0, row, values[None])
    before.copy_(now)


def _reference(_: Tiles, buffers: ScoringBuffers) -> Callable[[], None]:
    return partial(_plain, buffers)


# "one_kernel": the head, the prediction, the loss and the flags, in one pass over the state.


@triton.jit
def _judge(
    logits: tl.tensor,
    known: tl.tensor,
    target: tl.tensor,
    is_cell: tl.tensor,
    predictions: tl.tensor,
    wrong: tl.tensor,
    loss: tl.tensor,
    WRONG: tl.constexpr,
    CHANGED: tl.constexpr,
) -> tl.tensor:
    """Score one readout's logits, and return its flags."""
    classes = tl.arange(0, logits.shape[1])[None, :]
    logits = tl.where(known, logits, float("-inf"))
    top = tl.max(logits, 1)
    best = tl.min(tl.where(logits == top[:, None], classes, logits.shape[1]), 1)
    # Without the best class's 1, so that a small loss keeps its digits.
    odds = tl.sum(tl.where(classes == best[:, None], 0.0, tl.exp(logits - top[:, None])), 1)
    chosen = tl.sum(tl.where(classes == target[:, None], logits, 0.0), 1)
    entropy = top - tl.where(target < logits.shape[1], chosen, float("-inf"))
    entropy += tl.where(odds < 1e-3, odds - 0.5 * odds * odds, tl.log(1.0 + odds))
    scored = target >= 0
    before = tl.load(predictions, is_cell, -1)
    mistakes = tl.sum((scored & (best != target)).to(tl.int32))
    changed = tl.max((scored & (before >= 0) & (before != best)).to(tl.int32))
    tl.atomic_add(wrong, mistakes, sem="relaxed")
    tl.atomic_add(loss, tl.sum(tl.where(scored, entropy, 0.0).to(tl.float64)), sem="relaxed")
    tl.debug_barrier()  # the thread that stores a prediction need not be the one that loaded it
    tl.store(predictions, best, is_cell)
    return (mistakes > 0).to(tl.int32) * WRONG | changed * CHANGED


@triton.jit(do_not_specialize=["examples", "positions", "cells", "count"])
def _score(
    high: tl.tensor,
    tensors: tl.tuple,
    examples: tl.tensor,
    positions: tl.tensor,
    cells: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    CLASSES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    total, head, targets, predictions, terms, row, found, wrong, loss = tensors
    blocks = tl.cdiv(positions, LINES)
    example = (tl.program_id(0) // blocks).to(tl.int64)
    lines = tl.program_id(0) % blocks * LINES + tl.arange(0, LINES)
    classes = tl.arange(0, CLASSES)[None, :]
    step = tl.load(row)
    earlier = tl.load(terms + example) + step
    of_sum = tl.zeros((LINES, CLASSES), tl.float32)
    of_last = tl.zeros((LINES, CLASSES), tl.float32)
    for first in range(0, WIDTH, STEP):
        columns = first + tl.arange(0, STEP)
        at = (example * positions + lines)[:, None] * WIDTH + columns[None, :]
        real = (lines < positions)[:, None] & (columns < WIDTH)[None, :]
        last = tl.load(high + at, real, 0.0).to(tl.float32)
        summed = tl.where(earlier > 0, tl.load(total + at, real & (earlier > 0), 0.0), last)
        tl.store(total + at, last, real & (earlier <= 0))
        within = (columns < WIDTH)[:, None] & (classes < count)
        weights = tl.load(head + classes * WIDTH + columns[:, None], within, 0.0)
        of_sum = tl.dot(summed, weights, of_sum, input_precision=PRECISION)
        of_last = tl.dot(last, weights, of_last, input_precision=PRECISION)
    mean = of_sum / (tl.maximum(earlier, 0) + 1).to(tl.float32)

    is_cell = (lines >= positions - cells) & (lines < positions)
    cell = example * cells + lines - (positions - cells)
    out = step * examples + example
    target = tl.load(targets + cell, is_cell, -1)
    known = classes < count
    places = predictions + 2 * cell, wrong + 2 * out, loss + 2 * out
    bits = _judge(
        mean, known, target, is_cell, places[0], places[1], places[2], MEAN_WRONG, MEAN_CHANGED
    )
    bits |= _judge(
        of_last,
        known,
        target,
        is_cell,
        places[0] + 1,
        places[1] + 1,
        places[2] + 1,
        LAST_WRONG,
        LAST_CHANGED,
    )
    broken = is_cell[:, None] & known & ~(tl.abs(mean) < float("inf"))
    bits |= tl.max(broken.to(tl.int32)) * NON_FINITE
    if bits != 0:
        tl.atomic_or(found + out, bits, sem="relaxed")


def _launch_score(buffers: ScoringBuffers) -> None:
    high, *tensors, scores = buffers
    examples, positions, width = buffers.high.shape
    classes = len(buffers.head)
    is_exact = buffers.high.dtype == torch.float32 or torch.version.hip
    launch(
        _score,
        examples * triton.cdiv(positions, LINES.value),
        high,
        (*tensors, *scores),
        examples,
        positions,
        buffers.target.shape[1],
        classes,
        WIDTH=width,
        CLASSES=cover(classes),
        # Three TF32 products keep about the digits of float32, which the head computes in.
        PRECISION="ieee" if is_exact else "tf32x3",
    )


def _one_kernel(_: Tiles, buffers: ScoringBuffers) -> Callable[[], None]:
    return partial(_launch_score, buffers)


def _trial(choice: Choice, scratch: Scratch) -> Trial:
    positions, width, classes = scratch.sizes
    high = scratch.states()
    total = scratch.states().to(accumulate_dtype(high.dtype))
    head = scratch.weight(classes, width).detach()
    cells = torch.arange(max(1, positions - 2), device=high.device)
    kinds = torch.arange(len(high), device=high.device) % 2
    # The first example is within its burn-in, and has no earlier predictions.
    target = (cells + kinds[:, None]) % (classes + 1) - 1
    before = (kinds[:, None, None] - 1).expand(-1, len(cells), 2).int().contiguous()
    scores = Scores.zeros(high, 3, len(high))
    row = torch.ones_like(cells[:1])
    run = choice.build(
        ScoringBuffers(high, total, head, target, before, 4 * kinds - 2, row, scores)
    )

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
