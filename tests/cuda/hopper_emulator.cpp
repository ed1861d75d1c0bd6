// Apart from the kernels, so that it is optimised once however many faults are planted in them.
#include "hopper_emulator.h"

#include <semaphore.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <map>

#include "wgmma_layouts.h"

namespace {

constexpr uint32_t kSharedStart = 1024, kMostShared = 227 * 1024;

void require(bool holds, const char* otherwise) {
  if (holds) return;
  fprintf(stderr, "%s\n", otherwise);
  _Exit(1);
}

struct BulkCopy {
  void* to;
  const void* from;
  int bytes;
};

// The eight bytes in shared memory point to this.
struct Mbarrier {
  std::mutex mutex;
  std::condition_variable changed;
  int arrivals = 0, missing = 0, expected = 0, under_way = 0, parity = 0;
  bool published = false;
  std::deque<BulkCopy> copies;

  void end_phase_if_due() {
    if (missing || expected) return;
    missing = arrivals, parity ^= 1;
    changed.notify_all();
  }

  bool is_over(int phase) {
    for (; parity == phase && !copies.empty(); copies.pop_front()) {
      const BulkCopy copy = copies.front();
      memcpy(copy.to, copy.from, copy.bytes);
      expected -= copy.bytes, under_way -= copy.bytes;
      end_phase_if_due();
    }
    return parity != phase;
  }
};

struct Row {
  uint16_t values[16];
};

struct Product {
  float* sums;
  int count;
  uint64_t a, b;
  bool accumulate, bfloat16;
  Row a_at_start, b_at_start;
};

struct SumsInFlight {
  std::vector<float> values;
  int products = 0;
};

struct Thread {
  bool follows = false, fenced = false;
  int looks = 0, finishes_ahead = 0;
  uint32_t clock = 0;
  std::vector<Mbarrier*> unpublished;
  std::deque<std::vector<Product>> groups{1};  // the last is not committed yet
  std::map<float*, SumsInFlight> in_flight;
};

thread_local Thread* self;
int dynamic_bytes;
std::mutex barriers_mutex;
std::deque<Mbarrier> barriers;

// A warp's lanes finish their products as one. It is far cheaper than a barrier to let each lane
// post when it has, and to hold back only a lane that goes on to arrive somewhere.
std::vector<std::array<sem_t, 1024>> finishes;  // for each block

void let_warp_catch_up() {
  sem_t* lanes = &finishes[blockIdx.x][threadIdx.x / 32 * 32];
  for (; self->finishes_ahead; --self->finishes_ahead) {
    for (int lane = 0; lane < 32; ++lane) sem_wait(lanes + lane);
  }
}

// Relaxed, so that they order nothing in the sanitizer's eyes.
std::atomic<uint64_t> progress;
std::atomic<bool> deadlocked;
void note_progress() { progress.fetch_add(1, std::memory_order_relaxed); }

Mbarrier& state_of(uint64_t* barrier) {
  require(~*barrier, "a barrier was not initialised");
  return *reinterpret_cast<Mbarrier*>(*barrier);
}

Row read_row(uint64_t descriptor, int row) {
  struct Half {
    uint64_t words[2];
  } halves[2];
  for (int chunk = 0; chunk < 2; ++chunk) {
    const uint32_t offset = operand_address(descriptor, row, chunk) - kSharedStart;
    require(offset < block->memory.size(), "a descriptor points outside shared memory");
    halves[chunk] = *reinterpret_cast<const Half*>(block->memory.data() + offset);
  }
  return __builtin_bit_cast(Row, halves);
}

const auto kWidened = [] {
  std::array<std::array<float, 65536>, 2> tables;
  for (int bits = 0; bits < 65536; ++bits) {
    tables[0][bits] = widen<false>(bits), tables[1][bits] = widen<true>(bits);
  }
  return tables;
}();

// Nearly all of the time goes here, and it touches nothing that the kernels own.
__attribute__((no_sanitize("address", "thread"))) void add_products(float* sums, int count,
                                                                    const Row* a, const Row* b,
                                                                    const float* widened) {
  using Four = float __attribute__((vector_size(16)));
  Four rows[2][4];
  for (int k = 0; k < 32; ++k) rows[k / 16][k / 4 % 4][k % 4] = widened[a[k / 16].values[k % 16]];
  for (int column = 0; column < count / 2; ++column) {
    Four dots[2] = {};
    for (int k = 0; k < 4; ++k) {
      const uint16_t* v = b[column].values + 4 * k;
      const Four weights{widened[v[0]], widened[v[1]], widened[v[2]], widened[v[3]]};
      dots[0] += rows[0][k] * weights, dots[1] += rows[1][k] * weights;
    }
    for (int row = 0; row < 2; ++row) {
      const Four dot = dots[row];
      sums[column / 2 * 4 + row * 2 + column % 2] += (dot[0] + dot[1]) + (dot[2] + dot[3]);
    }
  }
}

void finish(const Product& product) {
  const int thread = threadIdx.x % 128;
  Row a[2], b[64];
  for (int row = 0; row < 2; ++row) a[row] = read_row(product.a, accumulator_row(thread, 2 * row));
  for (int column = 0; column < product.count / 2; ++column) {
    b[column] = read_row(product.b, accumulator_column(thread, column / 2 * 4 + column % 2));
  }
  require(
      !memcmp(a, &product.a_at_start, sizeof(Row)) && !memcmp(b, &product.b_at_start, sizeof(Row)),
      "an operand changed under its product");

  SumsInFlight& sums = self->in_flight[product.sums];
  if (!product.accumulate) sums.values.assign(product.count, 0);
  add_products(sums.values.data(), product.count, a, b, kWidened[product.bfloat16].data());
  if (--sums.products) return;
  std::copy(sums.values.begin(), sums.values.end(), product.sums);
  self->in_flight.erase(product.sums);
}

// Most of a small launch's time would go to mapping the default's megabytes.
void use_small_stacks() {
#ifndef __SANITIZE_THREAD__  // which keeps its own state there
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 64 * 1024);
  pthread_setattr_default_np(&attributes);
  pthread_attr_destroy(&attributes);
#endif
}

}  // namespace

void run_grid(const std::function<void()>& kernel, int64_t blocks, int threads, int shared_bytes) {
  require(blocks > 0 && shared_bytes <= int{kMostShared}, "the launch would be refused");
  dynamic_bytes = shared_bytes;
  finishes.resize(blocks);
  for (auto& lanes : finishes) {
    for (int thread = 0; thread < threads; ++thread) sem_init(&lanes[thread], 0, 0);
  }
  use_small_stacks();
  const auto run_thread = [](const std::function<void()>* kernel) {
    Thread thread;
    self = &thread;
    note_progress();
    (*kernel)();
    require(thread.follows, "a kernel did not follow the one before");
    require(thread.in_flight.empty(), "a product was never waited for");
  };
  launch(+run_thread, blocks, threads, 0, &kernel);
  for (const Mbarrier& barrier : barriers) {
    require(barrier.copies.empty(), "a copy was never waited for");
  }
  barriers.clear();
}

void* dynamic_shared() { return block->shared(dynamic_bytes); }

uint32_t shared_address(const void* pointer) {
  return static_cast<const unsigned char*>(pointer) - block->memory.data() + kSharedStart;
}

void follow_previous_kernel() { self->follows = true; }

// As if a debugger held the thread for four seconds between any two looks at the clock.
uint32_t nanoseconds() { return self->clock += 4'000'000'000u; }

void trap() {
  fputs("the kernel trapped\n", stderr);
  _Exit(1);
}

void init_barrier(uint64_t* barrier, int arrivals) {
  const std::lock_guard lock(barriers_mutex);
  Mbarrier& state = barriers.emplace_back();
  state.arrivals = state.missing = arrivals;
  self->unpublished.push_back(&state);
  *barrier = reinterpret_cast<uint64_t>(&state);
}

void publish_barriers() {
  for (Mbarrier* state : self->unpublished) state->published = true;
  self->unpublished.clear();
}

void arrive_expecting(uint64_t* barrier, int bytes) {
  let_warp_catch_up();
  Mbarrier& state = state_of(barrier);
  const std::lock_guard lock(state.mutex);
  require(state.missing > 0, "too many arrivals at a barrier");
  state.expected += bytes, --state.missing;
  state.end_phase_if_due();
  note_progress();
}

// It refuses a few times and then sleeps, so the kernel's patience is tried in every run, but runs
// out only once no thread has moved for a long while.
bool try_wait(uint64_t* barrier, int parity) {
  Mbarrier& state = state_of(barrier);
  std::unique_lock lock(state.mutex);
  if (state.is_over(parity)) return true;
  if (++self->looks % 8) return false;
  for (int idle = 0; idle < 20 && !deadlocked.load(std::memory_order_relaxed);) {
    const uint64_t before = progress.load(std::memory_order_relaxed);
    const auto pause = std::chrono::milliseconds(100);
    if (state.changed.wait_for(lock, pause, [&] { return state.is_over(parity); })) return true;
    idle = progress.load(std::memory_order_relaxed) == before ? idle + 1 : 0;
  }
  deadlocked.store(true, std::memory_order_relaxed);
  return false;
}

void copy_bulk(void* to, const void* from, int bytes, uint64_t* barrier) {
  check_aligned(to), check_aligned(from);
  require(bytes % 16 == 0, "a copy's size is no multiple of 16");
  require(self->follows, "a copy did not follow the kernel before");
  memset(to, 0xff, bytes);
  Mbarrier& state = state_of(barrier);
  const std::lock_guard lock(state.mutex);
  require(state.published, "a barrier was not published to the copy unit");
  state.copies.push_back({to, from, bytes});
  if ((state.under_way += bytes) >= state.expected) state.changed.notify_one();
}

void begin_products() { self->fenced = true; }

void start_product(float* sums, int count, uint64_t a, uint64_t b, bool accumulate, bool bfloat16) {
  require(is_plain(a) && is_plain(b), "a descriptor has stray bits");
  SumsInFlight& flying = self->in_flight[sums];
  if (!flying.products++) {
    require(self->fenced, "a product's registers were not fenced");
    flying.values.assign(sums, sums + count);
    std::fill_n(sums, count, NAN);
  }
  const int thread = threadIdx.x % 128;
  self->groups.back().push_back({sums, count, a, b, accumulate, bfloat16,
                                 read_row(a, accumulator_row(thread, 0)),
                                 read_row(b, accumulator_column(thread, 0))});
}

void commit_products() {
  self->groups.emplace_back();
  self->fenced = false;
}

void finish_products(size_t pending) {
  if (self->groups.size() <= pending + 1) return;
  for (; self->groups.size() > pending + 1; self->groups.pop_front()) {
    for (const Product& product : self->groups.front()) finish(product);
    note_progress();
  }
  sem_post(&finishes[blockIdx.x][threadIdx.x]);
  ++self->finishes_ahead;
}

uint16_t round_one(float value, uint16_t floor, bool bfloat16) {
  constexpr uint16_t kNan = 0x7fff;
  if (value != value) return kNan;
  const auto& widened = kWidened[bfloat16];
  uint16_t bits = bfloat16 ? narrow<true>(value) : narrow<false>(value);
  if (widened[bits] < widened[floor]) bits = floor;
  return isfinite(widened[bits]) ? bits : kNan;
}
