"""All three norms in one pass over the state."""

import triton
import triton.language as tl
from torch import Tensor

from imr_fast.kernels.triton import launch

VALUES = tl.constexpr(2048)


@triton.jit(do_not_specialize=["examples"])
def _measure(
    now: tl.tensor,
    before: tl.tensor,
    anchor: tl.tensor,
    norms: tl.tensor,
    row: tl.tensor,
    examples: tl.tensor,
    size: tl.tensor,
    stride: tl.tensor,
) -> None:
    blocks = tl.cdiv(size, VALUES)
    example = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * VALUES + tl.arange(0, VALUES)
    real, at = columns < size, example * size + columns
    stored = tl.load(now + example * stride + columns, real, 0.0)
    values = stored.to(tl.float32)
    moved = values - tl.load(before + at, real, 0.0).to(tl.float32)
    strayed = values - tl.load(anchor + at, real, 0.0).to(tl.float32)
    out = norms + (tl.load(row) * examples + example) * 3
    tl.atomic_max(out, tl.max(tl.abs(values)), sem="relaxed")
    tl.atomic_max(out + 1, tl.max(tl.abs(moved)), sem="relaxed")
    tl.atomic_max(out + 2, tl.max(tl.abs(strayed)), sem="relaxed")
    tl.debug_barrier()  # the thread that stores a value need not be the one that loaded it
    tl.store(before + at, stored, real)


def measure(now: Tensor, before: Tensor, anchor: Tensor, norms: Tensor, row: Tensor) -> None:
    """`norms[row]` must be zero."""
    now = now if now.stride(1) == 1 else now.contiguous()
    programs = len(now) * triton.cdiv(now.shape[1], VALUES.value)
    launch.launch(_measure, programs, now, before, anchor, norms, row, *now.shape, now.stride(0))
