// Counter-based Gaussian noise. imr_fast/core/noise.py defines the values.
#pragma once

#include "api.h"
#include "team.h"

namespace imr::cpu::IMR_ISA {

IMR_INLINE void multiply_wide(Bits x, uint32_t factor, Bits& high, Bits& low) {
  constexpr uint64_t kLow = 0xffffffff;
  const Pairs even = ((Pairs)x & kLow) * uint64_t{factor},
              odd = ((Pairs)x >> 32) * uint64_t{factor};
  high = (Bits)((even >> 32) | (odd & ~kLow));
  low = (Bits)((even & kLow) | (odd << 32));
}

IMR_INLINE void philox(Bits (&c)[4], uint64_t seed) {
  uint32_t key0 = static_cast<uint32_t>(seed), key1 = static_cast<uint32_t>(seed >> 32);
  IMR_UNROLL
  for (int round = 0; round < 7; ++round, key0 += 0x9E3779B9, key1 += 0xBB67AE85) {
    Bits high0, low0, high2, low2;
    multiply_wide(c[0], 0xD2511F53, high0, low0);
    multiply_wide(c[2], 0xCD9E8D57, high2, low2);
    c[0] = high2 ^ c[1] ^ key0;
    c[1] = low2;
    c[2] = high0 ^ c[3] ^ key1;
    c[3] = low0;
  }
}

IMR_INLINE Vec uniform(Bits bits) {
  return (__builtin_convertvector((Ints)(bits >> 9), Vec) + 0.5f) * 0x1p-23f;
}

// Calls use(column, z) on the standard normal draw of each column of one row.
template <class Use>
IMR_INLINE void draw_row(int64_t seed, int64_t stream, int64_t row, int64_t width, const Use& use) {
  Bits lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  for (int64_t first = 0; first < width; first += 4 * kLanes) {
    Bits c[4] = {lanes + static_cast<uint32_t>(first / 4), Bits{} + static_cast<uint32_t>(row),
                 Bits{} + static_cast<uint32_t>(stream), Bits{}};
    philox(c, seed);
    Vec z[4];
    IMR_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const Vec radius = square_root(-2.0f * log(uniform(c[i])));
      sine_cosine((uniform(c[i + 1]) - 0.5f) * 6.2831853f, z[i + 1], z[i]);
      z[i] *= radius;
      z[i + 1] *= radius;
    }
    float draws[4 * kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < 4; ++i) draws[4 * lane + i] = z[i][lane];
    }
    const int64_t count = least(4 * kLanes, width - first);
    for (int64_t i = 0; i < count; ++i) use(first + i, draws[i]);
  }
}

inline void fill_normal(const NoiseFill& fill, int threads) {
  parallel(threads, [&](Team team) {
    const Range mine = team.share(fill.examples * fill.rows);
    for (int64_t line = mine.begin; line < mine.end; ++line) {
      float* out = fill.out + line * fill.width;
      draw_row(fill.seeds[line / fill.rows], fill.stream, line % fill.rows, fill.width,
               [=](int64_t column, float z) IMR_LAMBDA { out[column] = z; });
    }
  });
}

}  // namespace imr::cpu::IMR_ISA
