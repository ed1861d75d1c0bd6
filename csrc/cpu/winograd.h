// 3x3 convolution as Winograd's F(4x4, 3x3): 36 products per 16 outputs, where direct takes 144.
#pragma once

#include "api.h"
#include "gemm.h"
#include "team.h"

namespace imr::cpu::IMR_ISA {

// Interpolation at 0, +-a, +-b and infinity. These points round less than the usual 1 and 2.
constexpr float kA = 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;
constexpr float kNormA = 2 * kA2 * (kA2 - kB2), kNormB = 2 * kB2 * (kB2 - kA2);
constexpr int kPoints = 36;

// Tiles that a thread transforms before it multiplies: each weight is fetched once per block.
constexpr int kBlockTiles = 24;

// The one-dimensional transforms, in place on entries Step apart.
template <int Step>
IMR_INLINE void transform_filter(Vec* g) {  // 3 -> 6
  const Vec g0 = g[0], g1 = g[Step], g2 = g[2 * Step];
  g[0] = g0 / (kA2 * kB2);
  g[Step] = (g0 + kA2 * g2 + kA * g1) / kNormA;
  g[2 * Step] = (g0 + kA2 * g2 - kA * g1) / kNormA;
  g[3 * Step] = (g0 + kB2 * g2 + kB * g1) / kNormB;
  g[4 * Step] = (g0 + kB2 * g2 - kB * g1) / kNormB;
  g[5 * Step] = g2;
}

template <int Step>
IMR_INLINE void transform_input(Vec* d) {  // 6 -> 6
  const Vec d1 = d[Step], d2 = d[2 * Step], d3 = d[3 * Step], d4 = d[4 * Step];
  const Vec even_a = d4 - kB2 * d2, odd_a = d3 - kB2 * d1;
  const Vec even_b = d4 - kA2 * d2, odd_b = d3 - kA2 * d1;
  d[0] = kA2 * kB2 * d[0] + (d4 - (kA2 + kB2) * d2);
  d[Step] = even_a + kA * odd_a;
  d[2 * Step] = even_a - kA * odd_a;
  d[3 * Step] = even_b + kB * odd_b;
  d[4 * Step] = even_b - kB * odd_b;
  d[5 * Step] = kA2 * kB2 * d1 + (d[5 * Step] - (kA2 + kB2) * d3);
}

template <int Step>
IMR_INLINE void transform_output(Vec* m) {  // 6 -> 4
  const Vec even_a = m[Step] + m[2 * Step], odd_a = m[Step] - m[2 * Step];
  const Vec even_b = m[3 * Step] + m[4 * Step], odd_b = m[3 * Step] - m[4 * Step];
  m[0] += even_a + even_b;
  m[Step] = kA * odd_a + kB * odd_b;
  m[2 * Step] = kA2 * even_a + kB2 * even_b;
  m[3 * Step] = kA2 * kA * odd_a + (kB2 * kB * odd_b + m[5 * Step]);
}

// (outputs, inputs, 3, 3), both padded, to one packed (inputs, outputs) matrix per point.
inline void pack_filter(const float* weight, int64_t inputs, int64_t outputs, float* packed,
                        int threads) {
  parallel(threads, [=](Team team) {
    const Range mine = team.share(inputs);
    for (int64_t in = mine.begin; in < mine.end; ++in) {
      for (int64_t out = 0; out < outputs; out += kLanes) {
        Vec g[kPoints] = {};
        for (int lane = 0; lane < kLanes; ++lane) {
          const float* taps = weight + ((out + lane) * inputs + in) * 9;
          for (int tap = 0; tap < 9; ++tap) g[tap / 3 * 6 + tap % 3][lane] = taps[tap];
        }
        for (int column = 0; column < 3; ++column) transform_filter<6>(g + column);
        for (int row = 0; row < 6; ++row) transform_filter<1>(g + 6 * row);
        float* to = packed + packed_index(in, out, inputs, outputs);
        for (int point = 0; point < kPoints; ++point)
          store(to + point * inputs * outputs, g[point]);
      }
    }
  });
}

inline int64_t tiles_per_image(Images images) {
  return ceil_div(images.height, 4) * ceil_div(images.width, 4);
}

struct Tile {
  int64_t y, x, pixel;  // of its top left output; `pixel` counts through all images
};

inline Tile locate(Images images, int64_t index) {
  const int64_t across = ceil_div(images.width, 4), each = tiles_per_image(images);
  const int64_t y = index % each / across * 4, x = index % each % across * 4;
  return {y, x, (index / each * images.height + y) * images.width + x};
}

inline Tile after(Images images, Tile tile) {
  if (tile.x + 4 < images.width) return {tile.y, tile.x + 4, tile.pixel + 4};
  const int64_t rows = least(4, images.height - tile.y);
  return {tile.y + 4 < images.height ? tile.y + 4 : 0, 0,
          tile.pixel - tile.x + rows * images.width};
}

// `zeros` stands in for a row outside the image, and holds 6 * channels of them.
inline void read_tile(Images images, const float* in, int64_t channels, const float* zeros,
                      Tile tile, float* to, int64_t plane) {
  const int64_t first = tile.x == 0, end = images.width - tile.x + 1;
  const float* rows[6];  // each points at column 1 of the 6 x 6 patch
  IMR_UNROLL
  for (int row = 0; row < 6; ++row) {
    const int64_t y = tile.y + row - 1, pixel = tile.pixel + (row - 1) * images.width;
    rows[row] = y >= 0 && y < images.height ? in + pixel * channels : zeros + channels;
  }
  for (int64_t c = 0; c < channels; c += kLanes) {
    Vec d[kPoints];
    IMR_UNROLL
    for (int column = 0; column < 6; ++column) {
      const int64_t at = c + (column - 1) * channels;
      if (__builtin_expect(column < first || column >= end, false)) {
        IMR_UNROLL
        for (int row = 0; row < 6; ++row) d[6 * row + column] = Vec{};
        continue;
      }
      IMR_UNROLL
      for (int row = 0; row < 6; ++row) {
        d[6 * row + column] = load(rows[row] + at);
        if (column >= 2 && row >= 2) prefetch(rows[row] + at + 4 * channels);
      }
      transform_input<6>(d + column);
    }
    float* next = to + c;
    IMR_UNROLL
    for (int row = 0; row < 6; ++row) {
      transform_input<1>(d + 6 * row);
      IMR_UNROLL
      for (int column = 0; column < 6; ++column, next += plane) store(next, d[6 * row + column]);
    }
  }
}

template <bool Whole>
inline void write_tile(const Conv conv, Tile tile, const float* from, int64_t plane) {
  const int64_t channels = conv.filter.outputs;
  const int64_t rows = conv.images.height - tile.y, columns = conv.images.width - tile.x;
  for (int64_t c = 0; c < channels; c += kLanes) {
    Vec m[kPoints];
    const float* next = from + c;
    IMR_UNROLL
    for (int row = 0; row < 6; ++row) {
      IMR_UNROLL
      for (int column = 0; column < 6; ++column, next += plane) m[6 * row + column] = load(next);
      transform_output<1>(m + 6 * row);
    }
    IMR_UNROLL
    for (int column = 0; column < 4; ++column) {
      transform_output<6>(m + column);
      IMR_UNROLL
      for (int row = 0; row < 4; ++row) {
        if (!Whole && (row >= rows || column >= columns)) continue;
        const int64_t at = (tile.pixel + row * conv.images.width + column) * channels + c;
        Vec value = m[6 * row + column];
        if (conv.add) {
          value += load(conv.add + at);
          prefetch(conv.add + at + 4 * channels);
        }
        if (conv.relu) value = larger(Vec{}, value);
        store(conv.out + at, value);
        prefetch(conv.out + at + 4 * channels);
      }
    }
  }
}

// One thread's convolutions, for filters of at most `channels` inputs and outputs.
class Convolver {
 public:
  static int64_t scratch_floats(int64_t channels) {
    return (kPoints + 1) * plane_floats(channels) + 6 * channels;
  }

  Convolver(float* scratch, int64_t channels) : zeros_(scratch), planes_(scratch + 6 * channels) {
    __builtin_memset(scratch, 0, 6 * channels * sizeof(float));
  }

  // Computes this thread's share of the tiles, then waits for the team.
  void operator()(const Conv& conv, Team team) const {
    const int64_t inputs = conv.filter.inputs, outputs = conv.filter.outputs;
    const int64_t plane = plane_floats(most(inputs, outputs));
    const Range mine = team.share(conv.images.count * tiles_per_image(conv.images));
    for_blocks(mine, kBlockTiles, kTileRows, [&](Range block) {
      Tile tiles[kBlockTiles];
      for (int64_t i = 0; i < block.size(); ++i) {
        tiles[i] = i ? after(conv.images, tiles[i - 1]) : locate(conv.images, block.begin);
        read_tile(conv.images, conv.in, conv.filter.inputs, zeros_, tiles[i],
                  planes_ + plane + i * inputs, plane);
      }
      // Each product overwrites the plane that the one before has used up, and finds it in cache.
      for (int point = 0; point < kPoints; ++point) {
        multiply_into({planes_ + (point + 1) * plane, conv.filter.inputs, 1}, block.size(),
                      conv.filter.packed + point * inputs * outputs, inputs, outputs,
                      planes_ + point * plane, outputs);
      }
      for (int64_t i = 0; i < block.size(); ++i) {
        const bool whole =
            tiles[i].y + 4 <= conv.images.height && tiles[i].x + 4 <= conv.images.width;
        (whole ? write_tile<true> : write_tile<false>)(conv, tiles[i], planes_ + i * outputs,
                                                       plane);
      }
    });
    team.wait();
  }

 private:
  // The extra cache line keeps the 36 planes out of each other's cache sets.
  static int64_t plane_floats(int64_t channels) { return kBlockTiles * channels + kCacheLine; }

  const float* const zeros_;
  float* const planes_;
};

inline void conv(const Conv& conv, int threads) {
  const int64_t channels = most(conv.filter.inputs, conv.filter.outputs);
  const Scratch scratch(threads, Convolver::scratch_floats(channels));
  parallel(threads, [&](Team team) { Convolver(scratch[team.rank], channels)(conv, team); });
}

}  // namespace imr::cpu::IMR_ISA
