// Attention with an online softmax. Each lane holds one query, so no sum or maximum crosses lanes
// and no head size needs padding.
#pragma once

#include "gemm.h"
#include "team.h"

namespace imr::cpu::IMR_ISA {

constexpr int64_t kBlockKeys = 96;

struct Head {
  const float *keys, *values;  // (positions, size), with rows `stride` apart
  int64_t positions, size, stride;
};

// `queries` is (size, Vecs * kLanes), scaled for a softmax in base 2. `out` is (size, queries),
// with rows `out_stride` apart. `scores` holds kBlockKeys * kPanel floats.
template <int Vecs = kPanelVecs>
void attend(Head head, int64_t vecs, const float* queries, float* out, int64_t out_stride,
            float* scores) {
  if constexpr (Vecs > 1) {
    if (vecs < Vecs) return attend<Vecs - 1>(head, vecs, queries, out, out_stride, scores);
  }
  Vec top[Vecs], total[Vecs];
  for (int v = 0; v < Vecs; ++v) top[v] = splat(-3e38f), total[v] = Vec{};

  for_blocks({0, head.positions}, kBlockKeys, kTileRows, [&](Range block) {
    multiply_panel<Vecs>({head.keys + block.begin * head.stride, head.stride, 1}, block.size(),
                         queries, head.size, [=](int64_t key, const Vec* sums) IMR_LAMBDA {
                           IMR_UNROLL
                           for (int v = 0; v < Vecs; ++v) {
                             store(scores + (key * Vecs + v) * kLanes, sums[v]);
                           }
                         });
    float* const end = scores + block.size() * Vecs * kLanes;
    Vec peak[Vecs], sum[Vecs], fade[Vecs];
    for (int v = 0; v < Vecs; ++v) peak[v] = top[v], sum[v] = Vec{};
    for (float* row = scores; row < end; row += Vecs * kLanes) {
      IMR_UNROLL
      for (int v = 0; v < Vecs; ++v) peak[v] = larger(peak[v], load(row + v * kLanes));
    }
    for (float* row = scores; row < end; row += Vecs * kLanes) {
      IMR_UNROLL
      for (int v = 0; v < Vecs; ++v) {
        const Vec weight = exp2(load(row + v * kLanes) - peak[v]);
        store(row + v * kLanes, weight);
        sum[v] += weight;
      }
    }
    for (int v = 0; v < Vecs; ++v) {
      fade[v] = exp2(top[v] - peak[v]);
      top[v] = peak[v];
      total[v] = total[v] * fade[v] + sum[v];
    }
    multiply_panel<Vecs>({head.values + block.begin * head.stride, 1, head.stride}, head.size,
                         scores, block.size(), [=, &fade](int64_t i, const Vec* sums) IMR_LAMBDA {
                           IMR_UNROLL
                           for (int v = 0; v < Vecs; ++v) {
                             float* to = out + i * out_stride + v * kLanes;
                             store(to, block.begin ? load(to) * fade[v] + sums[v] : sums[v]);
                           }
                         });
  });
  for (int64_t i = 0; i < head.size; ++i) {
    for (int v = 0; v < Vecs; ++v) {
      float* to = out + i * out_stride + v * kLanes;
      store(to, load(to) / total[v]);
    }
  }
}

// RoPE in its rotate-half form, in place on each head of one row.
inline void rotate(float* row, int64_t heads, int64_t half, const float* cosines,
                   const float* sines) {
  for (int64_t head = 0; head < heads; ++head, row += 2 * half) {
#pragma omp simd simdlen(8)
    for (int64_t i = 0; i < half; ++i) {
      const float first = row[i], second = row[half + i];
      row[i] = first * cosines[i] - second * sines[i];
      row[half + i] = second * cosines[i] + first * sines[i];
    }
  }
}

}  // namespace imr::cpu::IMR_ISA
