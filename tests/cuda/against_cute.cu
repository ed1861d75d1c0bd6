// A mistake that the kernels share with their emulator would pass every other test. So the program
// compares both with CuTe's layouts, and the kernels here must compile to the same code in pairs.
#include <cstdio>
#include <cute/atom/mma_traits_sm90_gmma.hpp>

#include "cuda/hopper/device.cuh"
#undef IMR_DEVICE
#define IMR_DEVICE __host__ __device__ inline
#include "cuda/hopper/operands.cuh"
#include "wgmma_layouts.h"

// CuTe's two operations with 160 columns, which the test cuts out of a header that is slow to
// compile.
namespace cute::SM90::GMMA {
#include "wide_operations.h"
}

using namespace cute;
namespace hopper = imr::cuda::hopper;

int compared = 0;

void expect(bool holds, const char* what) {
  ++compared;
  if (holds) return;
  fprintf(stderr, "%s differs from CuTe's\n", what);
  exit(1);
}

// The first `Rows` rows of 16 values, among chunks [2][Stored].
template <int Rows, int Stored>
void check_operand() {
  const auto layout =
      Layout<Shape<Int<Rows>, Shape<_8, _2>>, Stride<_8, Stride<_1, Int<8 * Stored>>>>{};
  alignas(16) static half_t values[32 * Stored];
  GmmaDescriptor theirs =
      GMMA::make_gmma_desc<GMMA::Major::K>(make_tensor(make_smem_ptr(values), layout));
  for (const uint32_t address : {1024, 1040, 200'000}) {
    theirs.bitfield.start_address_ = address >> 4;  // CuTe has no shared addresses on the host
    expect(hopper::describe(address, Stored) == theirs.desc_, "a descriptor");
    expect(is_plain(theirs), "the emulator's mode");
    const GmmaDescriptor moved = *(GMMA::DescriptorIterator{theirs} + 3);
    expect(hopper::describe(address, Stored) + 3 == moved.desc_, "a moved descriptor");
    for (int row = 0; row < Rows; ++row) {
      for (int chunk = 0; chunk < 2; ++chunk) {
        expect(operand_address(theirs, row, chunk) == address + 2 * layout(row, 8 * chunk),
               "the emulator's operand");
      }
    }
  }
}

template <int Columns>
void check_columns() {
  // Of only eight rows, CuTe leaves out the stride to the next eight.
  check_operand<(Columns > 8 ? Columns : 16), Columns>();
  const GMMA::CLayout_64xN<Columns> layout;
  for (int thread = 0; thread < 128; ++thread) {
    for (int half = 0; half < 2; ++half) {
      for (int i = 0; i < Columns / 4; ++i) {
        const int index = hopper::sum_index(half, i), at = layout(thread, index);
        const int row = at % 64, column = at / 64;
        expect(hopper::sum_row(thread, half) == row && i / 2 * 8 + thread % 4 * 2 + i % 2 == column,
               "a sum's place");
        expect(accumulator_row(thread, index) == row && accumulator_column(thread, index) == column,
               "the emulator's accumulator");
      }
    }
  }
}

template <class Operation, bool Bf16, bool Ours, size_t... I>
__device__ void multiply_once(float* out, uint64_t a, uint64_t b, bool accumulate,
                              std::index_sequence<I...>) {
  float sums[] = {out[I]...};
  Ours ? hopper::begin_products() : warpgroup_arrive();
  if constexpr (Ours) {
    hopper::multiply<Bf16>(sums, a, b, accumulate);
  } else {
    Operation::fma(a, b, sums[I]..., accumulate ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero);
  }
  Ours ? hopper::commit_products() : warpgroup_commit_batch();
  Ours ? hopper::wait_for_products<0>() : warpgroup_wait<0>();
  (hopper::hold(sums[I]), ...);
  ((out[I] = sums[I]), ...);
}

#define OPERATION(columns, type) \
  GMMA::MMA_64x##columns##x16_F32##type##type##_SS<GMMA::Major::K, GMMA::Major::K>
#define KERNEL(name, columns, type, bf16, ours)                                                   \
  extern "C" __global__ void name##_##columns##_##type(float* out, uint64_t a, uint64_t b,        \
                                                       bool accumulate) {                         \
    multiply_once<OPERATION(columns, type), bf16, ours>(out, a, b, accumulate,                    \
                                                        std::make_index_sequence<columns / 2>{}); \
  }
#define KERNELS(columns)                   \
  KERNEL(ours, columns, F16, false, true)  \
  KERNEL(cute, columns, F16, false, false) \
  KERNEL(ours, columns, BF16, true, true)  \
  KERNEL(cute, columns, BF16, true, false)
#define CHECK(columns) check_columns<columns>();
#define EACH_SIZE(of) of(8) of(32) of(64) of(96) of(128) of(160)

EACH_SIZE(KERNELS)

int main() {
  check_operand<64, 128 + 8>();
  check_operand<64, 256 + 8>();
  EACH_SIZE(CHECK)
  fprintf(stderr, "%d compared\n", compared);
}
