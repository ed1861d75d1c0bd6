// csrc/cuda/hopper/device.cuh for a CPU. All that is asynchronous happens as late as it may.
//
// A bulk copy poisons its target at once, and lands only when its barrier is waited for. A product
// poisons its sums at once, and reads shared memory only when it is waited for. So a missing wait
// shows as NaN, and a stage that is refilled too early as a data race.
#pragma once

#include <functional>

#include "emulator.h"

#define IMR_SOLE_KERNEL(threads) void
#define IMR_DYNAMIC_SHARED(type, name) type& name = *static_cast<type*>(dynamic_shared())

// So few that a block takes several tiles even of a small batch.
inline int multiprocessors(int) { return 2; }

template <class Argument>
bool starts_with_registers(void (*)(Argument), int) {
  return true;
}

void run_grid(const std::function<void()>& kernel, int64_t blocks, int threads, int shared_bytes);

template <class Argument>
void launch_early(void (*kernel)(Argument), int64_t blocks, int threads, int shared_bytes,
                  uintptr_t, const Argument& argument) {
  run_grid([&] { kernel(argument); }, blocks, threads, shared_bytes);
}

void* dynamic_shared();
uint32_t shared_address(const void* pointer);
void follow_previous_kernel();
uint32_t nanoseconds();
[[noreturn]] void trap();

inline int warpgroup() { return threadIdx.x / 128; }
template <int Count>
void lower_registers() {}
template <int Count>
void raise_registers() {}

void init_barrier(uint64_t* barrier, int arrivals);
void publish_barriers();
void arrive_expecting(uint64_t* barrier, int bytes);
inline void arrive(uint64_t* barrier) { arrive_expecting(barrier, 0); }
bool try_wait(uint64_t* barrier, int parity);
void copy_bulk(void* to, const void* from, int bytes, uint64_t* barrier);

void begin_products();
void start_product(float* sums, int count, uint64_t a, uint64_t b, bool accumulate, bool bfloat16);
void commit_products();
void finish_products(size_t pending);
inline void hold(float&) {}

template <bool Bf16, int Count>
void multiply(float (&sums)[Count], uint64_t a, uint64_t b, bool accumulate) {
  start_product(sums, Count, a, b, accumulate, Bf16);
}

template <int Pending>
void wait_for_products() {
  finish_products(Pending);
}

uint16_t round_one(float value, uint16_t floor, bool bfloat16);

template <bool Bf16>
uint32_t round_pair(float low, float high, uint32_t floor) {
  return round_one(low, floor, Bf16) | uint32_t{round_one(high, floor >> 16, Bf16)} << 16;
}
