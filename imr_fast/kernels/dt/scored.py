"""Deep Thinking on the library's convolutions, with a Triton kernel after them, in a CUDA graph.

That kernel does the head's last convolution (8 channels to 2) in float32, the running sum and the
scoring.
"""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from imr_fast.core.loop import Head, Loop, Scores
from imr_fast.kernels import graphs
from imr_fast.kernels.dt.library import CudnnKernels, HeadsLoop, Kernels
from imr_fast.kernels.triton_utils import (
    LAST_CHANGED,
    LAST_WRONG,
    MEAN_CHANGED,
    MEAN_WRONG,
    NON_FINITE,
    launch,
)

PIXELS = tl.constexpr(256)


@triton.jit
def _anywhere(facts: tl.tensor, FLAG: tl.constexpr) -> tl.tensor:
    return tl.max(facts.to(tl.int32)) * FLAG


@triton.jit
def _tally(
    wrong: tl.tensor, loss: tl.tensor, lead: tl.tensor, is_open: tl.tensor, target: tl.tensor
) -> None:
    """Add up wrong pixels and loss. `lead` is the logit of the path less the other."""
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
    """Compute some pixels' logits, add them to the sum, and score both readouts."""
    total, last, open_pixels, targets, terms, found, wrong, loss = sums
    each = height * width
    blocks = tl.cdiv(each, PIXELS)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    pixels = tl.program_id(0) % blocks * PIXELS + tl.arange(0, PIXELS)
    real = pixels < each
    channels = tl.arange(0, 8)[None, :]
    offs = tl.zeros((PIXELS, 8), tl.float32)
    ons = tl.zeros((PIXELS, 8), tl.float32)
    for tap in tl.static_range(9):
        y = pixels // width + (tap // 3 - 1)
        x = pixels % width + (tap % 3 - 1)
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        source = hidden + (image * each + y * width + x)[:, None] * 8 + channels
        values = tl.load(source, (real & inside)[:, None], 0.0).to(tl.float32)
        offs += values * tl.load(taps + tap * 8 + channels)
        ons += values * tl.load(taps + (9 + tap) * 8 + channels)
    off = tl.sum(offs, 1)
    on = tl.sum(ons, 1)

    at = image * 2 * each + pixels
    total_off = tl.load(total + at, real, 0.0)
    total_on = tl.load(total + at + each, real, 0.0)
    is_open = tl.load(open_pixels + image * each + pixels, real, 0) != 0
    target = tl.load(targets + image * each + pixels, real, 0) != 0
    mean_before = is_open & (total_on > total_off)
    last_before = is_open & (tl.load(last + at + each, real, 0.0) > tl.load(last + at, real, 0.0))
    earlier = tl.load(terms + image)  # while the burn-in lasts, the sum starts anew
    total_off = tl.where(earlier > 0, total_off, 0.0) + off
    total_on = tl.where(earlier > 0, total_on, 0.0) + on
    mean = is_open & (total_on > total_off)
    now = is_open & (on > off)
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


def read_out(hidden: Tensor, taps: Tensor, sums: tuple[Tensor | None, ...]) -> None:
    """Finish one head for one step. `sums` is DtReadout of csrc/arguments.h."""
    batch, _, height, width = hidden.shape
    programs = batch * triton.cdiv(height * width, PIXELS.value)
    launch(_read_out, programs, hidden.permute(0, 2, 3, 1).contiguous(), taps, sums, height, width)


class ScoredKernels(Kernels):
    def loop(self, state: Tensor) -> Loop:
        # Noise depends on the depth, which a replayed graph does not know.
        return super().loop(state) if self.noise.scale else _ScoredLoop(self, state)


class ScoredCudnnKernels(ScoredKernels, CudnnKernels):
    """The same, on cuDNN's fused convolutions."""


class _ScoredLoop(HeadsLoop):
    def __init__(self, kernels: Kernels, state: Tensor) -> None:
        self._kernels = kernels
        self.state = state.detach().clone(memory_format=torch.channels_last)
        self._open = (kernels.x != 0).any(1).to(torch.uint8).contiguous()
        self._target = torch.zeros_like(self._open)
        self._terms = state.new_ones(len(state), dtype=torch.int64)
        self.add_heads(())
        self.resume(None, None)

    def add_heads(self, heads: Sequence[Head]) -> None:
        super().add_heads(heads)
        kernels = self._kernels
        thirds = (kernels.weights[places[2]].detach() for places in kernels.heads)
        self._taps = [weight.float().permute(0, 2, 3, 1).contiguous() for weight in thirds]
        self._newest = Scores.zeros(self.state, len(kernels.heads) * len(self.state))

    def resume(self, total: Tensor | None, last: Tensor | None, depth: int = 0) -> None:
        total, last = (t if t is None else t.float().contiguous() for t in (total, last))
        super().resume(total, last, depth)
        self._graphs = {average: graphs.Replayed(self.state) for average in (False, True)}

    def advance(self, steps: int, *, average: bool = True) -> None:
        if average and steps and self.total is None:
            self.total, self.last = self._new_sums()
        self._graphs[average].run(functools.partial(self._step, average), steps)

    def score(self, steps: int, target: Tensor, terms: Tensor) -> Scores:
        self._target.copy_(target)
        self._terms.copy_(terms)
        scores = Scores.zeros(target, steps, len(self._newest.flags))
        for rows in zip(*scores, strict=True):
            self.advance(1)
            for row, newest in zip(rows, self._newest, strict=True):
                row.copy_(newest)
        self._terms.fill_(1)  # `advance` knows no burn-in
        return scores

    def _step(self, average: bool) -> None:
        kernels = self._kernels
        state = kernels.step(self.state, 0)
        # A graph needs the state in one place. A large one is not worth the copy.
        self.state = self.state.copy_(state) if graphs.pays(state) else state
        if not average:
            return
        known = self._open, self._target, self._terms
        newest = [values.zero_().split(len(state)) for values in self._newest]
        for head, (first, second, _) in enumerate(kernels.heads):
            hidden = kernels.conv(second, kernels.conv(first, state))
            sums = *self.sums(head), *known, *(values[head] for values in newest)
            read_out(hidden, self._taps[head], sums)
        self._terms += 1
