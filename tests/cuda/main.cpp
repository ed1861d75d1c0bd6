// Runs one call of csrc/cuda on the emulator.
#include "emulator.h"
#include "words.h"
// The kernels themselves, after the names that they need.
#include "cuda/deep_thinking.cu"

using namespace imr;

cuda::Filter filter() { return {Tensor{}, number(), number()}; }

int main(int, char** words) {
  next_word = words + 2;
  if (!strcmp(words[1], "conv")) {
    const cuda::Conv conv{images(), filter(), Tensor{}, Tensor{}, Tensor{}, number() != 0};
    cuda::conv(conv, place());
  } else {
    const cuda::DtRun run{
        images(), {filter(), filter(), filter(), filter(), filter(), filter(), filter(), filter()},
        Tensor{}, Tensor{},
        Tensor{}, readout(),
        number()};
    cuda::run_dt(run, place());
  }
  write_tensors();
}
