"""The noise that core/noise.py defines, a tile at a time."""

import triton
import triton.language as tl

from imr_fast.kernels.triton import approximate


@triton.jit
def _uniform(word: tl.tensor) -> tl.tensor:
    return ((word >> 9).to(tl.float32) + 0.5) * 1.1920928955078125e-07


@triton.jit
def _by_series(size: tl.tensor, turn: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The library's sine and cosine would keep a stack frame, for huge angles."""
    radius = tl.sqrt(-2.0 * tl.log(_uniform(size)))
    half = (_uniform(turn) - 0.5) * 3.141592653589793
    t = half * half
    s = 1.0 - t * (1 / 156)
    c = 1.0 - t * (1 / 132)
    for n in tl.static_range(10, 0, -2):
        s = 1.0 - s * t * (1 / (n * (n + 1)))
        c = 1.0 - c * t * (1 / (n * (n - 1)))
    s *= half
    return radius * (c - s) * (c + s), radius * 2.0 * s * c


@triton.jit
def _from_one_to_two(word: tl.tensor) -> tl.tensor:
    return (word >> 9 | 0x3F800000).to(tl.float32, bitcast=True)


@triton.jit
def _by_hardware(size: tl.tensor, turn: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    logarithm = approximate.log2(_from_one_to_two(size) - (1.0 - 5.9604644775390625e-08))
    # Just below 1, the approximate logarithm may have either sign.
    radius = approximate.sqrt(tl.abs(logarithm) * 1.3862943611198906)
    angle = (_from_one_to_two(turn) - 1.5) * 6.283185307179586
    return radius * approximate.cos(angle), radius * approximate.sin(angle)


@triton.jit
def normal_tile(
    seeds: tl.tensor,
    stream: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    first_column: tl.tensor,
    COLUMNS: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """`rows` count through all examples."""
    quads = (first_column // 4 + tl.arange(0, COLUMNS // 4)[None, :]).to(tl.uint32)
    quads, positions = tl.broadcast(quads, (rows % S.positions).to(tl.uint32)[:, None])
    zeros = tl.zeros_like(quads)
    keys = tl.load(seeds + rows // S.positions, valid, 0)[:, None]
    w0, w1, w2, w3 = tl.philox(keys, quads, positions, zeros + stream.to(tl.uint32), zeros, 7)
    if S.approximate:
        z0, z1 = _by_hardware(w0, w1)
        z2, z3 = _by_hardware(w2, w3)
    else:
        z0, z1 = _by_series(w0, w1)
        z2, z3 = _by_series(w2, w3)
    return tl.interleave(tl.interleave(z0, z2), tl.interleave(z1, z3))
