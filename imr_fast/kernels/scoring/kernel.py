"""The head, the prediction, the loss and the flags of both readouts, in one pass over the state."""

import torch
import triton
import triton.language as tl

from imr_fast.core import flags
from imr_fast.kernels.scoring import Tally
from imr_fast.kernels.triton import launch
from imr_fast.kernels.workspace import cover

LINES, STEP = tl.constexpr(32), tl.constexpr(32)
MEAN_WRONG, LAST_WRONG = tl.constexpr(flags.MEAN_WRONG), tl.constexpr(flags.LAST_WRONG)
MEAN_CHANGED, LAST_CHANGED = tl.constexpr(flags.MEAN_CHANGED), tl.constexpr(flags.LAST_CHANGED)
NON_FINITE = tl.constexpr(flags.NON_FINITE)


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
    """One readout. Returns its flags."""
    classes = tl.arange(0, logits.shape[1])[None, :]
    logits = tl.where(known, logits, float("-inf"))
    top = tl.max(logits, 1)
    best = tl.min(tl.where(logits == top[:, None], classes, logits.shape[1]), 1)
    # Without the best class's 1, so that a small loss keeps its digits.
    odds = tl.sum(tl.where(classes == best[:, None], 0.0, tl.exp(logits - top[:, None])), 1)
    chosen = tl.sum(tl.where(classes == target[:, None], logits, 0.0), 1)
    entropy = top - tl.where(target < logits.shape[1], chosen, float("-inf"))
    entropy += tl.where(odds < 1e-3, odds - 0.5 * odds * odds, tl.log(1.0 + odds))
    scored, before = target >= 0, tl.load(predictions, is_cell, -1)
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
    classes, step = tl.arange(0, CLASSES)[None, :], tl.load(row)
    earlier = tl.load(terms + example) + step
    of_sum, of_last = tl.zeros((LINES, CLASSES), tl.float32), tl.zeros((LINES, CLASSES), tl.float32)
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
    cell, out = example * cells + lines - (positions - cells), step * examples + example
    target, known = tl.load(targets + cell, is_cell, -1), classes < count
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


def score(tally: Tally) -> None:
    high, *tensors, scores = tally
    (examples, positions, width), classes = tally.high.shape, len(tally.head)
    launch.launch(
        _score,
        examples * triton.cdiv(positions, LINES.value),
        high,
        (*tensors, *scores),
        examples,
        positions,
        tally.target.shape[1],
        classes,
        WIDTH=width,
        CLASSES=cover(classes),
        # Three TF32 products keep about the digits of float32, which the head computes in.
        PRECISION="ieee" if tally.high.dtype == torch.float32 or torch.version.hip else "tf32x3",
    )
