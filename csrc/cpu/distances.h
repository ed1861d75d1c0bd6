// The L-infinity norms behind the residual (eq. 23) and the period, in one pass over the state.
#pragma once

#include "api.h"
#include "team.h"

namespace imr::cpu::IMR_ISA {

IMR_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

// Raises `norms` to those of `count` values of now, now - before and now - anchor. `before` becomes
// `now`.
inline void measure(const float* now, float* before, const float* anchor, int64_t count,
                    float* norms, Team team) {
  Vec tops[3] = {};
  const auto take = [&](Vec value, Vec earlier, Vec first) IMR_LAMBDA {
    tops[0] = larger(tops[0], magnitude(value));
    tops[1] = larger(tops[1], magnitude(value - earlier));
    tops[2] = larger(tops[2], magnitude(value - first));
  };
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    take(load(now + at), load(before + at), load(anchor + at));
    store(before + at, load(now + at));
  }
  for (; at < count; ++at) {
    take(splat(now[at]), splat(before[at]), splat(anchor[at]));
    before[at] = now[at];
  }
  team.in_turn([&] {
    for (int i = 0; i < 3; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) {
        norms[i] = tops[i][lane] > norms[i] ? tops[i][lane] : norms[i];
      }
    }
  });
}

// One step's look at an example. Each thread gives its own values.
struct Look {
  const Watch& watch;
  int64_t step, example, examples;
  Team team;

  int64_t row() const { return *watch.row + watch.first + step; }

  void distances(const float* now, int64_t at, int64_t count) const {
    float* norms = watch.norms + (row() * examples + example) * 3;
    measure(now, watch.before + at, watch.anchor + at, count, norms, team);
  }

  void add(float* sum, const float* now, int64_t at, int64_t count) const {
    if (!watch.shares) return;
    const float share = watch.shares[row()];
    for (int64_t i = 0; i < count; ++i) sum[at + i] += share * now[i];
  }
};

inline void measure_distances(const Distances& job, int threads) {
  parallel(threads, [&](Team team) {
    const Range mine = team.share(job.examples * job.size, kLanes);
    for (int64_t at = mine.begin, end; at < mine.end; at = end) {
      const int64_t example = at / job.size;
      end = least(mine.end, (example + 1) * job.size);
      float* norms = job.norms + (*job.row * job.examples + example) * 3;
      measure(job.now + at, job.before + at, job.anchor + at, end - at, norms, team);
    }
  });
}

}  // namespace imr::cpu::IMR_ISA
