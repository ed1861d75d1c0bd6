// What Python hands to the kernels of either device. All tensors are contiguous.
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

}  // namespace imr
