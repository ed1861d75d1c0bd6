// Deep Thinking on sm_90a. Nothing here allocates or synchronises, so a graph can capture it.
#pragma once

#include <cstdint>

#include "../api.h"

namespace imr::cuda::hopper {

// Activations are 16-bit [channels / 8][plane][8]. A plane holds a margin, then every image with
// one more pixel after each row and one more row after it, then a margin past the last tile. All
// but the images' own pixels are zero, and are never written. So a tap is a shift along the plane.
struct Layout {
  Images images;
  int64_t margin, plane;  // in pixels; the margin is longer than a row with its gutter
  const uint8_t* inside;  // (plane): 1 on the images' own pixels
  int tile;               // the pixels that a block takes at a time: 128 or 256
};

// For each block of `columns` outputs: [row of taps][inputs / 32][tap][4][columns][8], and then,
// for a convolution with patches, [4][columns][8].
struct Filter {
  const uint16_t* packed;
  int inputs, outputs, columns;
};

// out = conv(in) + the patches' product + add, zeroed where gate <= 0, with a ReLU on the channels
// from `relu_from` on. A value that overflows becomes NaN. `out` may be `add`, but not `in`.
struct Conv {
  Filter filter;
  const uint16_t* in;
  uint16_t* out;
  int relu_from;
  const uint16_t* patches = nullptr;  // 32 channels: the 27 values of the input around each pixel
  const uint16_t* add = nullptr;      // this and the gate need 32, 64 or 128 columns
  const uint16_t* gate = nullptr;
};

constexpr int kHeadChannels = 32;  // after a head's first convolution

// The heads' last convolutions, and what is kept of their logits.
struct Scoring {
  int heads;
  const float* filters;  // (heads, 2, 3, 3, 8)
  DtReadout readout;     // its rows are (heads, images)
};

struct DtRun {
  Filter residual[4];
  Filter recall;            // outputs past the width are the first head's first convolution
  Filter firsts;            // the first convolutions of all other heads; it may have no outputs
  const uint16_t* seconds;  // a packed filter for each head, from 32 channels to 8
  const uint16_t* patches;
  uint16_t* state;
  uint16_t* recalled;  // the state's recall convolution, before and after; then 32 for each head
  uint16_t* scratch;   // the width, or 8 channels for each head if that is more
  Scoring scoring;
  int64_t steps;
};

// Each throws std::runtime_error if it cannot launch.
void check_device(int device);
void conv(const Layout& layout, const Conv& conv, Place place);
void run_dt(const Layout& layout, const DtRun& run, Place place);

}  // namespace imr::cuda::hopper
