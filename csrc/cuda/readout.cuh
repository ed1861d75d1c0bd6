// The head's last convolution (8 channels to 2) in fp32, with the running sum and the scoring.
#pragma once

#include "conv.cuh"

namespace imr::cuda {

struct Readout {
  Images images;
  const uint16_t* filter;  // packed, with kChannelMultiple inputs
  const uint16_t* in;
  DtReadout out;  // its flags are this step's row
};

struct ReadoutWeights {
  float taps[2][9][8];
};

// One thread for each pixel.
template <bool Bf16>
IMR_KERNEL(kThreads)
readout_kernel(const Readout job) {
  IMR_SHARED(ReadoutWeights, weights);
  for (int i = threadIdx.x; i < 2 * 9 * 8; i += kThreads) {
    weights.taps[i / 72][i / 8 % 9][i % 8] =
        widen<Bf16>(job.filter[i / 8 * kChannelMultiple + i % 8]);
  }
  __syncthreads();

  const int height = job.images.height, width = job.images.width;
  const int64_t each = int64_t{height} * width,
                pixel = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (pixel >= job.images.count * each) return;
  const int64_t image = pixel / each;
  const int within = pixel % each, y = within / width, x = within % width;

  float off = 0, on = 0;
#pragma unroll
  for (int tap = 0; tap < 9; ++tap) {
    const int dy = tap / 3 - 1, dx = tap % 3 - 1;
    if (y + dy < 0 || y + dy >= height || x + dx < 0 || x + dx >= width) continue;
    const Chunk in =
        *reinterpret_cast<const Chunk*>(job.in + (pixel + dy * width + dx) * kChannelMultiple);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      off += in.at<Bf16>(i) * weights.taps[0][tap][i];
      on += in.at<Bf16>(i) * weights.taps[1][tap][i];
    }
  }
  if (const int32_t flags = record_pixel(job.out, image, each, within, off, on)) {
    atomicOr(job.out.flags + image, flags);
  }
}

}  // namespace imr::cuda
