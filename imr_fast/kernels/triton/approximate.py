"""The hardware's approximate functions, good to about 16-bit rounding.

Triton's interpreter runs no PTX, so each has a twin in plain Triton.
"""

import triton
import triton.language as tl

from imr_fast.kernels.triton.launch import INTERPRETED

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
def tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return 2.0 / (1.0 + tl.exp(tl.where(x < -40.0, 80.0, -2.0 * x))) - 1.0
    else:
        return _instruction(x, "tanh.approx")


@triton.jit
def log2(x: tl.tensor) -> tl.tensor:
    return tl.log2(x) if INTERPRETED else _instruction(x, "lg2.approx.ftz")


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x) if INTERPRETED else _instruction(x, "sqrt.approx.ftz")


@triton.jit
def cos(x: tl.tensor) -> tl.tensor:
    return tl.cos(x) if INTERPRETED else _instruction(x, "cos.approx.ftz")


@triton.jit
def sin(x: tl.tensor) -> tl.tensor:
    return tl.sin(x) if INTERPRETED else _instruction(x, "sin.approx.ftz")


@triton.jit
def _rounded(x: tl.tensor) -> tl.tensor:
    """To the nearest bfloat16, which the interpreter's own cast does not give."""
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
