// A ring of stages in shared memory, which one thread fills and two warpgroups read.
#pragma once

#include <cstdint>

namespace imr::cuda::hopper {

// A block waits only for itself, so an honest wait takes microseconds. A pause, for another
// process or a debugger, counts as one look however long it was.
constexpr uint64_t kPatienceNs = 10'000'000'000;
constexpr uint32_t kLongestLookNs = 10'000'000;

// Waits until the phase of this parity is over, or else ends the kernel with an error.
IMR_DEVICE void wait(uint64_t* barrier, int parity) {
  if (try_wait(barrier, parity)) return;
  uint64_t waited = 0;
  for (uint32_t before = nanoseconds(); !try_wait(barrier, parity);) {
    const uint32_t now = nanoseconds(), look = now - before;
    waited += look < kLongestLookNs ? look : kLongestLookNs;
    if (waited > kPatienceNs) trap();
    before = now;
  }
}

constexpr int kSharedBytes = 227 * 1024, kReadingWarps = 8;

template <class Stage>
struct Ring {
  static constexpr int kFitting = (kSharedBytes - 256) / sizeof(Stage);
  static constexpr int kStages = kFitting < 8 ? kFitting : 8;

  // Each side counts its own way round.
  struct Turn {
    int stage = 0, parity = 0;

    IMR_DEVICE void next() {
      if (++stage == kStages) stage = 0, parity ^= 1;
    }
  };

  Stage stages[kStages];
  uint64_t full[kStages], empty[kStages];
  uint64_t head_start;  // over once the first warpgroup is under way

  // By one thread, before the block synchronises.
  IMR_DEVICE void init() {
    for (int stage = 0; stage < kStages; ++stage) {
      init_barrier(full + stage, 1);
      init_barrier(empty + stage, kReadingWarps);
    }
    init_barrier(&head_start, 1);
    publish_barriers();
  }

  // A stage that is full once `bytes` were copied to it. On a new barrier parity 1 counts as over.
  IMR_DEVICE Stage& to_fill(Turn turn, int bytes) {
    wait(empty + turn.stage, turn.parity ^ 1);
    arrive_expecting(full + turn.stage, bytes);
    return stages[turn.stage];
  }

  IMR_DEVICE const Stage& to_read(Turn turn) {
    wait(full + turn.stage, turn.parity);
    return stages[turn.stage];
  }

  // By every reading warp, once its products of that stage are done.
  IMR_DEVICE void release(int stage) {
    if (threadIdx.x % 32 == 0) arrive(empty + stage);
  }
};

}  // namespace imr::cuda::hopper
