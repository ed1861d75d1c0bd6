"""The running sum of logits, in place and in float32."""

import triton
import triton.language as tl
from torch import Tensor

from imr_fast.kernels.triton import launch


@triton.jit
def _add_into(total: tl.tensor, term: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    added = tl.load(total + at, at < count) + tl.load(term + at, at < count).to(tl.float32)
    tl.store(total + at, added, at < count)


def add_into(total: Tensor, term: Tensor) -> None:
    count = total.numel()
    launch.launch(_add_into, triton.cdiv(count, 1024), total, term.contiguous(), count, BLOCK=1024)
