// All that the kernels ask of sm_90a. tests/cuda/hopper_emulator.h has the same names for a CPU.
#pragma once

#include "../device.cuh"

#define IMR_SOLE_KERNEL(threads) __global__ void __launch_bounds__(threads, 1)
#define IMR_DYNAMIC_SHARED(type, name)                  \
  extern __shared__ __align__(128) char name##_bytes[]; \
  type& name = *reinterpret_cast<type*>(name##_bytes)

namespace imr::cuda::hopper {

inline int multiprocessors(int device) {
  int count;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

// A warpgroup that asks for more registers than its block was given would wait for ever.
template <class Argument>
bool starts_with_registers(void (*kernel)(Argument), int registers) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.numRegs >= registers;
}

// The kernel may start while the one before it ends, and must call follow_previous_kernel().
template <class Argument>
void launch_early(void (*kernel)(Argument), int64_t blocks, int threads, int shared_bytes,
                  uintptr_t stream, const Argument& argument) {
  if (shared_bytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  }
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = reinterpret_cast<cudaStream_t>(stream);
  config.attrs = &early;
  config.numAttrs = CUDART_VERSION >= 12030;  // older graphs cannot capture it
  check(cudaLaunchKernelEx(&config, kernel, argument));
}

// Comes before any use of global memory, and lets the next kernel start in its turn.
IMR_DEVICE void follow_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// The shuffle tells the compiler that a warp agrees, so descriptors stay in uniform registers.
IMR_DEVICE int warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

template <int Count>
IMR_DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
IMR_DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

IMR_DEVICE uint32_t nanoseconds() {
  uint32_t now;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now));
  return now;
}

IMR_DEVICE void trap() { asm volatile("trap;"); }

IMR_DEVICE void init_barrier(uint64_t* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(arrivals)
               : "memory");
}

// Shows new barriers to the copy unit.
IMR_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

IMR_DEVICE void arrive(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

// Arrives, and holds the phase open until copies have brought `bytes`.
IMR_DEVICE void arrive_expecting(uint64_t* barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

// Whether the phase of this parity is over. It may sleep for a short while first.
IMR_DEVICE bool try_wait(uint64_t* barrier, int parity) {
  uint32_t over;
  asm volatile(
      "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; "
      "selp.b32 %0, 1, 0, p; }"
      : "=r"(over)
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
  return over;
}

// Starts a copy to shared memory. Both addresses and the size are multiples of 16.
IMR_DEVICE void copy_bulk(void* to, const void* from, int bytes, uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(shared_address(barrier))
      : "memory");
}

IMR_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

IMR_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
IMR_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from reading a sum before the wait above.
IMR_DEVICE void hold(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

// An asm statement must name each of its registers.
#define IMR_NAMES_4 "%0, %1, %2, %3"
#define IMR_NAMES_16 IMR_NAMES_4 ", %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define IMR_NAMES_32 \
  IMR_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define IMR_NAMES_48 \
  IMR_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define IMR_NAMES_64 \
  IMR_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define IMR_NAMES_80 \
  IMR_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define IMR_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define IMR_SIXTEEN(i) IMR_FOUR(i), IMR_FOUR(i + 4), IMR_FOUR(i + 8), IMR_FOUR(i + 12)
#define IMR_SUMS_4 IMR_FOUR(0)
#define IMR_SUMS_16 IMR_SIXTEEN(0)
#define IMR_SUMS_32 IMR_SUMS_16, IMR_SIXTEEN(16)
#define IMR_SUMS_48 IMR_SUMS_32, IMR_SIXTEEN(32)
#define IMR_SUMS_64 IMR_SUMS_48, IMR_SIXTEEN(48)
#define IMR_SUMS_80 IMR_SUMS_64, IMR_SIXTEEN(64)

#define IMR_WGMMA(type, columns, count, descriptors, flag)                                \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag                                     \
               ", 0; wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type \
               " {" IMR_NAMES_##count "}, " descriptors ", p, 1, 1, 0, 0; }"              \
               : IMR_SUMS_##count                                                         \
               : "l"(a), "l"(b), "r"(int{accumulate}))

// Starts sums (+)= a (64 x 16) times b (columns x 16) transposed, across the warpgroup.
#define IMR_MULTIPLY(columns, count, descriptors, flag)                                     \
  template <bool Bf16>                                                                      \
  IMR_DEVICE void multiply(float (&sums)[count], uint64_t a, uint64_t b, bool accumulate) { \
    if constexpr (Bf16) {                                                                   \
      IMR_WGMMA("bf16", columns, count, descriptors, flag);                                 \
    } else {                                                                                \
      IMR_WGMMA("f16", columns, count, descriptors, flag);                                  \
    }                                                                                       \
  }

IMR_MULTIPLY(8, 4, "%4, %5", "%6")
IMR_MULTIPLY(32, 16, "%16, %17", "%18")
IMR_MULTIPLY(64, 32, "%32, %33", "%34")
IMR_MULTIPLY(96, 48, "%48, %49", "%50")
IMR_MULTIPLY(128, 64, "%64, %65", "%66")
IMR_MULTIPLY(160, 80, "%80, %81", "%82")

#define IMR_ROUND_PAIR(type)                                          \
  asm("{ .reg .b32 x; cvt.rn." type "x2.f32 x, %2, %1; max.NaN." type \
      "x2 x, x, %3; "                                                 \
      "fma.rn." type "x2 %0, x, %4, x; }"                             \
      : "=r"(pair)                                                    \
      : "f"(low), "f"(high), "r"(floor), "r"(0))

// Rounds two values, and raises them to the pair `floor`. Then x * 0 + x makes an infinity NaN.
template <bool Bf16>
IMR_DEVICE uint32_t round_pair(float low, float high, uint32_t floor) {
  uint32_t pair;
  if constexpr (Bf16) {
    IMR_ROUND_PAIR("bf16");
  } else {
    IMR_ROUND_PAIR("f16");
  }
  return pair;
}

}  // namespace imr::cuda::hopper
