"""Deep Thinking's loop on Hopper: many steps for one call, with the heads, sums and scoring."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from imr_fast.core.loop import Head, Loop, Scores
from imr_fast.kernels import native
from imr_fast.kernels.dt import cuda
from imr_fast.kernels.dt.hopper_layout import COLUMNS, Filter, Layout, pack, widened
from imr_fast.kernels.dt.native import UNSCORED, Readout, scoring

HEAD_CHANNELS = 32  # after a head's first convolution


@dataclass(frozen=True)
class Block:
    """The recurrent block, bound to one batch."""

    filters: Sequence[Filter]  # the recall convolution and the four of the residual blocks
    recall: Tensor  # the first one's padded weight, for a head to join
    of_patches: Tensor  # the input's share of that weight
    patches: Tensor
    open: Tensor  # (batch, height, width): false on a wall


class HopperLoop(Loop):
    """`totals` and `lasts` are (heads, batch, 2, H, W). `total` and `last` are the first head's."""

    rule = "pixels"
    totals: Tensor | None = None
    lasts: Tensor | None = None

    def __init__(self, layout: Layout, block: Block, head: Head, state: Tensor) -> None:
        self._layout, self._block, self._shape = layout, block, state.shape
        self._state, self._weights = layout.to_planes(state, len(block.recall)), [head]
        self.add_heads(())

    def add_heads(self, heads: Sequence[Head]) -> None:
        self._weights = heads = [*self._weights, *heads]
        layout, block, self._heads = self._layout, self._block, len(heads)
        width = len(block.recall)
        firsts, seconds, thirds = (
            torch.cat([head[layer].detach() for head in heads]).to(block.recall.dtype)
            for layer in range(3)
        )
        firsts = widened(firsts, len(firsts), width)
        # Where it fits, the first head rides on the recall convolution, which reads the same state.
        self._recall = block.filters[0]
        if width + HEAD_CHANNELS in COLUMNS:
            riding, firsts = firsts[:HEAD_CHANNELS], firsts[HEAD_CHANNELS:]
            self._recall = pack(torch.cat([block.recall, riding]), block.of_patches)
        self._firsts = pack(firsts) if len(firsts) else Filter(None, width, 0, 0)
        self._seconds = pack(seconds, columns=8).packed
        self._thirds = thirds.float().permute(0, 2, 3, 1).contiguous()

        self._scratch = layout.zeros(max(width, 8 * len(heads)))
        self._recalled = layout.zeros(width + HEAD_CHANNELS * len(heads))
        layout.conv(self._state, block.filters[0], patches=block.patches, out=self._recalled)

    @property
    def state(self) -> Tensor:  # type: ignore[override]
        """A copy: the loop's own has another layout."""
        return self._layout.from_planes(self._state, self._shape[1])

    def resume(self, total: Tensor | None, last: Tensor | None) -> None:
        """Takes an earlier loop's `totals` and `lasts`, or with one head its `total` and `last`."""
        self.totals = self.lasts = self.total = self.last = None
        if total is not None and last is not None:
            shape = (self._heads, self._shape[0], 2, *self._shape[2:])
            self.totals, self.lasts = (t.float().contiguous().view(shape) for t in (total, last))
            self.total, self.last = self.totals[0], self.lasts[0]

    def sums(self, head: int) -> tuple[Tensor | None, Tensor | None]:
        assert self.totals is not None and self.lasts is not None
        return self.totals[head], self.lasts[head]

    def advance(self, steps: int, *, average: bool = True) -> None:
        for part in self._parts(steps):
            self._run(len(part), average, UNSCORED)

    def score(self, steps: int, target: Tensor, terms: Tensor) -> Scores:
        """Each head may have its own row of `terms`, and so its burn-in."""
        if target.shape != self._block.open.shape:
            raise ValueError(f"target must be {self._block.open.shape}, not {target.shape}")
        target = target.to(self._state.device, torch.uint8).contiguous()
        scores = Scores.zeros(target, steps, self._heads * len(target))
        terms = terms.to(target.device, torch.int64).expand(self._heads, len(target))
        for part in self._parts(steps):
            self._run(len(part), True, scoring(part, target, terms, scores))
        return scores

    def _parts(self, steps: int) -> list[range]:
        # A call only queues work, so it need not be cut short for Ctrl-C as often as on the CPU.
        return native.split_steps(steps, 90 * self._recall.inputs * self._state.numel() / 1000)

    def _run(self, steps: int, average: bool, scored: Readout) -> None:
        if average and self.totals is None:
            shape = (self._heads, self._shape[0], 2, *self._shape[2:])
            self.resume(*(self._state.new_zeros(shape, dtype=torch.float32) for _ in range(2)))
        block = self._block
        readout = (self.totals if average else None, self.lasts, block.open, *scored)
        with cuda._place(self._state) as place:
            native.cuda_build().hopper.run_dt(
                self._layout.described,
                block.filters[1:],
                self._recall if average else block.filters[0],
                self._firsts,
                self._seconds,
                block.patches,
                self._state,
                self._recalled,
                self._scratch,
                (self._heads, self._thirds, readout),
                steps,
                place,
            )
