// A convolution's weight gradient, through the transposes of Winograd's transforms: at each of the
// 36 points, the transformed inputs times the transformed output gradients, summed over the tiles.
#pragma once

#include "winograd.h"

namespace imr::cpu::IMR_ISA {

constexpr int64_t kGradientTiles = 96;

template <int Step>
IMR_INLINE void spread_output(Vec* m) {  // 4 -> 6, the transpose of transform_output
  const Vec y0 = m[0], y1 = m[Step], y2 = m[2 * Step], y3 = m[3 * Step];
  const Vec even_a = y0 + kA2 * y2, odd_a = y1 + kA2 * y3;
  const Vec even_b = y0 + kB2 * y2, odd_b = y1 + kB2 * y3;
  m[Step] = even_a + kA * odd_a;
  m[2 * Step] = even_a - kA * odd_a;
  m[3 * Step] = even_b + kB * odd_b;
  m[4 * Step] = even_b - kB * odd_b;
  m[5 * Step] = y3;
}

template <int Step>
IMR_INLINE void gather_filter(Vec* g) {  // 6 -> 3, the transpose of transform_filter
  const Vec even_a = (g[Step] + g[2 * Step]) * (1 / kNormA),
            odd_a = (g[Step] - g[2 * Step]) * (1 / kNormA);
  const Vec even_b = (g[3 * Step] + g[4 * Step]) * (1 / kNormB),
            odd_b = (g[3 * Step] - g[4 * Step]) * (1 / kNormB);
  g[0] = g[0] * (1 / (kA2 * kB2)) + even_a + even_b;
  g[Step] = kA * odd_a + kB * odd_b;
  g[2 * Step] = kA2 * even_a + kB2 * even_b + g[5 * Step];
}

// Row `index` of the packed (count, outputs) matrix at each point.
inline void spread_tile(const WeightGradient& job, Tile tile, int64_t index, int64_t count,
                        float* to, int64_t plane) {
  for (int64_t c = 0; c < job.outputs; c += kLanes) {
    Vec m[kPoints];
    IMR_UNROLL
    for (int column = 0; column < 4; ++column) {
      IMR_UNROLL
      for (int row = 0; row < 4; ++row) {
        const bool inside = tile.y + row < job.images.height && tile.x + column < job.images.width;
        const int64_t pixel = tile.pixel + row * job.images.width + column;
        m[6 * row + column] = inside ? load(job.grad + pixel * job.outputs + c) : Vec{};
      }
      spread_output<6>(m + column);
    }
    float* next = to + packed_index(index, c, count, job.outputs);
    IMR_UNROLL
    for (int row = 0; row < 6; ++row) {
      spread_output<1>(m + 6 * row);
      IMR_UNROLL
      for (int column = 0; column < 6; ++column, next += plane) store(next, m[6 * row + column]);
    }
  }
}

inline void weight_gradient(const WeightGradient& job, int threads) {
  const int64_t inputs = job.inputs, outputs = job.outputs, stride = stride_for(inputs);
  const int64_t left_plane = stride_for(kGradientTiles * stride),
                right_plane = stride_for(kGradientTiles * outputs);
  const int64_t sum_plane = stride_for(inputs * outputs);
  const Scratch left(kPoints, left_plane), right(kPoints, right_plane), sums(kPoints, sum_plane);
  const Scratch zeros(1, 6 * inputs);
  __builtin_memset(zeros[0], 0, 6 * inputs * sizeof(float));

  parallel(threads, [&](Team team) {
    for_blocks(
        {0, job.images.count * tiles_per_image(job.images)}, kGradientTiles, 1, [&](Range block) {
          const Range tiles = team.share(block.size()), points = team.share(kPoints);
          for (int64_t i = tiles.begin; i < tiles.end; ++i) {
            const Tile tile = locate(job.images, block.begin + i);
            read_tile(job.images, job.in, inputs, zeros[0], tile, left[0] + i * stride, left_plane);
            spread_tile(job, tile, i, block.size(), right[0], right_plane);
          }
          team.wait();
          for (int64_t point = points.begin; point < points.end; ++point) {
            const Left a{left[point], 1, stride};
            if (block.begin) {
              multiply_onto(a, inputs, right[point], block.size(), outputs, sums[point],
                            sums[point], outputs);
            } else {
              multiply_into(a, inputs, right[point], block.size(), outputs, sums[point], outputs);
            }
          }
          team.wait();
        });
    const Range mine = team.share(inputs * outputs, kLanes);
    for (int64_t at = mine.begin; at < mine.end; at += kLanes) {
      Vec g[kPoints];
      for (int point = 0; point < kPoints; ++point) g[point] = load(sums[point] + at);
      for (int row = 0; row < 6; ++row) gather_filter<1>(g + 6 * row);
      for (int column = 0; column < 3; ++column) gather_filter<6>(g + column);
      for (int tap = 0; tap < 9; ++tap)
        store(job.out + tap * inputs * outputs + at, g[tap / 3 * 6 + tap % 3]);
    }
  });
}

}  // namespace imr::cpu::IMR_ISA
