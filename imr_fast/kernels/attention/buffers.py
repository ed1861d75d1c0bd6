"""What attention reads and writes in the steps without gradient."""

import math

from torch import Tensor

from imr_fast.kernels.workspace import cover, round_up


class Heads:
    """Each head is padded with zeros to a power of two.

    qkv: (batch, 3, heads, positions, size). q holds the factor `scale`, so the softmax is in
        base 2. A (positions, size) block of ones follows it in memory.
    mixed: (batch * positions, heads * size), with its columns padded to whole tiles.
    """

    def __init__(self, x: Tensor, heads: int) -> None:
        batch, positions, width = x.shape
        size = cover(width // heads)
        self.scale = (width // heads) ** -0.5 / math.log(2)
        blocks = x.new_empty(batch * 3 * heads + 1, positions, size)
        blocks[-1].fill_(1)
        self.qkv = blocks[:-1].view(batch, 3, heads, positions, size)
        self.mixed = x.new_zeros(batch * positions, round_up(heads * size))

    @property
    def outputs(self) -> Tensor:
        """`mixed` as (batch, positions, heads, size)."""
        batch, _, heads, positions, size = self.qkv.shape
        return self.mixed[:, : heads * size].view(batch, positions, heads, size)
