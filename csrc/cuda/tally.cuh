// Adding up the scores of a block's pixels, which all lie in one row of the readout.
#pragma once

#include "../arguments.h"

namespace imr::cuda {

template <int Threads>
struct Tallies {
  Tally pixels[Threads], parts[16];

  // By every thread. `at` counts the steps and rows before this one.
  IMR_DEVICE void report(const DtReadout& out, int64_t at, Tally mine) {
    const int thread = threadIdx.x;
    pixels[thread] = mine;
    __syncthreads();
    if (thread < 16) parts[thread] = sum<Threads / 16>(pixels + thread, 16);
    __syncthreads();
    if (thread > 0) return;
    const Tally all = sum<16>(parts, 1);
    if (all.flags) atomicOr(out.flags + at, all.flags);
    for (int i = 0; i < 2; ++i) {
      atomicAdd(out.wrong + 2 * at + i, all.wrong[i]);
      atomicAdd(out.loss + 2 * at + i, double{all.loss[i]});
    }
  }

  template <int Count>
  static IMR_DEVICE Tally sum(const Tally* tallies, int stride) {
    Tally found{};
#pragma unroll
    for (int i = 0; i < Count; ++i) found.add(tallies[i * stride]);
    return found;
  }
};

}  // namespace imr::cuda
