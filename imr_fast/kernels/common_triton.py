"""The Triton kernels of `common`: the running sum, and the distances between states."""

import triton
import triton.language as tl
from torch import Tensor

from imr_fast.kernels.triton_utils import launch

VALUES = tl.constexpr(2048)  # of a state, for each program that measures distances


@triton.jit
def _add_into(total: tl.tensor, term: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    added = tl.load(total + at, at < count) + tl.load(term + at, at < count).to(tl.float32)
    tl.store(total + at, added, at < count)


def add_into(total: Tensor, term: Tensor) -> None:
    """Add a term to a float32 sum, in place."""
    count = total.numel()
    launch(_add_into, triton.cdiv(count, 1024), total, term.contiguous(), count, BLOCK=1024)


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
    real = columns < size
    at = example * size + columns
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
    """Take all three norms in one pass over the state. `norms[row]` must be zero."""
    now = now if now.stride(1) == 1 else now.contiguous()
    programs = len(now) * triton.cdiv(now.shape[1], VALUES.value)
    launch(_measure, programs, now, before, anchor, norms, row, *now.shape, now.stride(0))
