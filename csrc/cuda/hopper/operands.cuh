// How wgmma finds its operands in shared memory, and where it leaves its sums.
#pragma once

#include <cstdint>

namespace imr::cuda::hopper {

// Eight channels of a pixel or of an output's weights, moved as one.
struct alignas(16) Chunk {
  uint32_t pairs[4];

  template <bool Bf16>
  IMR_DEVICE float at(int i) const {
    return widen<Bf16>(static_cast<uint16_t>(pairs[i / 2] >> (i % 2 * 16)));
  }
};

// A matrix of chunks [2][rows] at a shared address, of which a product reads the first rows. There
// is no swizzle, so it may start at any row, and adding n to the descriptor moves it by n chunks.
constexpr IMR_DEVICE uint64_t describe(uint32_t address, int rows) {
  const uint64_t start = address >> 4 & 0x3fff, next_chunk = rows, next_eight_rows = 8;
  return start | next_chunk << 16 | next_eight_rows << 32;
}

// A thread of a warpgroup has sums in two of the 64 rows: its `half` 0 and 1.
constexpr IMR_DEVICE int sum_row(int thread, int half) {
  return thread / 32 * 16 + thread % 32 / 4 + half * 8;
}

// Which sum is its i-th in that row. That lies in column i / 2 * 8 + thread % 4 * 2 + i % 2, and
// the packed filter orders its outputs so that eight such sums are one chunk of channels.
constexpr IMR_DEVICE int sum_index(int half, int i) { return i / 2 * 4 + half * 2 + i % 2; }

}  // namespace imr::cuda::hopper
