// csrc/cuda/device.cuh for a CPU: a thread for each CUDA thread, one block at a time.
//
// Shared memory starts as NaN. An asynchronous copy poisons its target at once and lands only when
// it is waited for, so reading too early shows as NaN and refilling too early as a data race.
#pragma once

#include <math.h>
#include <pthread.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#define IMR_DEVICE inline
#define IMR_KERNEL(threads) void
#define IMR_SHARED(type, name) type& name = *static_cast<type*>(block->shared(sizeof(type)))

struct Barrier {
  pthread_barrier_t barrier;
  explicit Barrier(int threads = 32) { pthread_barrier_init(&barrier, nullptr, threads); }
  ~Barrier() { pthread_barrier_destroy(&barrier); }
  void wait() { pthread_barrier_wait(&barrier); }
};

struct Lane {
  const void* row;
  uint32_t a[4], b[2];
};

struct Block {
  explicit Block(int threads) : everyone(threads) {}

  void* shared(size_t bytes) {
    std::call_once(allocated, [&] { memory.assign(bytes, 0xff); });
    return memory.data();
  }

  Barrier everyone, warps[32];
  Lane lanes[2][1024];  // used by turns, so that one barrier serves each exchange
  std::once_flag allocated;
  std::vector<unsigned char> memory;
};

struct Copy {
  void* to;
  const void* from;
};

struct Index {
  unsigned x;
};

inline thread_local Index threadIdx, blockIdx, gridDim;
inline thread_local Block* block;
inline thread_local int turn;
inline thread_local std::deque<std::vector<Copy>> copies;

inline void __syncthreads() { block->everyone.wait(); }
inline void atomicOr(int32_t* to, int32_t bits) { __atomic_fetch_or(to, bits, __ATOMIC_RELAXED); }
inline void atomicAdd(int32_t* to, int32_t value) {
  __atomic_fetch_add(to, value, __ATOMIC_RELAXED);
}
inline void atomicAdd(double* to, double value) {
  double seen = 0, sum = value;
  while (!__atomic_compare_exchange(to, &seen, &sum, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    sum = seen + value;
  }
}

inline void use_device(int) {}
template <class Argument>
void check_loadable(void (*)(Argument)) {}

template <class Argument>
void launch(void (*kernel)(Argument), int64_t blocks, int threads, uintptr_t,
            const Argument& argument) {
  std::deque<Block> grid;
  for (int64_t index = 0; index < blocks; ++index) grid.emplace_back(threads);
  std::vector<std::thread> pool;
  for (int thread = 0; thread < threads; ++thread) {
    // Nothing orders the blocks, so the sanitizer sees races between them too.
    pool.emplace_back([&, thread] {
      gridDim.x = blocks;
      for (int64_t index = 0; index < blocks; ++index) {
        threadIdx.x = thread, blockIdx.x = index, block = &grid[index], turn = 0;
        copies.assign(1, {});
        kernel(argument);
      }
    });
  }
  for (std::thread& thread : pool) thread.join();
}

inline void check_aligned(const void* pointer) {
  if (reinterpret_cast<uintptr_t>(pointer) % 16) abort();
}

inline void copy_async(void* to, const void* from, bool valid) {
  check_aligned(to), check_aligned(from);
  memset(to, 0xff, 16);
  copies.back().push_back({to, valid ? from : nullptr});
}

inline void commit_copies() { copies.emplace_back(); }

template <int Pending>
void wait_for_copies() {
  for (; copies.size() > Pending + 1; copies.pop_front()) {
    for (Copy copy : copies.front())
      copy.from ? memcpy(copy.to, copy.from, 16) : memset(copy.to, 0, 16);
  }
}

// Publishes this lane's operands, and returns those of its whole warp.
inline const Lane* exchange(const Lane& mine) {
  Lane* lanes = block->lanes[turn ^= 1];
  lanes[threadIdx.x] = mine;
  block->warps[threadIdx.x / 32].wait();
  return lanes + threadIdx.x / 32 * 32;
}

inline void load_matrices(uint32_t (&to)[4], const void* row) {
  check_aligned(row);
  const Lane* lanes = exchange({row});
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i)
    to[i] = static_cast<const uint32_t*>(lanes[8 * i + lane / 4].row)[lane % 4];
}

template <bool Bf16>
float widen(uint16_t bits) {
  if (Bf16) return __builtin_bit_cast(float, uint32_t{bits} << 16);
  return __builtin_bit_cast(_Float16, bits);
}

template <bool Bf16>
uint16_t narrow(float value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, value);
  if (Bf16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_bit_cast(uint16_t, static_cast<_Float16>(value));
}

// The strides are those of CuTe's layouts for SM80_16x8x16, from (thread, value) to an index in
// column-major A (16 x 16), B (8 x 16, as n by k) and C (16 x 8).
template <bool Bf16>
void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const Lane* lanes = exchange({nullptr, {a[0], a[1], a[2], a[3]}, {b0, b1}});
  const auto value = [](const uint32_t* words, int v) {
    return widen<Bf16>(words[v / 2] >> (v % 2 * 16));
  };
  const int lane = threadIdx.x % 32;
  for (int v = 0; v < 4; ++v) {
    const int c =
        lane % 4 * 32 + lane / 4 + v % 2 * 16 + v / 2 * 8;  // ((4,8),(2,2)):((32,1),(16,8))
    for (int k = 0; k < 16; ++k) {
      const int i = c % 16 + 16 * k;  // ((4,8),(2,2,2)):((32,1),(16,8,128))
      const int j = c / 16 + 8 * k;   // ((4,8),(2,2)):((16,1),(8,64))
      sums[v] += value(lanes[i / 32 % 4 + i % 8 * 4].a, i / 16 % 2 + i / 8 % 2 * 2 + i / 128 * 4) *
                 value(lanes[j / 16 % 4 + j % 8 * 4].b, j / 8 % 2 + j / 64 * 2);
    }
  }
}
