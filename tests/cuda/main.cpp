// Runs one call of csrc/cuda on the emulator.
#include "emulator.h"
#include "words.h"
// The kernels themselves, after the names that they need.
#include "cuda/deep_thinking.cu"

using namespace imr;

cuda::Filter filter() { return {Tensor{}, number(), number()}; }

constexpr int kPlaceWords = 3;

int main(int count, char** words) {
  next_word = words + 2;
  if (!strcmp(words[1], "conv")) {
    const cuda::Conv conv{images(), filter(), Tensor{}, Tensor{}, Tensor{}, number() != 0};
    cuda::conv(conv, place());
  } else {
    cuda::DtRun run{images(), {filter(), filter(), filter(), filter(), filter()},
                    Tensor{}, Tensor{},
                    Tensor{}, nullptr,
                    0,        number()};
    std::vector<DtHead<cuda::Filter>> heads;
    while (words + count - next_word > kPlaceWords) {
      heads.push_back({{filter(), filter(), filter()}, readout()});
    }
    run.heads = heads.data(), run.head_count = heads.size();
    cuda::run_dt(run, place());
  }
  write_tensors();
}
