// Every head's last convolution (8 channels to 2) in fp32, with the running sum and the scoring.
#pragma once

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

struct Tally {
  int32_t flags, wrong[2];
  float loss[2];

  IMR_DEVICE void add(const Tally& other) {
    flags |= other.flags;
    for (int i = 0; i < 2; ++i) wrong[i] += other.wrong[i], loss[i] += other.loss[i];
  }
};

struct alignas(16) ScoreShared {
  float taps[2][9][8];
  Tally pixels[kScoreThreads], parts[16];
};

// Of two classes, where the right one's logit leads by `lead`.
IMR_DEVICE float cross_entropy(float lead) { return fmaxf(-lead, 0) + log1pf(expf(-fabsf(lead))); }

template <bool Bf16>
IMR_DEVICE Tally score_pixel(const ScoreJob& job, const ScoreShared& shared, int head, int image,
                             int pixel) {
  const Layout& layout = job.layout;
  const Scoring& scoring = job.scoring;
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

  DtReadout out = scoring.readout;
  out.total += head * images * 2 * pixels;
  out.last += head * images * 2 * pixels;
  if (!scoring.terms) return {record_pixel(out, image, pixels, pixel, off, on), {}, {}};

  // While the burn-in lasts the sum starts anew at every step, so the mean is the last readout.
  const int64_t earlier = scoring.terms[head * images + image] + job.step;
  const int32_t flags = record_pixel(out, image, pixels, pixel, off, on, earlier <= 0);
  Tally tally{flags, {(flags & kMeanWrong) != 0, (flags & kLastWrong) != 0}, {}};
  if (out.open[image * pixels + pixel]) {
    const float* total = out.total + image * 2 * pixels + pixel;
    const float sign = out.target[image * pixels + pixel] ? 1 : -1;
    const float terms = earlier > 0 ? earlier + 1 : 1;
    tally.loss[0] = cross_entropy(sign * (total[pixels] - total[0]) / terms);
    tally.loss[1] = cross_entropy(sign * (on - off));
  }
  return tally;
}

IMR_DEVICE Tally add_sixteen(const Tally* tallies, int stride) {
  Tally sum{};
#pragma unroll
  for (int i = 0; i < 16; ++i) sum.add(tallies[i * stride]);
  return sum;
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
  if (!scoring.readout.flags) return;

  shared.pixels[thread] = tally;
  __syncthreads();
  if (thread < 16) shared.parts[thread] = add_sixteen(shared.pixels + thread, 16);
  __syncthreads();
  if (thread > 0) return;
  tally = add_sixteen(shared.parts, 1);
  const int64_t at = job.step * scoring.heads * images + row;
  if (tally.flags) atomicOr(scoring.readout.flags + at, tally.flags);
  if (!scoring.terms) return;
  for (int i = 0; i < 2; ++i) {
    atomicAdd(scoring.wrong + 2 * at + i, tally.wrong[i]);
    atomicAdd(scoring.loss + 2 * at + i, double{tally.loss[i]});
  }
}

}  // namespace imr::cuda::hopper
