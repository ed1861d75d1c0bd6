// Runs one call of csrc/cuda/hopper on the emulator.
#include "hopper_emulator.h"
#include "words.h"
// The kernels themselves, after the names that they need.
#include "cuda/hopper/deep_thinking.cu"

namespace hopper = imr::cuda::hopper;

hopper::Filter filter() { return {Tensor{}, number(), number(), number()}; }

hopper::Scoring scoring() { return {number(), Tensor{}, readout()}; }

int main(int, char** words) {
  next_word = words + 2;
  const hopper::Layout layout{images(), number(), number(), Tensor{}, number()};
  if (!strcmp(words[1], "conv")) {
    const hopper::Conv conv{filter(), Tensor{}, Tensor{}, number(), Tensor{}, Tensor{}, Tensor{}};
    hopper::conv(layout, conv, place());
  } else {
    const hopper::DtRun run{{filter(), filter(), filter(), filter()},
                            filter(),
                            filter(),
                            Tensor{},
                            Tensor{},
                            Tensor{},
                            Tensor{},
                            Tensor{},
                            scoring(),
                            number()};
    hopper::run_dt(layout, run, place());
  }
  write_tensors();
}
