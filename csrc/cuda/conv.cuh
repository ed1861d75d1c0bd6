// 3x3 convolution as an implicit matrix product on tensor cores: rows are pixels, columns are
// output channels, and the sum runs over the nine taps and the input channels.
#pragma once

#include "api.h"

namespace imr::cuda {

constexpr int kThreads = 128, kTilePixels = 128, kTileDepth = 32, kStages = 3;

// Eight 16-bit values, moved as one.
struct alignas(16) Chunk {
  uint32_t pairs[4];

  template <bool Bf16>
  IMR_DEVICE float at(int i) const {
    return widen<Bf16>(static_cast<uint16_t>(pairs[i / 2] >> (i % 2 * 16)));
  }
};

// Rows of four chunks. The XOR spreads any eight neighbouring rows over all the banks.
template <int Rows>
struct Tile {
  Chunk chunks[Rows * 4];
  IMR_DEVICE Chunk* at(int row, int chunk) { return chunks + row * 4 + (chunk ^ (row >> 1 & 3)); }
};

template <int Columns>
struct Stages {
  Tile<kTilePixels> pixels[kStages];
  Tile<Columns> weights[kStages];
};

// The output channel in a tile's column. In this order a thread's sums, two from each of four
// products, are eight neighbouring channels, which it stores as one chunk.
IMR_DEVICE int channel_in(int column) {
  return column / 32 * 32 + column % 8 / 2 * 8 + column % 32 / 8 * 2 + column % 2;
}

// Feeds the pipeline. Each thread copies the same chunk of every 32nd row.
template <int Columns>
class Loader {
 public:
  IMR_DEVICE Loader(const Conv& conv, int64_t first_pixel, int first_channel)
      : inputs_(conv.filter.inputs), width_(conv.images.width), any_(conv.in) {
    const int row = threadIdx.x / 4, chunk = threadIdx.x % 4, height = conv.images.height;
    const int64_t each = int64_t{height} * width_;
    pixels_ = conv.in + (first_pixel + row) * inputs_ + chunk * 8;
    weights_ =
        conv.filter.packed + int64_t{first_channel + channel_in(row)} * 9 * inputs_ + chunk * 8;
#pragma unroll
    for (int i = 0; i < kTilePixels / 32; ++i) {
      const int64_t pixel = first_pixel + row + 32 * i;
      const int within = pixel % each, y = within / width_, x = within % width_;
      const int across = 0b010 | (x > 0 ? 0b001 : 0) | (x + 1 < width_ ? 0b100 : 0);
      const int taps = across << 3 | (y > 0 ? across : 0) | (y + 1 < height ? across << 6 : 0);
      taps_[i] = pixel < conv.images.count * each ? taps : 0;
    }
  }

  // Starts the copies of the next slice of the sum, if there is one.
  IMR_DEVICE void fetch(Stages<Columns>& shared, int stage) {
    if (tap_ < 9) {
      const int row = threadIdx.x / 4, chunk = threadIdx.x % 4;
      const int shift = (tap_ / 3 - 1) * width_ + tap_ % 3 - 1;
#pragma unroll
      for (int i = 0; i < kTilePixels / 32; ++i) {
        const bool inside = taps_[i] >> tap_ & 1;
        copy_async(shared.pixels[stage].at(row + 32 * i, chunk),
                   inside ? pixels_ + int64_t{shift + 32 * i} * inputs_ + channel_ : any_, inside);
      }
#pragma unroll
      for (int i = 0; i < Columns / 32; ++i) {
        copy_async(shared.weights[stage].at(row + 32 * i, chunk),
                   weights_ + (32 * i * 9 + tap_) * inputs_ + channel_, true);
      }
      channel_ += kTileDepth;
      if (channel_ == inputs_) channel_ = 0, ++tap_;
    }
    commit_copies();
  }

 private:
  const int inputs_, width_;
  const uint16_t *any_, *pixels_, *weights_;
  int taps_[kTilePixels / 32];  // a bit for each tap that lies inside the image
  int tap_ = 0, channel_ = 0;
};

// The recall term or the residual, the ReLU, and the rounding of eight channels.
template <bool Bf16>
IMR_DEVICE void store_chunk(const Conv& conv, int64_t at, const float (&sums)[8]) {
  const Chunk add = conv.add ? *reinterpret_cast<const Chunk*>(conv.add + at) : Chunk{};
  Chunk out{};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float value = sums[i] + add.at<Bf16>(i);
    if (conv.relu && value < 0) value = 0;
    // A later ReLU could turn an infinity back into 0, but a NaN stays until it is reported.
    const bool fits = fabsf(value) <= (Bf16 ? 3.38e38f : 65504.0f);
    out.pairs[i / 2] |= uint32_t{fits ? narrow<Bf16>(value) : uint16_t{0x7fff}} << (i % 2 * 16);
  }
  *reinterpret_cast<Chunk*>(conv.out + at) = out;
}

template <bool Bf16, int Columns>
IMR_KERNEL(kThreads)
conv_kernel(const Conv conv) {
  constexpr int kWarpColumns = Columns < 64 ? Columns : 64, kWarpsAcross = Columns / kWarpColumns;
  constexpr int kWarpRows = kTilePixels * kWarpsAcross / (kThreads / 32);
  IMR_SHARED(Stages<Columns>, shared);

  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int warp_row = warp / kWarpsAcross * kWarpRows,
            warp_column = warp % kWarpsAcross * kWarpColumns;
  const int blocks_across = conv.filter.outputs / Columns;
  const int64_t first_pixel = int64_t{blockIdx.x / blocks_across} * kTilePixels;
  const int first_channel = blockIdx.x % blocks_across * Columns;

  Loader<Columns> loader(conv, first_pixel, first_channel);
  for (int stage = 0; stage < kStages - 1; ++stage) loader.fetch(shared, stage);
  float sums[kWarpRows / 16][kWarpColumns / 8][4] = {};

  for (int slice = 0; slice < 9 * conv.filter.inputs / kTileDepth; ++slice) {
    wait_for_copies<kStages - 2>();
    __syncthreads();  // this slice has arrived, and all are done with the stage that is refilled
    loader.fetch(shared, (slice + kStages - 1) % kStages);
    const int stage = slice % kStages;
#pragma unroll
    for (int chunk = 0; chunk < 4; chunk += 2) {
      uint32_t a[kWarpRows / 16][4], b[kWarpColumns / 16][4];
#pragma unroll
      for (int m = 0; m < kWarpRows / 16; ++m) {
        load_matrices(a[m],
                      shared.pixels[stage].at(warp_row + 16 * m + lane % 16, chunk + lane / 16));
      }
#pragma unroll
      for (int n = 0; n < kWarpColumns / 16; ++n) {
        const int column = warp_column + 16 * n + lane / 16 * 8 + lane % 8;
        load_matrices(b[n], shared.weights[stage].at(column, chunk + lane / 8 % 2));
      }
#pragma unroll
      for (int m = 0; m < kWarpRows / 16; ++m) {
#pragma unroll
        for (int n = 0; n < kWarpColumns / 8; ++n) {
          multiply_add<Bf16>(sums[m][n], a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
        }
      }
    }
  }

  const int64_t pixels = conv.images.count * conv.images.height * conv.images.width;
#pragma unroll
  for (int row = 0; row < kWarpRows / 8; ++row) {
    const int64_t pixel = first_pixel + warp_row + 8 * row + lane / 4;
    if (pixel >= pixels) continue;
#pragma unroll
    for (int group = 0; group < kWarpColumns / 32; ++group) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = sums[row / 2][4 * group + i / 2][row % 2 * 2 + i % 2];
      const int channel = first_channel + warp_column + 32 * group + lane % 4 * 8;
      store_chunk<Bf16>(conv, pixel * conv.filter.outputs + channel, values);
    }
  }
}

}  // namespace imr::cuda
