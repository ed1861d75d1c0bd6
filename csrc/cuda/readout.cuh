// The head's last convolution (8 channels to 2) in fp32, with the running sum and the scoring.
#pragma once

#include "conv.cuh"
#include "tally.cuh"

namespace imr::cuda {

struct Readout {
  Images images;
  const uint16_t* filter;  // packed, with kChannelMultiple inputs
  const uint16_t* in;
  DtReadout out;
  int64_t step;
  int blocks_each;  // a block stays within one image, so it reports once
};

struct ReadoutShared {
  float taps[2][9][8];
  Tallies<kThreads> tallies;
};

template <bool Bf16>
IMR_DEVICE Tally read_pixel(const Readout& job, const ReadoutShared& shared, int image,
                            int within) {
  const int height = job.images.height, width = job.images.width;
  const int y = within / width, x = within % width;
  const int64_t each = int64_t{height} * width, pixel = image * each + within;
  float off = 0, on = 0;
#pragma unroll
  for (int tap = 0; tap < 9; ++tap) {
    const int dy = tap / 3 - 1, dx = tap % 3 - 1;
    if (y + dy < 0 || y + dy >= height || x + dx < 0 || x + dx >= width) continue;
    const Chunk in =
        *reinterpret_cast<const Chunk*>(job.in + (pixel + dy * width + dx) * kChannelMultiple);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      off += in.at<Bf16>(i) * shared.taps[0][tap][i];
      on += in.at<Bf16>(i) * shared.taps[1][tap][i];
    }
  }
  return record_pixel(job.out, {job.step, image, image, each, within}, off, on);
}

// One thread for each pixel.
template <bool Bf16>
IMR_KERNEL(kThreads)
readout_kernel(const Readout job) {
  IMR_SHARED(ReadoutShared, shared);
  for (int i = threadIdx.x; i < 2 * 9 * 8; i += kThreads) {
    shared.taps[i / 72][i / 8 % 9][i % 8] =
        widen<Bf16>(job.filter[i / 8 * kChannelMultiple + i % 8]);
  }
  __syncthreads();

  const int image = blockIdx.x / job.blocks_each;
  const int within = blockIdx.x % job.blocks_each * kThreads + threadIdx.x;
  Tally tally{};
  if (within < job.images.height * job.images.width) {
    tally = read_pixel<Bf16>(job, shared, image, within);
  }
  if (job.out.target) shared.tallies.report(job.out, job.step * job.images.count + image, tally);
}

}  // namespace imr::cuda
