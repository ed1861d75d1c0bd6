// Every head's last convolution (8 channels to 2) in fp32, with the running sum and the scoring.
#pragma once

#include "../tally.cuh"
#include "api.h"
#include "operands.cuh"

namespace imr::cuda::hopper {

constexpr int kScoreThreads = 256;

struct ScoreJob {
  Layout layout;
  const uint16_t* in;  // a plane for each head
  Scoring scoring;
  int64_t step;
  int blocks_each;  // a block stays within one head and image, so it reports once
};

struct alignas(16) ScoreShared {
  float taps[2][9][8];
  Tallies<kScoreThreads> tallies;
};

template <bool Bf16>
IMR_DEVICE Tally score_pixel(const ScoreJob& job, const ScoreShared& shared, int head, int image,
                             int pixel) {
  const Layout& layout = job.layout;
  const int64_t images = layout.images.count, pixels = layout.images.height * layout.images.width;
  const int width = layout.images.width, pitch = width + 1;
  const Chunk* centre = reinterpret_cast<const Chunk*>(job.in) + head * layout.plane +
                        layout.margin + image * (layout.images.height + 1) * pitch + pixel +
                        pixel / width;
  float off = 0, on = 0;
#pragma unroll
  for (int tap = 0; tap < 9; ++tap) {
    const Chunk in = centre[(tap / 3 - 1) * pitch + tap % 3 - 1];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      off += in.at<Bf16>(i) * shared.taps[0][tap][i];
      on += in.at<Bf16>(i) * shared.taps[1][tap][i];
    }
  }
  const Pixel at{job.step, head * images + image, image, pixels, pixel};
  return record_pixel(job.scoring.readout, at, off, on);
}

// One thread for each head and pixel.
template <bool Bf16>
IMR_KERNEL(kScoreThreads)
score_kernel(const ScoreJob job) {
  IMR_SHARED(ScoreShared, shared);
  follow_previous_kernel();
  const Scoring& scoring = job.scoring;
  const int images = job.layout.images.count, thread = threadIdx.x;
  const int row = blockIdx.x / job.blocks_each, head = row / images;
  if (thread < 2 * 9 * 8) {
    shared.taps[thread / 72][thread / 8 % 9][thread % 8] = scoring.filters[head * 144 + thread];
  }
  __syncthreads();

  const int pixel = blockIdx.x % job.blocks_each * kScoreThreads + thread;
  Tally tally{};
  if (pixel < job.layout.images.height * job.layout.images.width) {
    tally = score_pixel<Bf16>(job, shared, head, row % images, pixel);
  }
  if (!scoring.readout.target) return;
  shared.tallies.report(scoring.readout, job.step * scoring.heads * images + row, tally);
}

}  // namespace imr::cuda::hopper
