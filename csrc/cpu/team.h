// Threads, their shares of the work, and their scratch memory.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif

#include "simd.h"

namespace imr::cpu::IMR_ISA {

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// The threads that work on one piece of data: all of them, or one alone.
struct Team {
  int rank = 0, size = 1;

  // This thread's share of 0..count, cut at multiples of `grain`.
  Range share(int64_t count, int64_t grain = 1) const {
    const int64_t units = ceil_div(count, grain);
    return {least(count, units * rank / size * grain),
            least(count, units * (rank + 1) / size * grain)};
  }

  void wait() const {
    if (size > 1) {
#pragma omp barrier
    }
  }

  // One thread at a time, for a few additions to what they share.
  template <class Body>
  void in_turn(Body body) const {
    if (size == 1) return body();
#pragma omp critical(imr_in_turn)
    body();
  }
};

// Calls body(block) on near-equal blocks of `range`, of at most `limit`, a multiple of `grain`.
template <class Body>
void for_blocks(Range range, int64_t limit, int64_t grain, Body body) {
  if (range.size() <= 0) return;
  const int64_t step = round_up(ceil_div(range.size(), ceil_div(range.size(), limit)), grain);
  for (int64_t at = range.begin; at < range.end; at += step) {
    body(Range{at, least(range.end, at + step)});
  }
}

// Decaying states reach denormals, on which some processors are a hundred times slower.
class FlushDenormals {
#if defined(__x86_64__)
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t flags) { _mm_setcsr(static_cast<unsigned>(flags)); }
  static constexpr uint64_t kFlush = 0x8040;
#elif defined(__aarch64__)
  static uint64_t read() {
    uint64_t flags;
    asm volatile("mrs %0, fpcr" : "=r"(flags));
    return flags;
  }
  static void write(uint64_t flags) { asm volatile("msr fpcr, %0" : : "r"(flags)); }
  static constexpr uint64_t kFlush = 1 << 24;
#else
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
  static constexpr uint64_t kFlush = 0;
#endif
  const uint64_t saved_ = read();

 public:
  FlushDenormals() { write(saved_ | kFlush); }
  ~FlushDenormals() { write(saved_); }
};

// Runs body(team) on up to `threads` threads. The body must not throw.
template <class Body>
void parallel([[maybe_unused]] int threads, Body body) {
#pragma omp parallel num_threads(threads)
  {
    FlushDenormals flush;
#ifdef _OPENMP
    body(Team{omp_get_thread_num(), omp_get_num_threads()});
#else
    body(Team{});
#endif
  }
}

// `slots` uninitialised buffers, each starting on a cache line. Aligned by hand, since glibc does
// not reuse a freed block for an aligned request of the same size.
class Scratch {
  const int64_t stride_;
  float* const block_;

 public:
  Scratch(int64_t slots, int64_t floats)
      : stride_(round_up(floats, kCacheLine)), block_(new float[slots * stride_ + kCacheLine]) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { delete[] block_; }
  float* operator[](int64_t slot) const {
    return block_ + -reinterpret_cast<uintptr_t>(block_) % 64 / sizeof(float) + slot * stride_;
  }
};

}  // namespace imr::cpu::IMR_ISA
