// Where the emulator's wgmma reads and writes. cute_layouts.cpp compares this with CuTe.
#pragma once

#include <cstdint>

// The shared address of a row's chunk 0 or 1, in an operand with its sum's axis last and no
// swizzle.
inline uint32_t operand_address(uint64_t descriptor, int row, int chunk) {
  const uint32_t start = descriptor & 0x3fff, leading = descriptor >> 16 & 0x3fff,
                 stride = descriptor >> 32 & 0x3fff;
  return 16 * (start + chunk * leading + row / 8 * stride + row % 8);
}

// Any other bit asks for a swizzle, or is reserved.
inline bool is_plain(uint64_t descriptor) { return !(descriptor & ~uint64_t{0x3fff'3fff'3fff}); }

// Of a thread's i-th sum.
inline int accumulator_row(int thread, int i) {
  return thread / 32 * 16 + thread / 4 % 8 + i / 2 % 2 * 8;
}
inline int accumulator_column(int thread, int i) { return i / 4 * 8 + thread % 4 * 2 + i % 2; }
