// The CUDA kernels. They allocate nothing and never synchronise, so a graph can capture them.
#pragma once

#include <cstdint>

#include "../arguments.h"

namespace imr::cuda {

// Activations are channels-last and 16-bit, with the channels padded by zeros to a multiple of
// this.
constexpr int kChannelMultiple = 32;

struct Place {
  int device;
  uintptr_t stream;
  bool bfloat16;  // or else float16
};

struct Filter {
  const uint16_t* packed;  // (outputs, 3, 3, inputs)
  int inputs, outputs;
};

// out = conv(in) + add, then ReLU if asked. A value that overflows becomes NaN.
struct Conv {
  Images images;
  Filter filter;
  const uint16_t* in;
  uint16_t* out;
  const uint16_t* add;  // null, or any buffer but `in`
  bool relu;
};

struct DtRun {
  Images images;
  Filter filters[kBlockConvs];
  uint16_t* state;
  const uint16_t* recall;  // the input's share of the recall convolution
  uint16_t* scratch;       // twice the size of the state
  const DtHead<Filter>* heads;
  int64_t head_count, steps;
};

// Each throws std::runtime_error, with CUDA's own words, if it cannot launch.
void check_device(int device);
void conv(const Conv& conv, Place place);
void run_dt(const DtRun& run, Place place);

}  // namespace imr::cuda
