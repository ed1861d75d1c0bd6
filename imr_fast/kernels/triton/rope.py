"""RoPE on a tile of qkv, whose rows hold q, k and v as padded heads. Pairs are neighbours."""

from typing import NamedTuple

import triton
import triton.language as tl


class Qkv(NamedTuple):
    positions: int
    heads: int
    size: int  # of a head
    scale: float  # for q


@triton.jit
def rotated(
    tile: tl.tensor,
    rotation: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    SIGN: tl.constexpr,
    Q: tl.constexpr,
) -> tl.tensor:
    pairs = first_column // 2 + tl.arange(0, tile.shape[1] // 2)
    positions = (rows % Q.positions).to(tl.int32)
    at = positions[:, None] * (Q.size // 2) + (pairs % (Q.size // 2))[None, :]
    turned = (pairs < Q.heads * Q.size)[None, :]  # q and k, but not v
    cos = tl.load(rotation + at, turned, 1.0)
    sin = tl.load(rotation + Q.positions * (Q.size // 2) + at, turned, 0.0) * SIGN
    a, b = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
    return tl.interleave(a * cos - b * sin, b * cos + a * sin)
