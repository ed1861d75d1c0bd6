"""What the Triton kernels share: launches, addressing, approximations, noise and the running sum.

This module imports Triton, as do those that import it. By custom, a kernel's constant S is a record
of sizes, and T its tiles.
"""

import contextlib
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from imr_fast.core import loop
from imr_fast.kernels import registry
from imr_fast.kernels.registry import Tiles

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
VALUES = 1024  # for each program of a kernel that has no product, and so no tiles
# The batch size is never compiled in, so the kernel that was checked is the one for every batch.
kernel = triton.jit(do_not_specialize=["examples"])
MEAN_WRONG = tl.constexpr(loop.MEAN_WRONG)
LAST_WRONG = tl.constexpr(loop.LAST_WRONG)
MEAN_CHANGED = tl.constexpr(loop.MEAN_CHANGED)
LAST_CHANGED = tl.constexpr(loop.LAST_CHANGED)
NON_FINITE = tl.constexpr(loop.NON_FINITE)


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Run `programs` instances of a kernel on the current stream of the tensors' device."""
    tiles = constants.get("T")
    if tiles:
        constants |= {"num_warps": tiles.warps, "num_stages": tiles.stages}
    if not INTERPRETED:  # Triton 3.6 takes a record's fields for constants only if each says so
        for name, value in constants.items():
            if isinstance(value, tuple):
                constants[name] = type(value)(*map(tl.constexpr, value))
    start(kernel, programs, arguments, constants)


def start(kernel: Any, programs: int, arguments: tuple[Any, ...], constants: Any) -> None:
    """Hand a launch to Triton. Tests and benchmarks put their recorders here."""
    first = arguments[0].base if isinstance(arguments[0], TensorDescriptor) else arguments[0]
    with torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext():
        kernel[(programs,)](*arguments, **constants)


def operator(function: Any) -> Any:
    """Register a function as an operator, which torch.compile and autograd can pass through."""
    return torch.library.custom_op(f"imr_fast::{function.__name__}", function, mutates_args=())


def like_first(tensor: Tensor, *_: object) -> Tensor:
    """Stand in for an operator whose result has the shape of its first argument."""
    return tensor.new_empty(tensor.shape)


def tiled(matrix: Tensor, rows: int, columns: int, tiles: Tiles) -> Any:
    """Wrap a matrix as `block` and `put` take it."""
    return TensorDescriptor.from_tensor(matrix, [rows, columns]) if tiles.tma else matrix


def element_type(tensor: Tensor) -> Any:
    return getattr(tl, str(tensor.dtype).removeprefix("torch."))


def precision(dtype: torch.dtype) -> str:
    """Return the precision of products. float32 uses TF32 only where torch was asked for it."""
    if torch.version.hip:  # AMD's Triton knows no TF32
        return "ieee"
    return "tf32" if dtype != torch.float32 or registry.uses_tf32("matmul") else "ieee"


# Addressing. Kernels work on *lines* of values. A line is a position's channels, or else a
# channel's positions, which mixes positions with no transposed copy. Weights are
# (outputs, inputs), padded with zeros.


class Lines(NamedTuple):
    positions: int
    size: int  # values in a line
    span: int  # from one of them to the next
    each: int  # lines in an example
    padded: int  # the weights' size for a line
    inner: int  # hidden units, padded
    precision: str
    approximate: bool  # whether the noise may use the hardware's functions


def lines_of(
    x: Tensor, *, padded: int, inner: int, approximate: bool, across: bool = False
) -> Lines:
    """Describe a (batch, positions, width) tensor along its channels, or `across` its positions."""
    _, positions, width = x.shape
    layout = (positions, width, width) if across else (width, 1, positions)
    return Lines(positions, *layout, padded, inner, precision(x.dtype), approximate)


@triton.jit
def numbered(block: tl.tensor, LINES: tl.constexpr) -> tl.tensor:
    return block.to(tl.int64) * LINES + tl.arange(0, LINES)


@triton.jit
def counted(examples: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return examples.to(tl.int64) * S.each


@triton.jit
def locate(
    lines: tl.tensor, count: tl.tensor, columns: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets of some lines' columns, and the mask of those that exist."""
    if S.span == 1:
        at = lines[:, None] * S.size + columns[None, :]
    else:
        starts = lines // S.span * (S.span * S.size) + lines % S.span
        at = starts[:, None] + columns[None, :] * S.span
    return at, (lines < count)[:, None] & (columns < S.size)[None, :]


@triton.jit
def norm_scale(squares: tl.tensor, eps: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(squares / S.size + tl.cast(eps, tl.float32))


@triton.jit
def weight_tile(
    weights: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, INPUTS: tl.constexpr
) -> tl.tensor:
    """Load the right-hand side of a product, from a matrix of INPUTS padded columns."""
    return tl.load(weights + outputs[None, :] * INPUTS + inputs[:, None])


@triton.jit
def block(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STRIDE: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Load a tile that lies wholly within a matrix of weights."""
    if T.tma:
        return matrix.load([row, column])
    else:
        rows = row + tl.arange(0, ROWS)
        columns = column + tl.arange(0, COLUMNS)
        return tl.load(matrix + rows[:, None] * STRIDE + columns[None, :])


@triton.jit
def ragged_block(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Load a tile of a (height, WIDTH) matrix, with zeros for what lies outside."""
    if T.tma:
        return matrix.load([row, column])
    else:
        rows = (row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        columns = column + tl.arange(0, COLUMNS)[None, :]
        return tl.load(matrix + rows * WIDTH + columns, (rows < height) & (columns < WIDTH), 0.0)


@triton.jit
def put(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    tile: tl.tensor,
    STRIDE: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """Store a tile into a buffer that is padded to whole tiles."""
    if TMA:
        matrix.store([row, column], tile)
    else:
        rows = (row + tl.arange(0, tile.shape[0])).to(tl.int64)[:, None]
        tl.store(matrix + rows * STRIDE + column + tl.arange(0, tile.shape[1])[None, :], tile)


# The hardware's approximate functions are good to about 16-bit rounding. Triton's interpreter runs
# no PTX, so each has a twin in plain Triton.

# 2**s for two bfloat16 values in nine instructions, none of them on the special unit. With s
# clamped to ±127, 512 + 2 (127 + s) holds it in fixed point, and the middle bytes of that read as
# 2**floor(s) (1 + frac(s)). A parabola in the mantissa corrects the last factor. The clamp turns a
# NaN into 0, so it is applied to 127 - s: a NaN then comes out as large as any overflow.
EXP2_PAIR = tl.constexpr("""{
.reg .f32 a, b;
.reg .b32 y, m, d, c2, c1, c0;
fma.rn.sat.f32 a, $1, 0fBB810204, 0f3F000000;
fma.rn.sat.f32 b, $2, 0fBB810204, 0f3F000000;
fma.rn.f32 a, a, 0fC3FE0000, 0f447F0080;
fma.rn.f32 b, b, 0fC3FE0000, 0f447F0080;
prmt.b32 y, a, b, 0x6521;
lop3.b32 m, y, 0x007f007f, 0x3f803f80, 0xea;
mov.b32 c2, 0x3e6c3e6c;
mov.b32 c1, 0xbf2ebf2e;
mov.b32 c0, 0x3ee33ee3;
fma.rn.bf16x2 d, m, c2, c1;
fma.rn.bf16x2 d, d, m, c0;
fma.rn.bf16x2 $0, y, d, y;
}""")


@triton.jit
def _instruction(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(
        NAME + ".f32 $0, $1;", "=r,r", [x], dtype=tl.float32, is_pure=True, pack=1
    )


@triton.jit
def approximate_tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return 2.0 / (1.0 + tl.exp(tl.where(x < -40.0, 80.0, -2.0 * x))) - 1.0
    else:
        return _instruction(x, "tanh.approx")


@triton.jit
def approximate_log2(x: tl.tensor) -> tl.tensor:
    return tl.log2(x) if INTERPRETED else _instruction(x, "lg2.approx.ftz")


@triton.jit
def approximate_sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x) if INTERPRETED else _instruction(x, "sqrt.approx.ftz")


@triton.jit
def approximate_cos(x: tl.tensor) -> tl.tensor:
    return tl.cos(x) if INTERPRETED else _instruction(x, "cos.approx.ftz")


@triton.jit
def approximate_sin(x: tl.tensor) -> tl.tensor:
    return tl.sin(x) if INTERPRETED else _instruction(x, "sin.approx.ftz")


@triton.jit
def _rounded(x: tl.tensor) -> tl.tensor:
    """Round to the nearest bfloat16, which the interpreter's own cast does not do."""
    bits = x.to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def exp2_in_bfloat16(s: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        share = 0.5 - s * (1 / 254)
        share = tl.where(share > 0.0, tl.minimum(share, 1.0), 0.0)
        bits = (1020.0078125 - 508.0 * share).to(tl.int32, bitcast=True) >> 8 << 16
        y = bits.to(tl.float32, bitcast=True)
        m = (bits & 0x007F0000 | 0x3F800000).to(tl.float32, bitcast=True)
        d = _rounded(_rounded(m * 0.23046875 - 0.6796875) * m + 0.443359375)
        return _rounded(y * d + y).to(tl.bfloat16)
    else:
        return tl.inline_asm_elementwise(
            EXP2_PAIR, "=r,r,r", [s], dtype=tl.bfloat16, is_pure=True, pack=2
        )


# The noise that core/noise.py defines, a tile at a time.


@triton.jit
def _uniform(word: tl.tensor) -> tl.tensor:
    return ((word >> 9).to(tl.float32) + 0.5) * 1.1920928955078125e-07


@triton.jit
def _by_series(size: tl.tensor, turn: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Do Box-Muller by series, since the library's sine and cosine would keep a stack frame."""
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
    logarithm = approximate_log2(_from_one_to_two(size) - (1.0 - 5.9604644775390625e-08))
    # Just below 1, the approximate logarithm may have either sign.
    radius = approximate_sqrt(tl.abs(logarithm) * 1.3862943611198906)
    angle = (_from_one_to_two(turn) - 1.5) * 6.283185307179586
    return radius * approximate_cos(angle), radius * approximate_sin(angle)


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
    """Draw a tile of standard normal values. `rows` count through all examples."""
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


# The kernels of common.py: the running sum, and the distances between states

MEASURED_VALUES = tl.constexpr(2048)  # of a state, for each program that measures distances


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
    blocks = tl.cdiv(size, MEASURED_VALUES)
    example = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * MEASURED_VALUES + tl.arange(0, MEASURED_VALUES)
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
    programs = len(now) * triton.cdiv(now.shape[1], MEASURED_VALUES.value)
    launch(_measure, programs, now, before, anchor, norms, row, *now.shape, now.stride(0))
