// norm(x + swiglu(x)) on a block of rows, with the inner activation kept in cache.
#pragma once

#include "gemm.h"
#include "team.h"

namespace imr::cpu::IMR_ISA {

constexpr int64_t kBlockRows = 128;
constexpr int64_t kInnerChunk = 256;
constexpr float kLog2E = 1.44269504f;

// Packs the matrix with entries entry(k, column), and returns where it ends.
template <class Entry>
float* pack_matrix(float* to, int64_t depth, int64_t columns, Team team, Entry entry) {
  const int64_t padded = round_up(columns, kLanes);
  const Range mine = team.share(padded, kPanel);
  for (int64_t first = mine.begin; first < mine.end; first += kLanes) {
    for (int64_t k = 0; k < depth; ++k) {
      float* lanes = to + packed_index(k, first, depth, padded);
      for (int lane = 0; lane < kLanes; ++lane) {
        lanes[lane] = first + lane < columns ? entry(k, first + lane) : 0;
      }
    }
  }
  return to + depth * padded;
}

inline int64_t swiglu_floats(int64_t size, int64_t inner) {
  return round_up(inner, kLanes) * (2 * size + round_up(size, kLanes));
}

// In the order of use: for each chunk of the inner size, gate and up by turns, then down.
inline float* pack_swiglu(float* to, const float* gate_up, const float* down, int64_t size,
                          int64_t inner, Team team) {
  for (int64_t first = 0; first < inner; first += kInnerChunk) {
    const int64_t count = round_up(least(kInnerChunk, inner - first), kLanes);
    to = pack_matrix(to, size, 2 * count, team, [=](int64_t k, int64_t column) {
      const int64_t unit = first + column / (2 * kLanes) * kLanes + column % kLanes;
      return unit < inner ? gate_up[(column / kLanes % 2 * inner + unit) * size + k] : 0;
    });
    to = pack_matrix(to, count, size, team, [=](int64_t k, int64_t column) {
      return first + k < inner ? down[column * inner + first + k] : 0;
    });
  }
  return to;
}

// RMSNorm with no gain.
inline void normalise(const float* from, float* to, int64_t rows, int64_t size, float eps) {
  const int64_t stride = stride_for(size);
  for (int64_t row = 0; row < rows; ++row, from += stride, to += stride) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < size; ++i) squares += from[i] * from[i];
    const float scale = 1 / __builtin_sqrtf(squares / size + eps);
    for (int64_t i = 0; i < size; i += kLanes) store(to + i, load(from + i) * scale);
  }
}

template <int Vecs = kPanelVecs>
void multiply_gated(Left x, int64_t rows, const float* b, int64_t depth, int64_t columns,
                    float* hidden, int64_t column = 0) {
  for (; column + Vecs * kLanes <= columns; column += Vecs * kLanes) {
    multiply_panel<Vecs>(
        x, rows, b + column * depth, depth, [=](int64_t row, const Vec* sums) IMR_LAMBDA {
          IMR_UNROLL
          for (int v = 0; v < Vecs; v += 2) {
            store(hidden + row * stride_for(kInnerChunk) + (column + v * kLanes) / 2,
                  sums[v] / (1.0f + exp2(-kLog2E * sums[v])) * sums[v + 1]);
          }
        });
  }
  if constexpr (Vecs > 2) multiply_gated<Vecs - 2>(x, rows, b, depth, columns, hidden, column);
}

// In place on x. `sum` holds as much as x, and `hidden` as many rows of stride_for(kInnerChunk).
inline void swiglu_block(float* x, int64_t rows, int64_t size, int64_t inner, const float* weights,
                         float eps, float* sum, float* hidden) {
  for (int64_t first = 0; first < inner; first += kInnerChunk) {
    const int64_t count = round_up(least(kInnerChunk, inner - first), kLanes);
    multiply_gated({x, stride_for(size), 1}, rows, weights, size, 2 * count, hidden);
    multiply_onto({hidden, stride_for(kInnerChunk), 1}, rows, weights + 2 * count * size, count,
                  size, first ? sum : x, sum, stride_for(size));
    weights += swiglu_floats(size, count);
  }
  normalise(sum, x, rows, size, eps);
}

}  // namespace imr::cpu::IMR_ISA
