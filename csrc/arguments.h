// What the kernels of both devices share. All tensors are contiguous.
#pragma once

#include <math.h>

#include <cstdint>

#ifdef __CUDACC__
#define IMR_ON_BOTH __device__ __forceinline__
#else
// Each instruction set gets its own copy.
#define IMR_ON_BOTH inline __attribute__((always_inline))
#endif

namespace imr {

// One bit per fact about an example at one depth. Mirrors imr_fast/core/loop.py.
enum Flag : int32_t {
  kMeanWrong = 1,
  kLastWrong = 2,
  kMeanChanged = 4,
  kLastChanged = 8,
  kNonFinite = 16,
};

constexpr int kBlockConvs = 5;  // the recall convolution and two residual blocks
constexpr int kHeadConvs = 3;

struct Images {
  int64_t count, height, width;
};

// Where a Deep Thinking run leaves its readouts. A row is an image, under one head.
struct DtReadout {
  float* total;           // (rows, 2, pixels) running sum of logits; null skips Hopper's heads
  float* last;            // (rows, 2, pixels)
  const uint8_t* open;    // (images, pixels); 0 on a wall
  const uint8_t* target;  // (images, pixels); null skips the scoring, and all below
  const int64_t* terms;   // (rows) in the sum so far; negative while the burn-in lasts
  // All zeroed. The last axis is the mean readout, then the last.
  int32_t* flags;  // (steps, rows)
  int32_t* wrong;  // (steps, rows, 2) wrong pixels
  double* loss;    // (steps, rows, 2) cross-entropy, summed over the open pixels
};

template <class Filter>
struct DtHead {
  Filter filters[kHeadConvs];
  DtReadout readout;
};

struct Tally {
  int32_t flags, wrong[2];
  float loss[2];

  IMR_ON_BOTH void add(const Tally& other) {
    flags |= other.flags;
    for (int i = 0; i < 2; ++i) wrong[i] += other.wrong[i], loss[i] += other.loss[i];
  }
};

struct Pixel {
  int64_t step, row, image, each, index;  // `each` is the number of pixels in an image
};

// Of two classes, where the right one's logit leads by `lead`.
static IMR_ON_BOTH float cross_entropy(float lead) {
  const float odds = expf(-fabsf(lead));
  return (lead > 0 ? 0 : -lead) + (odds < 1e-3f ? odds - 0.5f * odds * odds : log1pf(odds));
}

// Adds one pixel's logits to its sums, and scores both readouts. While the burn-in lasts the sum
// starts anew at every step, so the mean is the last readout.
static IMR_ON_BOTH Tally record_pixel(const DtReadout& out, Pixel at, float off, float on) {
  float* total = out.total + at.row * 2 * at.each + at.index;
  float* last = out.last + at.row * 2 * at.each + at.index;
  const bool mean_before = total[at.each] > total[0], last_before = last[at.each] > last[0];
  const int64_t earlier = out.target ? out.terms[at.row] + at.step : 1;
  last[0] = off;
  last[at.each] = on;
  if (earlier <= 0) total[0] = total[at.each] = 0;
  const float total_off = total[0] += off, total_on = total[at.each] += on;
  if (!out.target) return {};

  const int64_t within = at.image * at.each + at.index;
  const bool open = out.open[within], target = out.target[within];
  const bool mean = open & (total_on > total_off), now = open & (on > off);
  const bool finite = total_off * 0 + total_on * 0 == 0;
  const int32_t flags = kMeanWrong * (mean != target) | kLastWrong * (now != target) |
                        kMeanChanged * (mean != (open & mean_before)) |
                        kLastChanged * (now != (open & last_before)) | kNonFinite * !finite;
  Tally tally{flags, {mean != target, now != target}, {}};
  if (open) {
    const float sign = target ? 1 : -1, terms = earlier > 0 ? earlier + 1 : 1;
    tally.loss[0] = cross_entropy(sign * (total_on - total_off) / terms);
    tally.loss[1] = cross_entropy(sign * (on - off));
  }
  return tally;
}

}  // namespace imr
