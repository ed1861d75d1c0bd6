// 3x3 convolution as a wgmma product: rows are pixels, columns are output channels, and the sum
// runs over slices of 32 input channels and one row of taps. Those three taps read the same copy
// of the pixels, one chunk apart. A block stays on its multiprocessor and takes tile after tile.
#pragma once

#include "api.h"
#include "operands.cuh"
#include "ring.cuh"

namespace imr::cuda::hopper {

// The feeding warpgroup gives most of its registers to the two that multiply.
constexpr int kConvThreads = 384, kFeedRegisters = 40, kSumRegisters = 232;
constexpr int kStartRegisters = (kFeedRegisters + 2 * kSumRegisters) / 3;

// The first warpgroup keeps this many slices ahead, so that each stores while the other multiplies.
constexpr int kHeadStart = 2;

struct ConvJob {
  Layout layout;
  Conv conv;
  int pieces;  // tiles times blocks of columns
};

template <int Tile, int Columns>
struct Slice {
  static constexpr int kRead = Tile + 2, kRows = Tile + 8;  // rows of 128 bytes stay aligned
  Chunk pixels[4][kRows], weights[3][4][Columns];
};

template <bool Bf16, int Tile, int Columns>
class ConvBlock {
 public:
  using Stage = Slice<Tile, Columns>;
  using Shared = Ring<Stage>;
  static_assert(sizeof(Shared) <= kSharedBytes && Shared::kStages > kHeadStart);

  // Other sizes are only for a recall convolution or a head, and may have no registers to spare.
  static constexpr bool kAdds = Columns == 32 || Columns == 64 || Columns == 128;

  IMR_DEVICE ConvBlock(const ConvJob& job, Shared& ring)
      : layout_(job.layout), conv_(job.conv), ring_(ring) {}

  // Starts all the copies of one piece, each as soon as a stage is free.
  IMR_DEVICE void feed(int piece) {
    const int64_t first = first_pixel(piece), pitch = layout_.images.width + 1;
    const int depth = conv_.filter.inputs / 8, each = 9 * depth + (conv_.patches ? 4 : 0);
    const Chunk* weights = chunks(conv_.filter.packed) + int64_t{first_channel(piece)} * each;
#pragma unroll 1
    for (int dy = -1; dy <= 1; ++dy) {
#pragma unroll 1
      for (int plane = 0; plane < depth; plane += 4, weights += 12 * Columns) {
        fill(chunks(conv_.in) + plane * layout_.plane + first + dy * pitch - 1, weights, 3);
      }
    }
    if (conv_.patches) fill(chunks(conv_.patches) + first, weights, 1);
  }

  // Multiplies and stores this warpgroup's half of one piece.
  IMR_DEVICE void compute(int piece, int group) {
    const int64_t pixel = first_pixel(piece) + group * Tile / 2 + sum_row(threadIdx.x % 128, 0);
    const int channel = first_channel(piece);
    const int64_t at = (channel / 8 + (Columns > 8 ? threadIdx.x % 4 : 0)) * layout_.plane + pixel;

    // These loads arrive behind the products.
    uint8_t inside[kPixels];
#pragma unroll
    for (int p = 0; p < kPixels; ++p) inside[p] = layout_.inside[pixel + offset(p)];
    Chunk other[kPixels][kChunks] = {};  // or else its registers count as in use for ever
    if (kAdds && conv_.add) load(other, chunks(conv_.add) + at);

    Sums sums;
    multiply_piece(sums, group, group == 0 && piece == static_cast<int>(blockIdx.x));

    if (kAdds && conv_.add) {
      combine(sums, other, [](float sum, float add) { return sum + add; });
    }
    if (kAdds && conv_.gate) {
      load(other, chunks(conv_.gate) + at);
      combine(sums, other, [](float sum, float gate) { return gate <= 0 ? 0.0f : sum; });
    }
    store(sums, inside, reinterpret_cast<Chunk*>(conv_.out) + at, channel);
  }

 private:
  // A thread has two pixels in each product of 64 rows, and one chunk in each 32 columns.
  static constexpr int kProducts = Tile / 128, kPixels = 2 * kProducts;
  static constexpr int kChunks = (Columns + 31) / 32;
  using Sums = float[kProducts][Columns / 2];

  static IMR_DEVICE const Chunk* chunks(const uint16_t* values) {
    return reinterpret_cast<const Chunk*>(values);
  }

  // From a thread's first pixel to its p-th.
  static IMR_DEVICE int offset(int p) { return p / 2 * 64 + sum_row(0, p % 2); }

  static IMR_DEVICE float& sum(Sums& sums, int p, int i) {
    return sums[p / 2][sum_index(p % 2, i)];
  }

  IMR_DEVICE int64_t first_pixel(int piece) const {
    return layout_.margin + int64_t{piece / (conv_.filter.outputs / Columns)} * Tile;
  }

  IMR_DEVICE int first_channel(int piece) const {
    return piece % (conv_.filter.outputs / Columns) * Columns;
  }

  IMR_DEVICE void fill(const Chunk* pixels, const Chunk* weights, int taps) {
    const int pixel_bytes = Stage::kRead * 16, weight_bytes = taps * 4 * Columns * 16;
    Stage& stage = ring_.to_fill(turn_, 4 * pixel_bytes + weight_bytes);
    uint64_t* full = ring_.full + turn_.stage;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      copy_bulk(stage.pixels[i], pixels + i * layout_.plane, pixel_bytes, full);
    }
    copy_bulk(stage.weights, weights, weight_bytes, full);
    turn_.next();
  }

  // Starts the products of the next slice, and frees the stage of the one before.
  template <int Taps>
  IMR_DEVICE void multiply_slice(Sums& sums, int group, bool first) {
    const Stage& stage = ring_.to_read(turn_);
    const uint64_t a = describe(shared_address(stage.pixels[0] + group * Tile / 2), Stage::kRows);
    const uint64_t b = describe(shared_address(stage.weights), Columns);
    begin_products();
#pragma unroll
    for (int tap = 0; tap < Taps; ++tap) {
#pragma unroll
      for (int chunk = 0; chunk < 4; chunk += 2) {
#pragma unroll
        for (int m = 0; m < kProducts; ++m) {
          multiply<Bf16>(sums[m], a + chunk * Stage::kRows + 64 * m + tap,
                         b + (4 * tap + chunk) * Columns, !first || tap || chunk);
        }
      }
    }
    commit_products();
    wait_for_products<1>();
    if (!first) ring_.release(reading_);
    reading_ = turn_.stage;
    turn_.next();
  }

  IMR_DEVICE void multiply_piece(Sums& sums, int group, bool leads) {
    const int slices = 3 * conv_.filter.inputs / 32;
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice) {
      multiply_slice<3>(sums, group, slice == 0);
      if (leads && slice == kHeadStart && threadIdx.x % 128 == 0) arrive(&ring_.head_start);
    }
    if (conv_.patches) multiply_slice<1>(sums, group, false);
    wait_for_products<0>();
    ring_.release(reading_);
#pragma unroll
    for (int i = 0; i < kProducts * Columns / 2; ++i) hold(sums[i % kProducts][i / kProducts]);
  }

  IMR_DEVICE void load(Chunk (&to)[kPixels][kChunks], const Chunk* from) const {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
#pragma unroll
      for (int p = 0; p < kPixels; ++p) to[p][c] = from[4 * c * layout_.plane + offset(p)];
    }
  }

  template <class Function>
  static IMR_DEVICE void combine(Sums& sums, const Chunk (&other)[kPixels][kChunks], Function f) {
#pragma unroll
    for (int p = 0; p < kPixels; ++p) {
#pragma unroll
      for (int i = 0; i < Columns / 4; ++i) {
        sum(sums, p, i) = f(sum(sums, p, i), other[p][i / 8].template at<Bf16>(i % 8));
      }
    }
  }

  IMR_DEVICE void store(Sums& sums, const uint8_t (&inside)[kPixels], Chunk* to,
                        int channel) const {
    constexpr uint32_t kMinusInfinities = Bf16 ? 0xff80ff80 : 0xfc00fc00;
#pragma unroll
    for (int c = 0; c < kChunks; ++c, to += 4 * layout_.plane) {
      const uint32_t floor = channel + 32 * c >= conv_.relu_from ? 0 : kMinusInfinities;
#pragma unroll
      for (int p = 0; p < kPixels; ++p) {
        Chunk out;
#pragma unroll
        for (int j = 0; j < (Columns > 8 ? 4 : 1); ++j) {
          const int i = 8 * c + 2 * j;
          out.pairs[j] = round_pair<Bf16>(sum(sums, p, i), sum(sums, p, i + 1), floor);
        }
        if (!inside[p]) continue;
        if constexpr (Columns > 8) {
          to[offset(p)] = out;
        } else {  // four threads share the one chunk
          to[offset(p)].pairs[threadIdx.x % 4] = out.pairs[0];
        }
      }
    }
  }

  const Layout& layout_;
  const Conv& conv_;
  Shared& ring_;
  typename Shared::Turn turn_;
  int reading_ = 0;  // the stage whose products may still run
};

template <bool Bf16, int Tile, int Columns>
IMR_SOLE_KERNEL(kConvThreads)
conv_kernel(const ConvJob job) {
  using Worker = ConvBlock<Bf16, Tile, Columns>;
  IMR_DYNAMIC_SHARED(typename Worker::Shared, ring);
  if (threadIdx.x == 0) ring.init();
  __syncthreads();
  follow_previous_kernel();

  Worker worker(job, ring);
  const int group = warpgroup() - 1;
  if (group < 0) {
    lower_registers<kFeedRegisters>();
    if (threadIdx.x > 0) return;
    for (int piece = blockIdx.x; piece < job.pieces; piece += gridDim.x) worker.feed(piece);
  } else {
    raise_registers<kSumRegisters>();
    if (group == 1) wait(&ring.head_start, 0);
    for (int piece = blockIdx.x; piece < job.pieces; piece += gridDim.x) {
      worker.compute(piece, group);
    }
  }
}

}  // namespace imr::cuda::hopper
