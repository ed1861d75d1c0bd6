// What the kernels of both devices share. All tensors are contiguous.
#pragma once

#include <cstdint>

namespace imr {

// One bit per fact about an example at one depth. Mirrors imr_fast/kernels/flags.py.
enum Flag : int32_t {
  kMeanWrong = 1,
  kLastWrong = 2,
  kMeanChanged = 4,
  kLastChanged = 8,
  kNonFinite = 16,
};

// The recall convolution, two residual blocks, and the head's three convolutions.
constexpr int kBlockConvs = 5;
constexpr int kDtConvs = 8;

struct Images {
  int64_t count, height, width;
};

// Where a Deep Thinking run leaves its readouts.
struct DtReadout {
  float* total;           // (images, 2, pixels) running sum of logits; null skips the head
  float* last;            // (images, 2, pixels)
  const uint8_t* open;    // (images, pixels); 0 on a wall
  const uint8_t* target;  // (images, pixels)
  int32_t* flags;         // (steps, images), zeroed; null skips the scoring
};

// Adds one pixel's logits to its sums, and returns its flags: none, if nothing is scored. With
// `anew` the sums forget all earlier logits.
#ifdef __CUDACC__
__device__
#endif
    static inline int32_t record_pixel(const DtReadout& out, int64_t image, int64_t pixels,
                                       int64_t pixel, float off, float on, bool anew = false) {
  float* total = out.total + image * 2 * pixels + pixel;
  float* last = out.last + image * 2 * pixels + pixel;
  const bool mean_before = total[pixels] > total[0], last_before = last[pixels] > last[0];
  last[0] = off;
  last[pixels] = on;
  if (anew) total[0] = total[pixels] = 0;
  const float total_off = total[0] += off, total_on = total[pixels] += on;
  if (!out.flags) return 0;
  const bool open = out.open[image * pixels + pixel], target = out.target[image * pixels + pixel];
  const bool mean = open & (total_on > total_off), now = open & (on > off);
  const bool finite = total_off * 0 + total_on * 0 == 0;
  return kMeanWrong * (mean != target) | kLastWrong * (now != target) |
         kMeanChanged * (mean != (open & mean_before)) |
         kLastChanged * (now != (open & last_before)) | kNonFinite * !finite;
}

}  // namespace imr
