// The CPU kernels. kernels.cpp is compiled once per instruction set, and fills one table each.
#pragma once

#include <cstdint>

#include "../arguments.h"

namespace imr::cpu {

// Activations are channels-last, with the channels padded by zeros to a multiple of this.
constexpr int64_t kChannelMultiple = 16;

struct Filter {
  const float* packed;  // 36 * inputs * outputs floats, from pack_filter
  int64_t inputs, outputs;
};

// out = conv(in) + add, then ReLU if asked.
struct Conv {
  Images images;
  Filter filter;
  const float* in;
  float* out;
  const float* add = nullptr;  // may be `out`
  bool relu = false;
};

struct WeightGradient {
  Images images;
  const float *in, *grad;
  int64_t inputs, outputs;
  float* out;  // (3, 3, inputs, outputs)
};

// StateDistances of imr_fast/core/loop.py.
struct Watch {
  float* before;  // null skips the watch
  const float* anchor;
  float* norms;
  const int64_t* row;
  const float* shares;         // null skips the two window means
  float *of_state, *of_other;  // EqR's high and low state, or DT's state and logits
  int64_t first;               // the run's first step, counted from `row`
};

struct DtRun {
  Images images;
  Filter filters[kBlockConvs];
  float* state;
  const float* recall;          // the input's share of the recall convolution
  const DtHead<Filter>* heads;  // all of one shape
  int64_t head_count, steps;
  Watch watch;  // of the first head
};

struct EqrShape {
  int64_t positions, width, layers;
  int64_t heads;  // 0 for the mixer
  int64_t position_inner, channel_inner;
};

constexpr int64_t kMostClasses = 64;

// ScoringBuffers of imr_fast/kernels/eqr/ops.py.
struct EqrScoring {
  const float* head;      // (classes, width)
  const int64_t* target;  // (examples, cells)
  int32_t* predictions;   // (examples, cells, 2)
  const int64_t* terms;   // (examples)
  int32_t *flags, *wrong;
  double* loss;
  int64_t classes, prefix;
  int64_t first;  // the row of the run's first step in the scores
};

struct EqrRun {
  EqrShape shape;
  const float* packed;
  const float* rotation;  // (2, positions, head size / 2): cosines and sines; or null
  const float* injected;  // (examples, positions, width), as are the next three
  float *high, *low;
  float* total;  // the running sum of the high state, or null
  const int64_t* seeds;
  int64_t examples, low_updates, steps, first_stream;
  int64_t high_layers;  // the last layers, if the high state has a network of its own; or 0
  float damping, eps, noise;
  const EqrScoring* scorings;  // they differ only in their head and their results
  int64_t head_count;
  Watch watch;
};

struct NoiseFill {
  float* out;  // (examples, rows, width)
  const int64_t* seeds;
  int64_t examples, rows, width, stream;
};

struct Distances {
  const float* now;  // (examples, size), as are the next two
  float* before;     // overwritten with `now`
  const float* anchor;
  float* norms;  // (rows, examples, 3), zeroed: of now, now - before and now - anchor
  const int64_t* row;
  int64_t examples, size;
};

struct Kernels {
  void (*pack_filter)(const float* weight, int64_t inputs, int64_t outputs, float* packed,
                      int threads);
  void (*conv)(const Conv& conv, int threads);
  void (*weight_gradient)(const WeightGradient& job, int threads);
  void (*run_dt)(const DtRun& run, int threads);
  int64_t (*eqr_floats)(const EqrShape& shape);
  // `weights` has four matrices for each layer: the mixing's two, then the swiglu's two.
  void (*pack_eqr)(const EqrShape& shape, const float* const* weights, float* packed, int threads);
  void (*run_eqr)(const EqrRun& run, int threads);
  void (*fill_normal)(const NoiseFill& fill, int threads);
  void (*measure_distances)(const Distances& job, int threads);
};

namespace portable {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

}  // namespace imr::cpu
