"""The head's last convolution (8 channels to 2) in float32, the running sum and the scoring."""

import triton
import triton.language as tl
from torch import Tensor

from imr_fast.core import flags
from imr_fast.kernels.triton import launch

PIXELS = tl.constexpr(256)
MEAN_WRONG, LAST_WRONG = tl.constexpr(flags.MEAN_WRONG), tl.constexpr(flags.LAST_WRONG)
MEAN_CHANGED, LAST_CHANGED = tl.constexpr(flags.MEAN_CHANGED), tl.constexpr(flags.LAST_CHANGED)
NON_FINITE = tl.constexpr(flags.NON_FINITE)


@triton.jit
def _anywhere(facts: tl.tensor, FLAG: tl.constexpr) -> tl.tensor:
    return tl.max(facts.to(tl.int32)) * FLAG


@triton.jit
def _tally(
    wrong: tl.tensor, loss: tl.tensor, lead: tl.tensor, is_open: tl.tensor, target: tl.tensor
) -> None:
    """`lead` is the logit of the path less the other."""
    tl.atomic_add(wrong, tl.sum(((is_open & (lead > 0)) != target).to(tl.int32)), sem="relaxed")
    lead = tl.where(target, lead, -lead)
    odds = tl.exp(-tl.abs(lead))
    entropy = tl.where(lead > 0, 0.0, -lead)
    entropy += tl.where(odds < 1e-3, odds - 0.5 * odds * odds, tl.log(1.0 + odds))
    tl.atomic_add(loss, tl.sum(tl.where(is_open, entropy, 0.0)).to(tl.float64), sem="relaxed")


@triton.jit(do_not_specialize=["height", "width"])
def _read_out(
    hidden: tl.tensor, taps: tl.tensor, sums: tl.tuple, height: tl.tensor, width: tl.tensor
) -> None:
    total, last, open_pixels, targets, terms, found, wrong, loss = sums
    each = height * width
    blocks = tl.cdiv(each, PIXELS)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    pixels = tl.program_id(0) % blocks * PIXELS + tl.arange(0, PIXELS)
    real, channels = pixels < each, tl.arange(0, 8)[None, :]
    offs, ons = tl.zeros((PIXELS, 8), tl.float32), tl.zeros((PIXELS, 8), tl.float32)
    for tap in tl.static_range(9):
        y, x = pixels // width + (tap // 3 - 1), pixels % width + (tap % 3 - 1)
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        source = hidden + (image * each + y * width + x)[:, None] * 8 + channels
        values = tl.load(source, (real & inside)[:, None], 0.0).to(tl.float32)
        offs += values * tl.load(taps + tap * 8 + channels)
        ons += values * tl.load(taps + (9 + tap) * 8 + channels)
    off, on = tl.sum(offs, 1), tl.sum(ons, 1)

    at = image * 2 * each + pixels
    total_off, total_on = tl.load(total + at, real, 0.0), tl.load(total + at + each, real, 0.0)
    is_open = tl.load(open_pixels + image * each + pixels, real, 0) != 0
    target = tl.load(targets + image * each + pixels, real, 0) != 0
    mean_before = is_open & (total_on > total_off)
    last_before = is_open & (tl.load(last + at + each, real, 0.0) > tl.load(last + at, real, 0.0))
    earlier = tl.load(terms + image)  # while the burn-in lasts, the sum starts anew
    total_off = tl.where(earlier > 0, total_off, 0.0) + off
    total_on = tl.where(earlier > 0, total_on, 0.0) + on
    mean, now = is_open & (total_on > total_off), is_open & (on > off)
    finite = (tl.abs(total_off) < float("inf")) & (tl.abs(total_on) < float("inf"))
    bits = _anywhere(mean != target, MEAN_WRONG) | _anywhere(now != target, LAST_WRONG)
    bits |= _anywhere(mean != mean_before, MEAN_CHANGED)
    bits |= _anywhere(now != last_before, LAST_CHANGED) | _anywhere(~finite, NON_FINITE)
    tl.debug_barrier()  # the thread that stores a pixel need not be the one that loaded it
    tl.store(total + at, total_off, real)
    tl.store(total + at + each, total_on, real)
    tl.store(last + at, off, real)
    tl.store(last + at + each, on, real)
    if bits != 0:
        tl.atomic_or(found + image, bits, sem="relaxed")
    count = (tl.maximum(earlier, 0) + 1).to(tl.float32)
    _tally(wrong + 2 * image, loss + 2 * image, (total_on - total_off) / count, is_open, target)
    _tally(wrong + 2 * image + 1, loss + 2 * image + 1, on - off, is_open, target)


def read_out(hidden: Tensor, taps: Tensor, sums: tuple[Tensor, ...]) -> None:
    """`sums` is DtReadout of csrc/arguments.h, for one step."""
    batch, _, height, width = hidden.shape
    programs = batch * triton.cdiv(height * width, PIXELS.value)
    launch.launch(
        _read_out, programs, hidden.permute(0, 2, 3, 1).contiguous(), taps, sums, height, width
    )
