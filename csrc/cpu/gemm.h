// The matrix micro-kernel behind every CPU product.
//
// The right-hand matrix is packed in panels of kPanel columns (the last may be narrower), each
// stored as [depth][columns], so the panel that starts at column c lies at offset c * depth.
#pragma once

#include "simd.h"

namespace imr::cpu::IMR_ISA {

// 6 x 4 accumulators fit 32 vector registers, and 6 x 2 fit 16.
constexpr int kTileRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kPanelVecs = 4;
#else
constexpr int kPanelVecs = 2;
#endif
constexpr int kPanel = kPanelVecs * kLanes;

// A row stride of an odd number of cache lines, so that rows do not share cache sets.
constexpr int64_t stride_for(int64_t size) { return (ceil_div(size, kCacheLine) | 1) * kCacheLine; }

// The left-hand matrix: entry (r, k) is data[r * row_stride + k * depth_stride].
struct Left {
  const float* data;
  int64_t row_stride, depth_stride;
};

// Where entry (k, column) of a packed matrix lies. `columns` is a multiple of kLanes.
IMR_INLINE int64_t packed_index(int64_t k, int64_t column, int64_t depth, int64_t columns) {
  const int64_t first = column / kPanel * kPanel;
  return first * depth + k * least(kPanel, columns - first) + column - first;
}

template <int Rows, int Vecs, class Finish>
IMR_INLINE void multiply_tile(Left a, int64_t row, const float* b, int64_t depth,
                              const float* ahead, const Finish& finish) {
  Vec sums[Rows][Vecs];
  IMR_UNROLL
  for (int i = 0; i < Rows * Vecs; ++i) sums[i / Vecs][i % Vecs] = Vec{};
  const float* left = a.data + row * a.row_stride;
  int64_t k = depth;
  do {
    prefetch(ahead);
    Vec right[Vecs];
    IMR_UNROLL
    for (int v = 0; v < Vecs; ++v) right[v] = load(b + v * kLanes);
    IMR_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec value = splat(left[r * a.row_stride]);
      IMR_UNROLL
      for (int v = 0; v < Vecs; ++v) sums[r][v] += value * right[v];
    }
    left += a.depth_stride;
    b += Vecs * kLanes;
    ahead += kCacheLine;
  } while (--k);
  IMR_UNROLL
  for (int r = 0; r < Rows; ++r) finish(row + r, sums[r]);
}

template <int Rows, int Vecs, class Finish>
IMR_INLINE void multiply_remainder(Left a, int64_t row, int64_t rows, const float* b, int64_t depth,
                                   const Finish& finish) {
  if (rows == Rows) return multiply_tile<Rows, Vecs>(a, row, b, depth, b, finish);
  if constexpr (Rows > 1) multiply_remainder<Rows - 1, Vecs>(a, row, rows, b, depth, finish);
}

// a times one panel. Calls finish(row, sums), where sums is an array of Vecs vectors.
template <int Vecs, class Finish>
__attribute__((noinline)) void multiply_panel(Left a, int64_t rows, const float* b, int64_t depth,
                                              const Finish finish) {
  // Weights outgrow the L2 cache, so each pass over this panel fetches a part of the next.
  const int64_t size = depth * Vecs * kLanes, part = depth * kCacheLine;
  int64_t row = 0;
  for (int64_t fetched = 0; row + kTileRows <= rows; row += kTileRows, fetched += part) {
    const float* ahead = fetched < size ? b + size + fetched : b;
    multiply_tile<kTileRows, Vecs>(a, row, b, depth, ahead, finish);
  }
  multiply_remainder<kTileRows - 1, Vecs>(a, row, rows - row, b, depth, finish);
}

// a times a packed matrix. Calls finish(row, column, sum) on each vector of the product.
template <int Vecs = kPanelVecs, class Finish>
IMR_INLINE void multiply(Left a, int64_t rows, const float* b, int64_t depth, int64_t columns,
                         const Finish& finish, int64_t column = 0) {
  for (; column + Vecs * kLanes <= columns; column += Vecs * kLanes) {
    multiply_panel<Vecs>(a, rows, b + column * depth, depth,
                         [=](int64_t row, const Vec* sums) IMR_LAMBDA {
                           IMR_UNROLL
                           for (int v = 0; v < Vecs; ++v) finish(row, column + v * kLanes, sums[v]);
                         });
  }
  if constexpr (Vecs > 1) multiply<Vecs - 1>(a, rows, b, depth, columns, finish, column);
}

// out = a times a packed matrix.
inline void multiply_into(Left a, int64_t rows, const float* b, int64_t depth, int64_t columns,
                          float* out, int64_t out_stride) {
  multiply(a, rows, b, depth, columns, [=](int64_t row, int64_t column, Vec sum) IMR_LAMBDA {
    store(out + row * out_stride + column, sum);
  });
}

// out = residual + a times a packed matrix; both have rows `stride` apart.
inline void multiply_onto(Left a, int64_t rows, const float* b, int64_t depth, int64_t columns,
                          const float* residual, float* out, int64_t stride) {
  multiply(a, rows, b, depth, round_up(columns, kLanes),
           [=](int64_t row, int64_t column, Vec sum) IMR_LAMBDA {
             store(out + row * stride + column, sum + load(residual + row * stride + column));
           });
}

}  // namespace imr::cpu::IMR_ISA
