// One vector type for every instruction set, through the GCC and Clang vector extensions.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define IMR_INLINE inline __attribute__((always_inline))
#define IMR_LAMBDA __attribute__((always_inline))
#define IMR_UNROLL _Pragma("GCC unroll 36")

namespace imr::cpu::IMR_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kCacheLine = 16;  // in floats

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint64_t Pairs __attribute__((vector_size(4 * kLanes)));
typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));

// Not std::min: the linker keeps one copy of a shared template, and it could be the AVX-512 one.
constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

IMR_INLINE Vec load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
IMR_INLINE void store(float* to, Vec value) { *reinterpret_cast<Unaligned*>(to) = value; }
IMR_INLINE Vec splat(float value) { return value - Vec{}; }
IMR_INLINE void prefetch(const float* address) { __builtin_prefetch(address, 0, 2); }

// max(a, b), or b where either is NaN: a NaN must survive a ReLU to be reported.
IMR_INLINE Vec larger(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);
#else
  return a > b ? a : b;
#endif
}

IMR_INLINE Vec square_root(Vec x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// 2^x to about one unit in the last place.
IMR_INLINE Vec exp2(Vec x) {
#if defined(__AVX512F__)
  const Vec f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
  constexpr float kRounder = 12582912.0f;
  x = -larger(splat(-127.0f), -larger(splat(-127.0f), x));
  const Vec shifted = x + kRounder;
  const Vec f = x - (shifted - kRounder);
#endif
  // The Taylor series of 2^f; its next term is under 1.2e-7 for |f| <= 1/2.
  Vec p = splat(1.5403530e-4f);
  p = p * f + 1.3333558e-3f;
  p = p * f + 9.6181291e-3f;
  p = p * f + 5.5504109e-2f;
  p = p * f + 2.4022651e-1f;
  p = p * f + 6.9314718e-1f;
  p = p * f + 1.0f;
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(0xffff, p, x - f);
#else
  return p * (Vec)(((Bits)shifted + 127) << 23);
#endif
}

// ln x for normal, positive x.
IMR_INLINE Vec log(Vec x) {
  // Split x into 2^exponent * m with m in [sqrt(1/2), sqrt(2)); then ln m = 2 atanh(s).
  const Ints exponent = ((Ints)x - 0x3f3504f3) >> 23;
  const Vec m = (Vec)((Ints)x - exponent * (1 << 23));
  const Vec s = (m - 1.0f) / (m + 1.0f), t = s * s;
  const Vec series = 2.0f + t * (2.0f / 3 + t * (2.0f / 5 + t * (2.0f / 7 + t * (2.0f / 9))));
  return __builtin_convertvector(exponent, Vec) * 0.69314718f + s * series;
}

// Sine and cosine of an angle in [-pi, pi], from the series of half the angle.
IMR_INLINE void sine_cosine(Vec angle, Vec& sine, Vec& cosine) {
  const Vec h = 0.5f * angle, t = h * h;
  Vec s = splat(1.0f), c = splat(1.0f);
  IMR_UNROLL
  for (int n = 12; n > 0; n -= 2) {
    s = 1.0f - s * t * (1.0f / (n * (n + 1)));
    c = 1.0f - c * t * (1.0f / (n * (n - 1)));
  }
  s *= h;
  sine = 2.0f * s * c;
  cosine = (c - s) * (c + s);
}

}  // namespace imr::cpu::IMR_ISA
