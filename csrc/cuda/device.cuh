// All that the kernels ask of CUDA. tests/cuda/emulator.h has the same names for a CPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#define IMR_DEVICE __device__ __forceinline__
#define IMR_KERNEL(threads) __global__ void __launch_bounds__(threads)
#define IMR_SHARED(type, name) __shared__ type name

namespace imr::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  if (status == cudaErrorInsufficientDriver) {
    throw std::runtime_error("the NVIDIA driver is missing, or too old for the CUDA " +
                             std::to_string(CUDART_VERSION / 1000) + " runtime of this build");
  }
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

inline void use_device(int device) { check(cudaSetDevice(device)); }

// Throws unless this build holds code that the current device can run.
template <class Argument>
void check_loadable(void (*kernel)(Argument)) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
}

template <class Argument>
void launch(void (*kernel)(Argument), int64_t blocks, int threads, uintptr_t stream,
            const Argument& argument) {
  kernel<<<blocks, threads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(argument);
  check(cudaGetLastError());
}

IMR_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts copying 16 bytes to shared memory, or zeros unless `valid`.
IMR_DEVICE void copy_async(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

IMR_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
IMR_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Loads four 8 x 8 matrices. Lane i names row i % 8 of matrix i / 8.
IMR_DEVICE void load_matrices(uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

#define IMR_MMA(type)                                                                 \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// sums += a (16 x 16) times b (16 x 8), across the warp.
template <bool Bf16>
IMR_DEVICE void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (Bf16) {
    IMR_MMA("bf16");
  } else {
    IMR_MMA("f16");
  }
}

template <bool Bf16>
IMR_DEVICE float widen(uint16_t bits) {
  return Bf16 ? __bfloat162float(__ushort_as_bfloat16(bits)) : __half2float(__ushort_as_half(bits));
}

template <bool Bf16>
IMR_DEVICE uint16_t narrow(float value) {
  return Bf16 ? __bfloat16_as_ushort(__float2bfloat16(value))
              : __half_as_ushort(__float2half(value));
}

}  // namespace imr::cuda
