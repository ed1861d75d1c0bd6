// The L-infinity norms behind the residual (eq. 23) and the period, in one pass over the state.
#pragma once

#include "api.h"
#include "team.h"

namespace imr::cpu::IMR_ISA {

IMR_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

inline void measure_distances(const Distances& job, int threads) {
  parallel(threads, [&](Team team) {
    const Range mine = team.share(job.examples * job.pieces);
    for (int64_t item = mine.begin; item < mine.end; ++item) {
      const Team cut{static_cast<int>(item % job.pieces), static_cast<int>(job.pieces)};
      const Range piece = cut.share(job.size, kLanes);
      const int64_t base = item / job.pieces * job.size, end = base + piece.end;
      Vec norms[3] = {};
      const auto take = [&](Vec now, Vec before, Vec anchor) IMR_LAMBDA {
        norms[0] = larger(norms[0], magnitude(now));
        norms[1] = larger(norms[1], magnitude(now - before));
        norms[2] = larger(norms[2], magnitude(now - anchor));
      };
      int64_t at = base + piece.begin;
      for (; at + kLanes <= end; at += kLanes) {
        const Vec now = load(job.now + at);
        take(now, load(job.before + at), load(job.anchor + at));
        store(job.before + at, now);
      }
      for (; at < end; ++at) {
        take(splat(job.now[at]), splat(job.before[at]), splat(job.anchor[at]));
        job.before[at] = job.now[at];
      }
      for (int i = 0; i < 3; ++i) {
        float top = 0;
        for (int lane = 0; lane < kLanes; ++lane) top = norms[i][lane] > top ? norms[i][lane] : top;
        job.norms[item * 3 + i] = top;
      }
    }
  });
}

}  // namespace imr::cpu::IMR_ISA
